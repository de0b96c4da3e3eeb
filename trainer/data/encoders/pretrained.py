"""The preprocessing that a model from the Hugging Face hub, or a folder in its layout, was trained with."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.errors import Refused

if TYPE_CHECKING:
    from trainer.data.readers.pictures import Framing


def file_of(name: str, file: str) -> Path:
    if Path(name).is_dir():
        if not Path(name, file).is_file():
            raise Refused(f"{name} has no {file}.")
        return Path(name, file)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:
        raise Refused(f"Cannot get {file} of {name!r}: {str(error).strip().splitlines()[0]}") from None


def framing(name: str) -> "Framing":
    from trainer.data.readers.pictures import Framing

    def sides(size: Any) -> tuple[int, int]:
        size = size.get("shortest_edge", size) if isinstance(size, dict) else size
        return (size["height"], size["width"]) if isinstance(size, dict) else (size, size)

    settings = json.loads(file_of(name, "preprocessor_config.json").read_text())
    resized = sides(settings.get("size", 224))
    cropped = sides(settings["crop_size"]) if settings.get("do_center_crop") and "crop_size" in settings else resized
    kept = settings.get("crop_pct") or min(1, cropped[0] / resized[0])
    return Framing(3, *cropped, kept, settings.get("resample", 2))
