"""The recipe for series."""

import math
from typing import TYPE_CHECKING, cast

from trainer.config.settings import Config
from trainer.data.source import Data
from trainer.engine.recipes.sizes import Values, epochs_to_see, power_of_two

if TYPE_CHECKING:
    from trainer.data.encoders.series import SeriesEncoder


def series(data: Data, samples: int, config: Config) -> Values:
    if "past" in data.schema.inputs and data.encoder:
        return _one_series_at_a_time(cast("SeriesEncoder", data.encoder), samples)
    batch = power_of_two(samples / 100, 16, 256)
    return {"data.batch_size": batch, "train.epochs": epochs_to_see(1_500 * batch, samples, 1, 100)}


def _one_series_at_a_time(encoder: "SeriesEncoder", samples: int) -> Values:
    """Little data leaves the smoother nearly as it is. Other columns take some steps to learn in any case."""
    has_covariates = len(encoder.input.columns) > 1 or encoder.known is not None
    # With a short context, a step of 128 windows would spend most of its time in calls.
    batch = power_of_two(samples / 10, 16, 256 if encoder.context <= 48 else 128)
    steps_of_128 = min(4_000, max(2 * math.sqrt(samples), samples / 7 / math.sqrt(encoder.context)))
    steps = max(round(steps_of_128 * 128 / max(batch, 128)), 200 if has_covariates else 20)
    evidence = encoder.independent_horizons**2
    return {
        "data.batch_size": batch,
        "train.steps": steps,
        # While the rate is high, a checkpoint can win on a short validation split by luck.
        "train.eval_every": math.ceil(0.7 * steps),
        "Hybrid.learning": round(evidence / (evidence + 100**2), 3),
        "optim.lr": 3e-3,
    }
