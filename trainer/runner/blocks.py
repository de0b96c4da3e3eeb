"""Find a model's repeated blocks, which are the units of sharding and of recomputation."""

from collections import defaultdict

import torch
from torch import nn

Family = dict[str, nn.Module]  # siblings of one class, by name
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def repeated_blocks(parent: nn.Module, prefix: str = "") -> list[Family]:
    """The outermost sets of two or more siblings that have one class and hold parameters."""
    by_class: dict[type, Family] = defaultdict(dict)
    for name, child in parent.named_children():
        if next(child.parameters(), None) is not None and not isinstance(child, torch.jit.ScriptModule):
            by_class[type(child)][prefix + name] = child
    families = []
    for kind, siblings in by_class.items():
        within = [family for name, child in siblings.items() for family in repeated_blocks(child, f"{name}.")]
        # Attributes such as `encoder` and `decoder` may share a class and still be halves of the model, not blocks.
        is_sequence = isinstance(parent, _CONTAINERS) or not within
        can_be_called = kind.forward is not nn.Module.forward  # type: ignore[attr-defined]
        families += [siblings] if len(siblings) > 1 and is_sequence and can_be_called else within
    return families
