"""Where the frozen weights of a fine-tuned run come from, and in what type they are held."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.models.adapters import base_weights, is_linear
from trainer.models.huggingface import HuggingFace


def pin_of(model: nn.Module) -> dict[str, Any] | None:
    """The part of a checkpoint from which `model=huggingface` is built again."""
    return asdict(model.pin) if isinstance(model, HuggingFace) else None


def set_base_is_pinned(model: nn.Module, is_pinned: bool) -> None:
    """Say whether the frozen weights under the adapters are those of the pretrained files."""
    if isinstance(model, HuggingFace):
        model.pin = replace(model.pin, needs_weights=is_pinned)


def is_base_pinned(model: nn.Module) -> bool:
    return isinstance(model, HuggingFace) and model.pin.needs_weights


def base_to_store(model: nn.Module) -> dict[str, Tensor]:
    """The frozen weights under the adapters, unless the pretrained files can give them back."""
    return {} if is_base_pinned(model) else {name: weight.data for name, weight in base_weights(model).items()}


def narrow_frozen_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the frozen linear layers of a pinned base once, which autocast would do in every pass, keeping each copy."""
    if not (isinstance(model, HuggingFace) and is_base_pinned(model)):
        return
    output_layer = model.backbone.model.get_output_embeddings() if model.is_language_model else None
    for name, layer in model.named_modules():
        is_called = name.endswith(".base_layer") or layer is output_layer  # others may be read directly
        if is_called and is_linear(layer) and not layer.weight.requires_grad:
            # A new parameter, so that an embedding which shares this one stays in fp32.
            layer.weight = nn.Parameter(layer.weight.to(dtype), requires_grad=False)
