"""`model=huggingface`: a pretrained model under a new head or, for running text and chat, as a language model."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.fields import NameOrPath
from trainer.data.encoders.targets import IGNORED
from trainer.errors import Refused
from trainer.models import output_layer, packing
from trainer.models.output_layer import TokenLoss
from trainer.models.pretrained import Pin, bound_kernel_caches, load_model
from trainer.models.sequence_ends import mean_over_steps
from trainer.schema import Schema


class HuggingFace(nn.Module):
    """A pretrained `backbone` under a new linear `head`. A language model keeps its own output layer instead."""

    brings_preprocessing = True  # the data takes its image size or its tokenizer from `name`

    def __init__(
        self,
        schema: Schema,
        out_features: int,
        name: NameOrPath[str],
        revision: str | None = None,
        pin: Pin | None = None,
    ) -> None:
        """A stored run brings its `pin`, which then counts in place of the name and the revision."""
        super().__init__()
        self.pin = pin or Pin.of(name, revision)
        self.is_language_model = bool(schema.target and schema.target.vocab_size)
        if "height" not in schema.input.dims:
            bound_kernel_caches()
        model = load_model(self.pin, self.is_language_model, with_weights=pin is None or pin.needs_weights)
        _check_input(model, schema, name)
        self.backbone: Any
        self.head: nn.Module
        if self.is_language_model:
            self.backbone, self.head = _LanguageBackbone(model, out_features), nn.Identity()
            return
        if "height" in schema.input.dims:
            self.backbone = _ImageBackbone(model, self.pin.settings["preprocessor_config.json"])
        else:
            self.backbone = _DocumentBackbone(model)
        sample = torch.zeros(1, *(size or 4 for size in schema.input.shape), dtype=getattr(torch, schema.input.dtype))
        with torch.no_grad():
            width = self.backbone(sample).shape[-1]
        self.head = nn.Linear(width, out_features)

    def forward(
        self,
        inputs: Tensor,
        mask: Tensor | None = None,
        labels: Tensor | None = None,
        token_loss: TokenLoss | None = None,
    ) -> Tensor:
        """Logits or, from a language model that is given `labels` and `token_loss`, the summed loss."""
        if self.is_language_model:
            return self.backbone(inputs, mask, labels, token_loss)
        return self.head(self.backbone(inputs, mask))


class _ImageBackbone(nn.Module):
    """Images as features: the class token where there is one, and else the mean over all places."""

    mean: Tensor
    spread: Tensor

    def __init__(self, model: Any, preprocessing: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        for buffer, key, neutral in (("mean", "image_mean", 0.0), ("spread", "image_std", 1.0)):
            value = preprocessing.get(key, neutral) if preprocessing.get("do_normalize", True) else neutral
            self.register_buffer(buffer, torch.tensor(value).view(-1, 1, 1))
        self.has_class_token = any("cls_token" in name for name, _ in model.named_parameters())

    def forward(self, images: Tensor, mask: None = None) -> Tensor:
        states = self.model(pixel_values=(images - self.mean) / self.spread).last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


class _TextBackbone(nn.Module):
    model: Any
    packs: bool

    def should_pack(self, mask: Tensor | None) -> bool:
        # A traced graph cannot have shapes that depend on the mask's values.
        if mask is None or not self.packs or torch.compiler.is_compiling():
            return False
        return packing.fits_attention_window(self.model, mask.shape[1])


class _DocumentBackbone(_TextBackbone):
    """Documents as features: the mean of their tokens' last states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.packs = packing.enable_packing(model, self._states)

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None or not self.should_pack(mask):
            return mean_over_steps(self._states(input_ids=tokens, attention_mask=mask), mask)
        packed = self._states(**packing.packed_arguments(self.model, tokens, mask))[0]
        states = packed.new_zeros(*mask.shape, packed.shape[-1])
        states[mask] = packed
        return mean_over_steps(states, mask)

    def _states(self, **arguments: Any) -> Tensor:
        return self.model(**arguments).last_hidden_state


