"""Run a padded batch through a `transformers` model as one row with no padding, in which samples stay apart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_ATTENTION = "packed"  # our name in transformers' registry of attention functions
# Short samples share a call to attention, under a mask, up to this many tokens. On a GPU calls cost more than products.
_BLOCK_TOKENS_ON_CPU, _BLOCK_TOKENS = 64, 1024


class _Block(NamedTuple):
    """A stretch of the packed row that holds whole samples."""

    length: int
    same_sample: Tensor | None  # [1, 1, length, length], or None if it holds one sample


def enable_packing(model: Any, run: Callable[..., Tensor]) -> bool:
    """Give the model packed attention if that provably changes nothing, and return whether it did.

    `run` takes the model's keyword arguments and gives an output for each token.
    """
    import transformers
    from transformers.masking_utils import sdpa_mask

    if model.config._attn_implementation != "sdpa" or model.config.is_encoder_decoder:
        return False
    transformers.AttentionInterface.register(_ATTENTION, _attention)
    transformers.AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    model.set_attn_implementation(_ATTENTION)
    if _samples_stay_apart(model, run):
        return True
    model.set_attn_implementation("sdpa")
    return False


def fits_attention_window(model: Any, length: int) -> bool:
    """Whether each token of a sample may see all those before it. Packed attention knows no sliding window."""
    config = model.config.get_text_config()
    windows = [getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size")]
    return all(length <= window for window in windows if window)


def packed_arguments(model: Any, tokens: Tensor, mask: Tensor) -> dict[str, Any]:
    """The model's keyword arguments for the real tokens, laid end to end. `mask` may be on the host."""
    # RoBERTa and its kin count positions from after their padding token.
    padding_token = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    first_position = 0 if padding_token is None else padding_token + 1
    samples, positions = (beside(tokens, indices) for indices in mask.nonzero(as_tuple=True))
    return {
        "input_ids": tokens[samples, positions][None],
        "position_ids": positions[None] + first_position,
        # A mask of four dimensions is handed on as it is, which spares the model building one of the row's square.
        "attention_mask": tokens.new_ones(1, 1, 1, 1, dtype=torch.bool),
        "packed_blocks": _blocks(samples, mask.sum(1).tolist()),
    }


def beside(tokens: Tensor, tensor: Tensor) -> Tensor:
    """The tensor on the tokens' device. The host does not wait for a copy to a GPU."""
    return tensor.to(tokens.device, non_blocking=tokens.is_cuda)


def _blocks(samples: Tensor, lengths: list[int]) -> list[_Block]:
    """`samples` has the number of each token's sample."""
    most = _BLOCK_TOKENS_ON_CPU if samples.device.type == "cpu" else _BLOCK_TOKENS
    groups: list[list[int]] = []
    for length in lengths:
        if groups and sum(groups[-1]) + length <= most:
            groups[-1].append(length)
        else:
            groups.append([length])
    blocks = []
    for group, numbers in zip(groups, samples.split([sum(group) for group in groups]), strict=True):
        same_sample = (numbers[:, None] == numbers)[None, None] if len(group) > 1 else None
        blocks.append(_Block(sum(group), same_sample))
    return blocks


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packed_blocks: list[_Block] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' own attention, on each block by itself, so that its cost grows in line with the row."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as attend

    if packed_blocks is None:
        return attend(module, query, key, value, attention_mask, **options)
    lengths = [block.length for block in packed_blocks]
    pieces = zip(packed_blocks, *(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
    outputs = []
    for block, queries, keys, values in pieces:
        allowed = block.same_sample
        if allowed is not None and getattr(module, "is_causal", True):
            allowed = allowed.tril()
        outputs.append(attend(module, queries, keys, values, allowed, **options)[0])
    return torch.cat(outputs, dim=1), None


@torch.no_grad()
def _samples_stay_apart(model: Any, run: Callable[..., Tensor]) -> bool:
    """Whether a packed batch gives what a padded one does, and changing one sample leaves the other untouched."""
    tokens = torch.arange(5, 13).view(2, 4) % model.get_input_embeddings().num_embeddings
    mask = torch.tensor([[True, True, True, False], [True, True, True, True]])
    changed = torch.stack([tokens[1], tokens[1]])
    try:
        padded = run(input_ids=tokens, attention_mask=mask)[mask]
        packed, packed_changed = (run(**packed_arguments(model, batch, mask))[0] for batch in (tokens, changed))
    except Exception:  # a model that takes no positions, or does not hand our blocks on to its attention
        return False
    scale = padded.abs().max().item()
    agrees = torch.allclose(packed, padded, rtol=0, atol=1e-4 * scale)
    return agrees and torch.allclose(packed[3:], packed_changed[3:], rtol=0, atol=1e-6 * scale)
