"""A trained model in a form that loads without this package, and JSON that says how to feed and read it."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer import __version__, disk
from trainer.config.saved import to_values
from trainer.data.batch import Batch, Padded
from trainer.data.loading.gathered import arrange
from trainer.errors import Failed, Refused
from trainer.inference.predictor import Predictor
from trainer.models.adapters import merge_adapters
from trainer.schema import Field
from trainer.store import tensor_files


class _Flat(nn.Module):
    """The model as the task calls it, taking plain tensors: each input, followed by its mask if it is padded."""

    def __init__(self, trained: Predictor) -> None:
        super().__init__()
        self.model, self.task, self.schema = trained.model, trained.task, trained.schema
        self.masked = [field.has_mask and trained.task.takes_mask for field in self.schema.inputs.values()]

    def inputs(self) -> Iterator[tuple[str, Field, bool]]:
        """The name of each tensor, the field that it belongs to, and whether it is that field's mask."""
        for (name, field), masked in zip(self.schema.inputs.items(), self.masked, strict=True):
            yield name, field, False
            if masked:
                yield f"{name}_mask", field, True

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        inputs = [Padded(next(given), next(given)) if masked else next(given) for masked in self.masked]
        return self.task.forward(self.model, Batch(arrange(inputs, self.schema), None, -1))


def export(trained: Predictor, kind: str, out: Path) -> None:
    merge_adapters(trained.model)
    flat = _Flat(trained).eval()
    with disk.replacing(out) as temporary:
        if kind == "safetensors":
            tensor_files.write(temporary, trained.model.state_dict())
        else:
            _write_graph(flat, _examples(flat, trained.runner.dtype), kind, temporary)
    description = {
        "trainer": __version__,
        "step": trained.step,
        "model": to_values(trained.config)["model"],
        "inputs": [name for name, _, _ in flat.inputs()],
        "output": trained.task.output_meaning(),
        "schema": trained.schema.to_json(),
        "preprocessing": trained.encoder and trained.encoder.to_json(),
    }
    disk.write_json(out.with_suffix(".json"), description)


def _examples(flat: _Flat, float_type: torch.dtype) -> dict[str, Tensor]:
    examples = {}
    for name, field, is_mask in flat.inputs():
        dtype = float_type if field.dtype == "float32" else getattr(torch, field.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise Refused(f"Only tensors can go into an exported graph, but the input {name} is {field.dtype}.")
        shape = (3, *(size or 7 for size in field.shape))
        examples[name] = torch.ones(shape[:2], dtype=torch.bool) if is_mask else torch.zeros(shape, dtype=dtype)
    return examples


def _write_graph(flat: _Flat, examples: dict[str, Tensor], kind: str, path: Path) -> None:
    arguments, names, free = tuple(examples.values()), list(examples), torch.export.Dim.DYNAMIC
    shapes = (tuple({0: free, 1: free} if each.dims[:1] == ("length",) else {0: free} for _, each, _ in flat.inputs()),)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            if kind == "pt2":
                with path.open("wb") as file:
                    torch.export.save(torch.export.export(flat, arguments, dynamic_shapes=shapes), file)
            else:
                program = torch.onnx.export(
                    flat, arguments, input_names=names, output_names=["output"], dynamic_shapes=shapes, verbose=False
                )
                assert program
                path.write_bytes(program.model_proto.SerializeToString())
    except OSError:
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = "format=safetensors works for any model."
        raise Failed(f"torch cannot trace this model as {kind}: {reason}\n{advice}") from None
    finally:
        logging.disable(logging.NOTSET)