class _LanguageBackbone(_TextBackbone):
    """A causal or an encoder-decoder model, with its output layer."""

    def __init__(self, model: Any, vocab_size: int) -> None:
        super().__init__()
        self.model = model
        self.vocab_size = vocab_size  # the output layer may be padded beyond it
        self.packs = packing.enable_packing(model, lambda **arguments: model(**arguments, use_cache=False).logits)
        one_token = torch.zeros(1, 1, dtype=torch.long)
        self.is_separable = output_layer.is_separable(model, self._padded_arguments(one_token, None, one_token))

    def forward(
        self, tokens: Tensor, mask: Tensor | None, labels: Tensor | None, token_loss: TokenLoss | None
    ) -> Tensor:
        """With `token_loss`, `mask` and `labels` may be on the host, which spares it waiting for the device."""
        if labels is None or token_loss is None:
            return self.model(**self._padded_arguments(tokens, mask, labels)).logits[..., : self.vocab_size]
        if mask is not None:
            tokens, mask, labels = self._trimmed(tokens, mask, labels)
        if mask is not None and self.should_pack(mask):
            arguments = packing.packed_arguments(self.model, tokens, mask) | {"use_cache": False}
            labels = labels[mask][None]
        else:
            arguments = self._padded_arguments(tokens, mask, labels)
        labelled = tuple(packing.beside(tokens, indices) for indices in (labels != IGNORED).nonzero(as_tuple=True))
        labels = packing.beside(tokens, labels)

        def loss_within_vocabulary(logits: Tensor, wanted: Tensor) -> Tensor:
            return token_loss(logits[:, : self.vocab_size], wanted)

        if not self.is_separable:
            return loss_within_vocabulary(self.model(**arguments).logits[labelled], labels[labelled])
        states = output_layer.final_states(self.model, arguments)
        return output_layer.chunked_loss(self.model, states[labelled], labels[labelled], loss_within_vocabulary)

    def _trimmed(self, tokens: Tensor, mask: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Without the columns that are all padding, which a micro-batch has from the rest of its batch."""
        length = answer_length = int(mask.sum(1).max())
        if self.model.config.is_encoder_decoder:
            counts = torch.arange(1, labels.shape[1] + 1, device=labels.device)
            answer_length = max(1, int((counts * (labels != IGNORED)).max()))
        return tokens[:, :length], mask[:, :length], labels[:, :answer_length]

    def _padded_arguments(self, tokens: Tensor, mask: Tensor | None, labels: Tensor | None) -> dict[str, Any]:
        arguments = {"input_ids": tokens, "use_cache": False}
        if not self.model.config.is_encoder_decoder:
            return arguments  # padding comes last, so a causal model never sees it
        if labels is None:
            raise Refused("An encoder-decoder model gives scores only beside an answer. Generate one instead.")
        decoder_tokens = self.model.prepare_decoder_input_ids_from_labels(labels=packing.beside(tokens, labels))
        mask = None if mask is None else packing.beside(tokens, mask)
        return arguments | {"attention_mask": mask, "decoder_input_ids": decoder_tokens}


def _check_input(model: Any, schema: Schema, name: str) -> None:
    """Refuse a model that cannot take this kind of data."""
    if ("height" in schema.input.dims) != (model.main_input_name == "pixel_values"):
        raise Refused(f"model.name: {name} takes {model.main_input_name}, but the input is {schema.input}.")
    if model.config.is_encoder_decoder and schema.target and schema.target.vocab_size and not schema.input.is_variable:
        raise Refused(f"model.name: {name} is an encoder-decoder model, which needs prompts and answers: data=chat.")
    if schema.input.vocab_size and schema.input.vocab_size > (known := model.get_input_embeddings().num_embeddings):
        raise Refused(f"model.name: {name} knows {known:,} tokens, but the tokenizer has {schema.input.vocab_size:,}.")
