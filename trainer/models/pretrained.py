"""Load a `transformers` model from safetensors, pinned to one set of files, and without any code from the hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trainer import disk
from trainer.data.encoders import pretrained
from trainer.data.readers import files
from trainer.errors import Refused

_SETTINGS_FILES = ("config.json", "generation_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Pin:
    """What a run records of its pretrained model: enough to build it with no hub, and to know its weights again."""

    name: str  # on the hub, or an absolute folder
    revision: str | None  # a commit on the hub
    digest: str  # of the files of weights
    settings: dict[str, Any] = field(repr=False)  # the content of each of _SETTINGS_FILES
    needs_weights: bool = False  # the run holds only adapters, and these files are their base

    @classmethod
    def of(cls, name: str, revision: str | None) -> "Pin":
        """The model as it is today."""
        source = pretrained.at_revision(name, revision)
        folder = pretrained.file_of(source, "config.json").parent
        settings = {file: pretrained.settings_of(source, file) for file in _SETTINGS_FILES}
        digest = files.digest(_weight_files(source))
        if Path(name).is_dir():
            return cls(str(Path(name).absolute()), None, digest, settings)
        return cls(name, folder.name, digest, settings)

    def folder(self) -> Path:
        """Where the pinned weights lie. Refuses if they have changed."""
        if self.revision is None and not Path(self.name).is_dir():
            raise Refused(f"This run holds only adapters, and needs its base model at {self.name}.")
        weights = _weight_files(pretrained.at_revision(self.name, self.revision))
        if files.digest(weights) != self.digest:
            raise Refused(f"The weights of {self.name} are not those that this run's adapters were trained on.")
        return weights[0].parent


def load_model(pin: Pin, as_language_model: bool, with_weights: bool) -> Any:
    """The model in fp32: with its output layer if it is to be a language model, and else without."""
    transformers = pretrained.import_transformers("model=huggingface")
    settings = _without_attention_choice(pin.settings["config.json"])
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise Refused(
            f"model.name: {pin.name} is of the type {settings.get('model_type')!r}, which transformers "
            f"{transformers.__version__} does not know. Code from the hub is never run."
        )
    if settings.get("quantization_config"):
        raise Refused(f"model.name: {pin.name} is quantized. Name the model that it was made from.")
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    loader = transformers.AutoModel
    if as_language_model:
        loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    options = {"trust_remote_code": False, "dtype": torch.float32}
    # Some layers fetch a kernel as they are built, whatever `use_kernels` says. They heed this variable.
    with _environment(USE_HUB_KERNELS="NO"):
        if with_weights:
            folder = pin.folder()
            return loader.from_pretrained(folder, config=config, use_safetensors=True, use_kernels=False, **options)
        model = loader.from_config(config, **options).eval()
    if as_language_model and (generation := pin.settings["generation_config.json"]):
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return model


def _weight_files(source: str) -> list[Path]:
    if single := pretrained.optional_file_of(source, "model.safetensors"):
        return [single]
    if index := pretrained.optional_file_of(source, "model.safetensors.index.json"):
        shards = sorted(set(disk.read_json(index)["weight_map"].values()))
        return [pretrained.file_of(source, shard) for shard in shards]
    raise Refused(f"model.name: found no model.safetensors for {source}. Other formats can run code, and are not read.")


def _without_attention_choice(settings: dict[str, Any]) -> dict[str, Any]:
    """A copy without the keys by which a config.json can name a repository of kernels to download and run."""
    return {
        key: _without_attention_choice(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if "attn_implementation" not in key and "experts_implementation" not in key
    }


def bound_kernel_caches() -> None:
    """Keep oneDNN from holding a kernel for each length of text that it has met, which comes to gigabytes.

    Its two caches read their size when they are first used, so this does nothing in a process that has used them.
    """
    sizes = {name: os.environ.get(name, "96") for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")}
    with _environment(**sizes):
        square = torch.zeros(64, 64, dtype=torch.bfloat16)
        torch.mm(square, square)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
