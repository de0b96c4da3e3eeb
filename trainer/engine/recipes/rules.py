"""Default settings that depend on the data: one rule for each kind, scaled by its size and nothing else.

A config names its `recipe`. The rule then fills the keys that the user left alone, and the run records the numbers.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from trainer.config.saved import with_values
from trainer.config.settings import Config
from trainer.data.source import Data
from trainer.engine.recipes import text as text_recipes
from trainer.engine.recipes.stack import stack_values

if TYPE_CHECKING:
    from trainer.data.encoders.series import SeriesEncoder

Values = dict[str, Any]


def table(data: Data, samples: int) -> Values:
    batch = _power_of_two(samples / 100, 32, 1024)
    length = {"data.batch_size": batch, "train.epochs": _epochs(2_000 * batch, samples, 1, 20)}
    return length | {"TabM.members": 16 if samples < 5_000 else 8}


def images(data: Data, samples: int) -> Values:
    return {"data.batch_size": _power_of_two(samples / 50, 16, 128), "train.epochs": _epochs(360_000, samples, 1, 40)}


def series(data: Data, samples: int) -> Values:
    if "past" in data.schema.inputs and data.encoder:
        return _one_series_at_a_time(cast("SeriesEncoder", data.encoder), samples)
    batch = _power_of_two(samples / 100, 16, 256)
    return {"data.batch_size": batch, "train.epochs": _epochs(1_500 * batch, samples, 1, 100)}


def _one_series_at_a_time(encoder: "SeriesEncoder", samples: int) -> Values:
    """Little data leaves the smoother nearly as it is. Other columns take some steps to learn in any case."""
    has_covariates = len(encoder.input.columns) > 1 or encoder.known is not None
    steps = max(2 * math.sqrt(samples), samples / 7 / math.sqrt(encoder.context), 200 if has_covariates else 20)
    steps = min(round(steps), 4_000)
    evidence = encoder.independent_horizons**2
    return {
        "data.batch_size": _power_of_two(samples / 10, 16, 128),
        "train.steps": steps,
        # While the rate is high, a checkpoint can win on a short validation split by luck.
        "train.eval_every": math.ceil(0.7 * steps),
        "Hybrid.learning": round(evidence / (evidence + 100**2), 3),
        "optim.lr": 3e-3,
    }


def pretrained(data: Data, samples: int) -> Values:
    return {"data.batch_size": 32, "train.epochs": _epochs(20_000, samples, 2, 10)}


_RULES: dict[str, Callable[[Data, int], Values]] = {rule.__name__: rule for rule in (table, images, series, pretrained)}
_TEXT_RULES = {"text": text_recipes.text, "chat": text_recipes.chat}


def apply_recipe(config: Config, data: Data) -> tuple[Config, Values]:
    """The config under its recipe, and the values that the recipe set."""
    samples = data.splits["train"].size
    if config.recipe is None or samples is None:
        return config, {}
    if config.recipe in _TEXT_RULES:
        proposed = _TEXT_RULES[config.recipe](data, samples, config)
    else:
        proposed = _RULES[config.recipe](data, samples)
    if config.lora.rank:
        proposed["optim.freeze"] = ()  # the adapters lie within the backbone that a packaged config freezes
    # A rule's sizes suit one class, so it writes them under that class's name.
    own = f"{config.model.component.name}."
    values = {
        key.replace(own, "model."): value for key, value in proposed.items() if key[0].islower() or key.startswith(own)
    }
    if config.recipe == "table":
        is_length_open = len(left_to_us(config, {"train.epochs": None, "train.steps": None})) == 2
        stack = stack_values(config, data, samples, is_length_open)
        if "train.steps" in stack:
            del values["train.epochs"]
        values |= stack
    values = left_to_us(config, values)
    return with_values(replace(config, recipe=None), values), values


def left_to_us(config: Config, values: Values) -> Values:
    """Those of the values whose keys the user did not set. Setting the epochs or the steps counts for both."""

    def is_left(key: str) -> bool:
        if key.endswith("._target_"):
            return text_recipes.is_left_to_us(config, key)
        return config.origins.get(key, "packaged ").startswith("packaged ")

    return {key: value for key, value in values.items() if is_left(key)}


def _power_of_two(near: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(near))))


def _epochs(budget: int, samples: int, least: int, most: int) -> int:
    """As many as it takes to see about `budget` samples."""
    return min(most, max(least, round(budget / samples)))
