from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import Refused, require
from trainer.models.sequence_ends import mean_over_steps
from trainer.schema import Schema


class HuggingFace(nn.Module):
    """A pretrained `backbone` under a new linear `head`; or, on running text, a causal language model as it is."""

    brings_preprocessing = True  # the data takes its image size or its tokenizer from `name`

    def __init__(self, schema: Schema, out_features: int, name: str) -> None:
        super().__init__()
        self.backbone = _Backbone(schema, name)
        sample = torch.zeros(1, *(size or 4 for size in schema.input.shape), dtype=getattr(torch, schema.input.dtype))
        with torch.no_grad():
            width = self.backbone(sample).shape[-1]
        # A language model's output may be padded beyond its vocabulary.
        self.vocab_size = out_features if self.backbone.is_language else None
        self.head = nn.Identity() if self.backbone.is_language else nn.Linear(width, out_features)

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.head(self.backbone(inputs, mask))[..., : self.vocab_size]


class _Backbone(nn.Module):
    mean: Tensor
    spread: Tensor

    def __init__(self, schema: Schema, name: str) -> None:
        super().__init__()
        require("model=huggingface", "transformers")
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.is_image = "height" in schema.input.dims
        self.is_language = bool(schema.target and schema.target.vocab_size)
        loader: Any = transformers.AutoModelForCausalLM if self.is_language else transformers.AutoModel
        # Weights as safetensors and no code from the hub, so that a name can run nothing.
        self.model = loader.from_pretrained(name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32)
        if self.is_image != (self.model.main_input_name == "pixel_values"):
            raise Refused(f"model.name: {name} takes {self.model.main_input_name}, but the input is {schema.input}.")
        if self.is_image:
            settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
            for buffer, key, neutral in (("mean", "image_mean", 0.0), ("spread", "image_std", 1.0)):
                value = settings.get(key, neutral) if settings.get("do_normalize", True) else neutral
                self.register_buffer(buffer, torch.tensor(value).view(-1, 1, 1))
            self.has_class_token = any("cls_token" in each for each, _ in self.model.named_parameters())

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.is_language:
            return self.model(input_ids=inputs, use_cache=False).logits
        if not self.is_image:
            return mean_over_steps(self.model(input_ids=inputs, attention_mask=mask).last_hidden_state, mask)
        states = self.model(pixel_values=(inputs - self.mean) / self.spread).last_hidden_state
        return states.mean((2, 3)) if states.ndim == 4 else states[:, 0] if self.has_class_token else states.mean(1)
