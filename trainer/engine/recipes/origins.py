"""Which keys a recipe may set: those that the user left alone."""

from trainer.config.saved import is_packaged
from trainer.config.settings import Config
from trainer.engine.recipes.sizes import Values


def is_left_to_us(config: Config, *keys: str) -> bool:
    """Whether the user set none of these keys, nor any under them, and chose no option such as `optim=adam` for one."""
    origins = (origin for key, origin in config.origins.items() if key in keys or key.partition(".")[0] in keys)
    return all(origin.startswith("packaged ") and "/" not in origin for origin in origins)


def left_to_us(config: Config, values: Values) -> Values:
    """Those of the values whose keys the user did not set. Setting the epochs or the steps counts for both."""

    def is_left(key: str) -> bool:
        if key.endswith("._target_"):
            return is_left_to_us(config, key)
        return is_packaged(config, key)

    return {key: value for key, value in values.items() if is_left(key)}
