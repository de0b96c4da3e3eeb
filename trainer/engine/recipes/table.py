"""The recipe for tables."""

from trainer.config.settings import Config
from trainer.data.source import Data
from trainer.engine.recipes.sizes import Values, epochs_to_see, power_of_two
from trainer.engine.recipes.stack import stack_values
from trainer.engine.recipes.text import is_left_to_us


def table(data: Data, samples: int, config: Config) -> Values:
    batch = power_of_two(samples / 100, 32, 1024)
    values: Values = {"data.batch_size": batch, "TabM.members": 16 if samples < 5_000 else 8}
    stack = stack_values(config, data, samples, is_left_to_us(config, "train.epochs", "train.steps"))
    if "train.steps" not in stack:
        values["train.epochs"] = epochs_to_see(2_000 * batch, samples, 1, 20)
    return values | stack
