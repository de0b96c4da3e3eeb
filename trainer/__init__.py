"""Train a model from a YAML config. See `fit` and `load`."""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# Imported on first use, so that `trainer --help` never waits for torch.
_PUBLIC = {
    "fit": "trainer.api",
    "load": "trainer.api",
    "Result": "trainer.store.result",
    "Refused": "trainer.errors",
    "Failed": "trainer.errors",
    "Schema": "trainer.schema",
    "Members": "trainer.schema",
    "Batch": "trainer.data.batch",
    "Padded": "trainer.data.batch",
    "Callback": "trainer.engine.callbacks",
    "Task": "trainer.tasks.task",
    "Classification": "trainer.tasks.classification",
    "Regression": "trainer.tasks.regression",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    import random

    state = random.getstate()
    try:
        return getattr(import_module(_PUBLIC[name]), name)
    finally:
        random.setstate(state)  # Rich draws from it as it is imported
