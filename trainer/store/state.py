"""Nested state as JSON and tensors, which safetensors stores. Nothing is ever pickled."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import Failed
from trainer.shards import LazyTensor

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "deque": deque}


def encode(value: Any, name: str, tensors: dict[str, Any]) -> Any:
    """JSON for the value. Its tensors go into `tensors`, under names that begin with `name`."""
    if isinstance(value, Tensor) and value.layout != torch.strided:
        coordinates = value.detach().to_sparse_coo().coalesce()
        layout = str(value.layout).removeprefix("torch.")
        return {
            "sparse": encode([coordinates.indices(), coordinates.values(), list(value.shape), layout], name, tensors)
        }
    if isinstance(value, Tensor) and value.dtype == torch.complex128:
        return {"complex": encode(torch.view_as_real(value.resolve_conj()), name, tensors)}
    if isinstance(value, Tensor | LazyTensor | np.ndarray):
        while name in tensors:  # as for the keys 1 and "1"
            name += "'"
        tensors[name] = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        return {"array" if isinstance(value, np.ndarray) else "tensor": name}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        items = [[encode(key, name, tensors), encode(item, f"{name}/{key}", tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, deque) and value.maxlen is not None:
        return {"bounded_deque": encode([list(value), value.maxlen], name, tensors)}
    if isinstance(value, list | tuple | set | deque):
        encoded = [encode(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return next(({tag: encoded} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), encoded)
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, PurePath):
        return str(value)
    raise Failed(f"Cannot save {name}: a checkpoint holds tensors and plain values, not {type(value).__name__}.")


def refers_to_tensors(encoded: Any) -> bool:
    if isinstance(encoded, dict):
        return bool(encoded.keys() & {"tensor", "array"}) or refers_to_tensors(list(encoded.values()))
    return isinstance(encoded, list) and any(map(refers_to_tensors, encoded))


def decode(encoded: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(encoded, list):
        return [decode(item, tensors) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, content),) = encoded.items()
    match tag:
        case "tensor":
            return tensors[content]
        case "array":
            return tensors[content].numpy()
        case "complex":
            return torch.view_as_complex(decode(content, tensors))
        case "sparse":
            indices, values, shape, layout = decode(content, tensors)
            coordinates = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
            return coordinates.to_sparse(layout=getattr(torch, layout))
        case "bounded_deque":
            return deque(*decode(content, tensors))
        case "float":
            return float(content)
        case "bytes":
            return bytes.fromhex(content)
        case "dict" | "counter":
            mapping = dict(decode(content, tensors))
            return Counter(mapping) if tag == "counter" else mapping
    return _COLLECTIONS[tag](decode(content, tensors))
