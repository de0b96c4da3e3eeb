"""What the fields of `settings.py` declare about their keys."""

from dataclasses import fields
from typing import Any


def setting_names(section: Any) -> list[str]:
    """The keys that a section has of its own, apart from the arguments of its class."""
    return [key.name for key in fields(section) if key.name != "component" and not key.metadata.get("internal")]
