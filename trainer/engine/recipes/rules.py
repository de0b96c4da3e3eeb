"""Default settings that depend on the data: one rule for each kind.

A config names its `recipe`. The rule then fills the keys that the user left alone, and the run records the numbers.
"""

from dataclasses import replace

from trainer.config.saved import with_values
from trainer.config.settings import Config
from trainer.data.source import Data
from trainer.engine.recipes.images import images, pretrained
from trainer.engine.recipes.origins import left_to_us
from trainer.engine.recipes.series import series
from trainer.engine.recipes.sizes import Values
from trainer.engine.recipes.table import table
from trainer.engine.recipes.text import chat, text

_RULES = {rule.__name__: rule for rule in (table, images, series, pretrained, text, chat)}


def apply_recipe(config: Config, data: Data) -> tuple[Config, Values]:
    """The config under its recipe, and the values that the recipe set."""
    samples = data.splits["train"].size
    if config.recipe is None or samples is None:
        return config, {}
    proposed = _RULES[config.recipe](data, samples, config)
    if config.lora.rank:
        proposed["optim.freeze"] = ()  # the adapters lie within the backbone that a packaged config freezes
    # A rule's sizes suit one class, so it writes them under that class's name.
    own = f"{config.model.component.name}."
    values = {
        key.replace(own, "model."): value for key, value in proposed.items() if key[0].islower() or key.startswith(own)
    }
    values = left_to_us(config, values)
    return with_values(replace(config, recipe=None), values), values
