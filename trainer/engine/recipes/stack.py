"""When `config=table` trains a stack of networks, and with which settings."""

import math
from typing import Any

import numpy as np

from trainer.config.settings import Config
from trainer.data.seen_rows import digest_array
from trainer.data.source import Data, Epoch
from trainer.engine.setup import warm_start
from trainer.runner.group import Group

_FEWEST_ROWS, _MOST_ROWS = 300, 5_000  # fewer cannot choose a blend; with more, or with classes, it has not paid
_MOST_INPUTS = 1_024
_STEPS, _MOST_EPOCHS = 1_500, 100
_MEMBERS = 15


def stack_values(config: Config, data: Data, samples: int, is_length_open: bool) -> dict[str, Any]:
    """The keys that make the model a stack; none if it is to stay as it is.

    A length that the user set may be too short for the slow networks, so it gets the plain ensemble.
    """
    model, inputs = config.model.component, data.schema.input.numel or 0
    if model.name != "TabM" or not data.encoder or data.encoder.kind != "table":
        return {}
    if config.model.weights:  # which must fit
        speeds = warm_start.read_weights(config.model.weights)[0].get("stack.speed")
        return {} if speeds is None else {"model.stacked": True, "model.members": len(speeds)}
    if config.origins.get("model.stacked", "packaged ").startswith("packaged "):
        has_size = _FEWEST_ROWS <= samples <= _MOST_ROWS and inputs <= _MOST_INPUTS
        is_regression = bool(data.schema.target and not data.schema.target.classes)
        if not (is_length_open and is_regression and has_size and _mostly_differ(data)):
            return {}
    elif not model.args["stacked"]:
        return {}
    affordable = 40_000 / (inputs + 4 * len(data.schema.input.columns) + 128)
    batch = 2 ** min(7, max(5, round(math.log2(min(samples / 40, affordable)))))
    steps = min(_STEPS, math.ceil(_MOST_EPOCHS * samples / batch))
    values = {"model.stacked": True, "model.members": _MEMBERS, "data.batch_size": batch}
    if is_length_open:
        # The blend does the work of early stopping, and a small validation set would only add chance to it.
        values |= {"train.steps": steps, "train.eval_every": math.ceil(steps / 3)}
    if config.optim.component.name == "AdamW":
        return values | {"optim.lr": 1e-2, "optim.weight_decay": 0.1, "optim.betas": [0.9, 0.95]}
    return values


def _mostly_differ(data: Data) -> bool:
    """Whether most rows have inputs of their own. A stack holds copies out together, and so could not learn them."""
    steps = data.splits["train"].steps(Epoch(data.schema, Group(), batch_size=2_000))
    digests = np.concatenate([digest_array(step.batch.input.numpy()) for step in steps])
    return len(np.unique(digests)) > len(digests) / 2
