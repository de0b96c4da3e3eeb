"""Run an exported file once on made-up inputs, and compare it with the model that it came from."""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn

from trainer.data.batch import leaves
from trainer.data.encoders.table_features import Feature
from trainer.errors import Failed
from trainer.inference.predictor import Predictor

_TOLERANCE = 1e-3  # relative to each value, and to the largest
_ROWS = 64


def check_weights(path: Path, model: nn.Module) -> None:
    written = load_file(path)
    weights = {name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, Tensor)}
    for name, tensor in weights.items():
        if name not in written or not ((written[name] == tensor) | tensor.isnan()).all():
            raise Failed(f"The exported {name} is not the model's, so nothing was written.")


@torch.no_grad()
def check_graph(path: Path, kind: str, model: nn.Module, batches: Sequence[dict[str, Tensor]]) -> None:
    if kind == "onnx":
        run = _onnx_runner(path)
        outputs = [list(run({name: tensor.numpy() for name, tensor in batch.items()}).values()) for batch in batches]
    else:
        with path.open("rb") as file:
            program = torch.export.load(file).module()
        outputs = [_arrays(program(*(tensor.clone() for tensor in batch.values()))) for batch in batches]
    for batch, exported in zip(batches, outputs, strict=True):
        expected, again = (_arrays(model(*(tensor.clone() for tensor in batch.values()))) for _ in range(2))
        for ours, repeated, theirs in zip(expected, again, exported, strict=False):
            if np.array_equal(ours, repeated, equal_nan=True):  # or else it draws at random, and cannot be compared
                _compare("output", theirs, ours)


def check_raw_graph(path: Path, trained: Predictor, features: Sequence[Feature]) -> None:
    """On rows with blanks, outliers, other letter cases and unseen categories."""
    generator = np.random.default_rng(0)
    inputs = {feature.name: _made_up(feature, generator) for feature in features}
    dates = {feature.name for feature in features if feature.kind == "date"}
    table = pa.table({name: _as_times(cells) if name in dates else cells for name, cells in inputs.items()})
    expected = trained.task.predict(trained.outputs(trained.encode(table)))
    exported = _onnx_runner(path)(inputs)
    for name, values in expected.items():
        if isinstance(values, Tensor):  # labels follow from the probabilities
            _compare(name, exported[name], values.numpy().reshape(exported[name].shape))


def _made_up(feature: Feature, generator: np.random.Generator) -> NDArray[Any]:
    if feature.kind in ("category", "boolean"):
        words = feature.values if feature.kind == "category" else ["true", "false"]
        chosen = [words[index] for index in generator.integers(len(words), size=_ROWS)] if words else [""] * _ROWS
        cells = np.array(
            [word.upper() if word.isascii() and generator.random() < 0.3 else word for word in chosen], object
        )
        cells[generator.random(_ROWS) < 0.1] = ""
        if feature.kind == "category":
            cells[generator.random(_ROWS) < 0.1] = "never seen before"
        return cells
    numbers = feature.mean + feature.scale * generator.normal(0, 2, _ROWS)
    numbers[generator.random(_ROWS) < 0.1] = np.nan
    return numbers.round() if feature.kind == "date" else numbers.astype(np.float32)


def _as_times(seconds: NDArray[np.float64]) -> pa.Array:
    return pa.array(np.nan_to_num(seconds).astype(np.int64), pa.timestamp("s"), mask=np.isnan(seconds))


def _onnx_runner(path: Path) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """By ONNX Runtime where it is installed, and else by onnx's own slow evaluator."""
    if find_spec("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        inputs, outputs = ([value.name for value in side] for side in (session.get_inputs(), session.get_outputs()))
    else:
        from onnx.reference import ReferenceEvaluator

        session = ReferenceEvaluator(path.read_bytes())
        inputs, outputs = session.input_names, session.output_names
    return lambda given: dict(zip(outputs, session.run(None, {name: given[name] for name in inputs}), strict=True))


def _arrays(output: Any) -> list[NDArray[Any]]:
    tensors = [item for leaf in leaves(output) for item in (leaf if isinstance(leaf, list) else [leaf])]
    return [tensor.double().numpy() for tensor in tensors if isinstance(tensor, Tensor)]


def _compare(name: str, exported: NDArray[Any], expected: NDArray[Any]) -> None:
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    if exported.shape != expected.shape:
        difference = f"has the shape {list(exported.shape)}, and the model's {list(expected.shape)}"
    elif not np.allclose(exported, expected, _TOLERANCE, _TOLERANCE * largest, equal_nan=True):
        difference = f"differs from the model's by {np.abs(exported - expected).max():.3g}"
    else:
        return
    raise Failed(f"The exported graph's {name} {difference}, so nothing was written.")
