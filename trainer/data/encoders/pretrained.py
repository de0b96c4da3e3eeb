"""The files of a model on the Hugging Face hub, or in a folder of that layout, and the preprocessing they describe.

A `name` here is a folder, or a name on the hub with an optional revision, as in `org/model@main`.
"""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer import disk
from trainer.errors import Refused, require

if TYPE_CHECKING:
    from trainer.data.readers.pictures import Framing


def import_transformers(purpose: str) -> Any:
    require(purpose, "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def at_revision(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision and not Path(name).is_dir() else name


def file_of(name: str, file: str) -> Path:
    """The local path of one of the model's files, which is downloaded if need be."""
    if found := optional_file_of(name, file):
        return found
    raise Refused(f"{name} has no {file}.")


def optional_file_of(name: str, file: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    return _download(name, file)


def settings_of(name: str, file: str) -> dict[str, Any]:
    """The content of one of the model's JSON files; empty if it has no such file."""
    path = optional_file_of(name, file)
    return disk.read_json(path) if path else {}


def context_limit(name: str | None) -> int | None:
    """The most tokens that the model takes at once, where its files say so."""
    config = settings_of(name, "config.json") if name else {}
    config = config.get("text_config", config)
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if positions and any(family in config.get("model_type", "") for family in ("roberta", "camembert", "mpnet")):
        positions -= 2  # these count positions from after their padding token
    return positions if isinstance(positions, int) and positions > 0 else None


def framing(name: str) -> "Framing":
    """How the model's own preprocessing scales and crops an image."""
    from trainer.data.readers.pictures import Framing

    def sides(size: Any) -> tuple[int, int]:
        size = size.get("shortest_edge", size) if isinstance(size, dict) else size
        return (size["height"], size["width"]) if isinstance(size, dict) else (size, size)

    settings = disk.read_json(file_of(name, "preprocessor_config.json"))
    resized = sides(settings.get("size", 224))
    cropped = sides(settings["crop_size"]) if settings.get("do_center_crop") and "crop_size" in settings else resized
    kept = settings.get("crop_pct") or min(1, cropped[0] / resized[0])
    return Framing(3, *cropped, kept, settings.get("resample", 2))


# The commit that each name stood for when this process first asked, so that all of a model's files are of one commit.
_commits: dict[str, str] = {}


@functools.cache
def _download(name: str, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        path = Path(hf_hub_download(repository, file, revision=_commits.get(name) or revision or None))
    except errors.EntryNotFoundError as error:
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        if is_offline and name not in _commits:
            raise Refused(f"Cannot get {file} of {name!r}: it is not cached, and the hub is out of reach.") from None
        return None
    except Exception as error:
        raise Refused(f"Cannot get {file} of {name!r}: {str(error).strip().splitlines()[0]}") from None
    _commits[name] = path.parent.name
    return path
