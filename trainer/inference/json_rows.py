"""Columns of predictions as rows of JSON, for a JSON Lines file and for the server."""

import json
from collections.abc import Mapping
from typing import Any


def as_rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    lists = [values if isinstance(values, list) else values.tolist() for values in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def as_json(value: Any) -> str:
    """JSON has no NaN or infinity, so those become null."""
    try:
        return _ENCODER.encode(value)
    except ValueError:
        return _ENCODER.encode(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))


_ENCODER = json.JSONEncoder(default=str, allow_nan=False, ensure_ascii=False)
