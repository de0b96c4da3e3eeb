"""`format=huggingface` and `format=peft`: a folder that `from_pretrained` opens."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from trainer import disk
from trainer.data.encoders.chat import ChatEncoder
from trainer.data.encoders.text import TokenEncoder
from trainer.errors import Refused
from trainer.inference.predictor import Predictor
from trainer.models.adapters import adapted_layers, merge_adapters
from trainer.models.huggingface import HuggingFace
from trainer.store import tensor_files

_MARK = "trainer.json"  # tells a folder that an export wrote, and that another may therefore replace


def export_folder(trained: Predictor, kind: str, out: Path) -> None:
    """Write the merged model or, if `kind` is `peft`, the adapter alone."""
    if out.exists() and not (out.is_dir() and ((out / _MARK).is_file() or not any(out.iterdir()))):
        raise Refused(f"out={out} exists, and is not an earlier export. Choose a new or an empty folder.")
    model = trained.model
    inner = model.backbone.model if isinstance(model, HuggingFace) else model
    classes = trained.schema.target.classes if trained.schema.target else None
    with disk.writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
            folder = Path(scratch)
            if kind == "peft":
                _write_adapter(model, inner, folder)
            else:
                _write_merged(trained, inner, folder)
            _write_preprocessing(trained, folder)
            _move_files(folder, out, {"format": kind, "step": trained.step, "classes": classes})


def _write_merged(trained: Predictor, inner: Any, folder: Path) -> None:
    transformers = sys.modules.get("transformers")
    if not (transformers and isinstance(inner, transformers.PreTrainedModel)):
        raise Refused("format=huggingface is for a transformers model. format=safetensors works for any model.")
    merge_adapters(trained.model)
    if isinstance(trained.encoder, ChatEncoder):
        inner.generation_config.eos_token_id = list(dict.fromkeys(trained.encoder.stop_tokens))
    inner.save_pretrained(folder)


def _write_adapter(model: Any, inner: nn.Module, folder: Path) -> None:
    if not (layers := list(adapted_layers(inner))):
        raise Refused("format=peft is for a run with adapters (lora.rank). Use format=huggingface.")
    parameters = {name: parameter for name, parameter in inner.named_parameters() if parameter.requires_grad}
    settings = model.peft_config["default"]
    settings.target_modules = layers
    settings.modules_to_save = sorted({name.rpartition(".")[0] for name in parameters if ".lora_" not in name}) or None
    settings.inference_mode = True
    if isinstance(model, HuggingFace):
        settings.base_model_name_or_path, settings.revision = model.pin.name, model.pin.revision
        if model.is_language_model:
            settings.task_type = "SEQ_2_SEQ_LM" if model.backbone.model.config.is_encoder_decoder else "CAUSAL_LM"
    settings.save_pretrained(str(folder))
    tensors = {f"base_model.model.{name.replace('.default.', '.')}": value for name, value in parameters.items()}
    tensor_files.write(folder / "adapter_model.safetensors", tensors)


def _write_preprocessing(trained: Predictor, folder: Path) -> None:
    """The tokenizer or the image settings and, beside a backbone, the head that was trained on it."""
    model, encoder = trained.model, trained.encoder
    if isinstance(encoder, TokenEncoder) and encoder.subwords:
        tokenizer = encoder.transformers_tokenizer()
        tokenizer.model_max_length = encoder.limit or tokenizer.model_max_length
        if isinstance(model, HuggingFace):
            _name_special_tokens(tokenizer, model.backbone.model.config.get_text_config())
        tokenizer.save_pretrained(folder)
    if isinstance(model, HuggingFace) and not model.is_language_model:
        tensor_files.write(folder / "head.safetensors", model.head.state_dict())
        if settings := model.pin.settings["preprocessor_config.json"]:
            disk.write_json(folder / "preprocessor_config.json", settings)


def _name_special_tokens(tokenizer: Any, config: Any) -> None:
    """A tokenizer.json does not say which of its tokens pads or ends a text, but the model's config does."""
    added = {number: token for token, number in tokenizer.get_added_vocab().items()}
    for name in ("pad_token", "bos_token", "eos_token"):
        number = getattr(config, f"{name}_id", None)
        if getattr(tokenizer, name) is None and isinstance(number, int) and number in added:
            setattr(tokenizer, name, added[number])


def _move_files(folder: Path, out: Path, description: dict[str, Any]) -> None:
    """Files of an earlier export go first, since transformers would take a stale adapter or shard for the model."""
    earlier = disk.read_json(out / _MARK)["files"] if (out / _MARK).is_file() else []
    for path in out.iterdir():
        if path.name in earlier:
            path.unlink()
    names = sorted(os.listdir(folder))
    disk.write_json(out / _MARK, description | {"files": names})
    for name in names:
        shutil.copymode(out / _MARK, folder / name)  # safetensors makes its files private, whatever the umask
        (folder / name).replace(out / name)
