"""The recipes for images: from scratch, and from a pretrained backbone, which text shares."""

from trainer.config.settings import Config
from trainer.data.source import Data
from trainer.engine.recipes.sizes import Values, epochs_to_see, power_of_two


def images(data: Data, samples: int, config: Config) -> Values:
    return {
        "data.batch_size": power_of_two(samples / 50, 16, 128),
        "train.epochs": epochs_to_see(360_000, samples, 1, 40),
    }


def pretrained(data: Data, samples: int, config: Config) -> Values:
    return {"data.batch_size": 32, "train.epochs": epochs_to_see(20_000, samples, 2, 10)}
