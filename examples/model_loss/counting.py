"""A Hugging Face model that returns its own loss. A tiny GPT-2 learns to count on from any number."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

NUMBERS = 32


def sequences(size, seed):
    """Dicts of the model's own arguments. They differ in length, and are padded for you."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(NUMBERS, (size,), generator=generator)
    lengths = torch.randint(4, 12, (size,), generator=generator)
    counted = [(start + torch.arange(length)) % NUMBERS for start, length in zip(starts, lengths, strict=True)]
    return [{"input_ids": tokens, "labels": tokens} for tokens in counted]


def tiny_gpt2(width=32):
    sizes = {"vocab_size": NUMBERS, "n_positions": 16, "n_embd": width, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))
