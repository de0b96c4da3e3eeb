"""The recipes for text and chat, which look at the config as well as at the data."""

import math

import torch

from trainer.config.settings import Config
from trainer.data.encoders.terms import TermEncoder
from trainer.data.source import Data
from trainer.data.sources.chat import ChatSplit
from trainer.engine.recipes.origins import is_left_to_us
from trainer.engine.recipes.sizes import Values

# On a CPU, larger passes are no faster, and their activations are most of the memory.
_TOKENS_PER_PASS_ON_CPU, _TOKENS_PER_PASS = 512, 4096


def text(data: Data, samples: int, config: Config) -> Values:
    if isinstance(data.encoder, TermEncoder):
        return _bag_of_words(data, samples, config)
    if data.schema.target and data.schema.target.vocab_size:
        steps = min(5_000, max(100, 2 * samples // 16))
        return {"data.batch_size": 16, "train.steps": steps, "Transformer.depth": 2 if steps < 5_000 else 4}
    model = {"Transformer.width": 64, "Transformer.depth": 1, "Transformer.dropout": 0.2}
    return {"data.batch_size": 32, "train.epochs": min(30, max(2, round(40_000 / samples))), **model}


def _bag_of_words(data: Data, samples: int, config: Config) -> Values:
    """SGD from zero stays near the solution of least norm, as an L2 penalty would. Adam overrates rare terms."""
    batch = 32 if samples < 4_000 else 64 if samples < 16_000 else 128
    epochs = 8 if samples < 8_000 else 4
    steps = max(300, epochs * samples // batch)
    values: Values = {"data.batch_size": batch, "train.steps": steps}
    if is_left_to_us(config, "train.steps", "train.epochs"):
        values["train.eval_every"] = math.ceil(steps / 4)  # more would let a small validation set pick by chance
    if config.model.component.name != "BagOfWords":
        values["model._target_"] = "model/bag_of_words"
    if is_left_to_us(config, "optim"):
        classes = len(data.schema.target.classes or ()) if data.schema.target else 0
        rate = 0.03 * math.sqrt(min(classes, 50)) * batch / 32 if classes else 0.01
        values |= {"optim._target_": "torch.optim.SGD", "optim.lr": round(rate, 3), "optim.momentum": 0.9}
    return values


def chat(data: Data, samples: int, config: Config) -> Values:
    values: Values = {} if config.lora.rank else {"optim.lr": 2e-5}
    if isinstance(split := data.splits["train"], ChatSplit):
        has_gpu = config.runner.device != "cpu" and torch.cuda.device_count() > 0
        size = max(1, int((_TOKENS_PER_PASS if has_gpu else _TOKENS_PER_PASS_ON_CPU) / split.mean_length))
        values |= {"train.micro_batch_size": size} if size < config.data.batch_size else {}
    return values
