"""The recipe for tables: a blend where that is affordable, and otherwise the ensemble that the config names."""

import math

from trainer.config.settings import Config
from trainer.data.source import Data
from trainer.engine.blending import why_no_blend
from trainer.engine.recipes.origins import is_left_to_us
from trainer.engine.recipes.sizes import Values, epochs_to_see, power_of_two
from trainer.engine.setup import warm_start

_FEWEST_ROWS, _MOST_ROWS = 200, 20_000
_MOST_INPUTS, _MOST_OUTPUTS = 1_024, 32
_MOST_VALUES = 10_000_000  # in the training rows' vectors, which are all held in memory
_MOST_STEPS, _MOST_EPOCHS = 1_500, 100
_MOST_WORK = 65_000_000  # samples seen, times the inputs of the networks' layers


def table(data: Data, samples: int, config: Config) -> Values:
    if config.model.component.name == "Blend" and config.model.component.is_ours:
        return _train_blend(data, samples, config)
    if _wants_blend(data, samples, config):
        sizes = {"model.width": 128, "model.depth": 2, "model.members": 5, "model.dropout": 0.0}
        return {"model._target_": "model/blend", **sizes, **_train_blend(data, samples, config)}
    batch = power_of_two(samples / 100, 32, 1024)
    return {
        "data.batch_size": batch,
        "train.epochs": epochs_to_see(2_000 * batch, samples, 1, 20),
        "TabM.members": 16 if samples < 5_000 else 8,
    }


def _wants_blend(data: Data, samples: int, config: Config) -> bool:
    if not is_left_to_us(config, "model._target_") or not data.encoder or data.encoder.kind != "table":
        return False
    if config.model.weights:  # which must fit
        return "kernel.centres" in warm_start.read_weights(config.model.weights)[0]
    # These keys were written for an ensemble that is all of the model: its size, or the names of its layers.
    if not is_left_to_us(config, "model.members", "optim.groups", "optim.freeze", "optim.phases"):
        return False
    # A blend judges its parts on rows left out at random, which says too little of how they do on a new group.
    if str(config.data.component.args.get("split")).startswith("group:"):
        return False
    inputs, outputs = data.schema.input.numel or 0, data.schema.model_sizes()["out_features"]
    is_small = inputs <= _MOST_INPUTS and outputs <= _MOST_OUTPUTS and samples * inputs <= _MOST_VALUES
    return _FEWEST_ROWS <= samples <= _MOST_ROWS and is_small and not why_no_blend(config)


def _train_blend(data: Data, samples: int, config: Config) -> Values:
    vector = data.schema.input
    batch = power_of_two(samples / 16, 16, 128)
    layer_inputs = (vector.numel or 0) + 4 * sum(map(bool, vector.bins)) + 256
    steps = math.ceil(min(_MOST_STEPS, _MOST_EPOCHS * samples / batch, _MOST_WORK / layer_inputs / batch))
    values: Values = {"data.batch_size": batch, "train.steps": steps}
    if (
        is_left_to_us(config, "train.steps", "train.epochs", "train.patience")
        and config.schedule.component.name != "Plateau"
    ):
        # Each network stops early by itself, so a small validation set would only add chance to the choice.
        values["train.eval_every"] = steps
    if config.optim.component.name == "AdamW":
        values |= {"optim.lr": 1e-2, "optim.weight_decay": 0.1, "optim.betas": [0.9, 0.95]}
    return values
