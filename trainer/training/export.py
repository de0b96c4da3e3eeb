"""A trained model in a form that loads without this package, and JSON that says how to feed and read it."""

import contextlib
import io
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer import __version__, disk
from trainer.config.saved import to_values
from trainer.data.batch import Batch, Padded
from trainer.data.gathered import arrange
from trainer.errors import Failed, Refused
from trainer.runs.checkpoints import pack
from trainer.training.trained import Trained


class _Flat(nn.Module):
    """The model as the task calls it, taking plain tensors: each input, followed by its mask if it is padded."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self.model, self.task, self.schema = trained.model, trained.task, trained.schema
        self.masked = [field.is_variable and trained.task.takes_mask for field in self.schema.inputs.values()]

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        inputs = [Padded(next(given), next(given)) if masked else next(given) for masked in self.masked]
        return self.task.forward(self.model, Batch(arrange(inputs, self.schema), None, -1))


def export(trained: Trained, kind: str, out: Path) -> None:
    flat, batch = _Flat(trained).eval(), torch.export.Dim.DYNAMIC
    examples: dict[str, Tensor] = {}
    dynamic: list[dict[int, Any]] = []
    for (name, field), masked in zip(trained.schema.inputs.items(), flat.masked, strict=True):
        dtype = trained.runner.dtype if field.dtype == "float32" else getattr(torch, field.dtype, None)
        if not isinstance(dtype, torch.dtype) and kind != "safetensors":
            raise Refused(f"Only tensors can go into an exported graph, but the input {name} is {field.dtype}.")
        examples[name] = torch.zeros(
            3, *(size or 7 for size in field.shape), dtype=dtype if isinstance(dtype, torch.dtype) else None
        )
        examples |= {f"{name}_mask": torch.ones(examples[name].shape[:2], dtype=torch.bool)} if masked else {}
        dynamic += [{0: batch, 1: batch} if field.dims[:1] == ("length",) else {0: batch}] * (1 + masked)

    with disk.replacing(out) as temporary:
        if kind == "safetensors":
            temporary.write_bytes(
                pack({name: each for name, each in trained.model.state_dict().items() if isinstance(each, Tensor)})
            )
        else:
            _write_graph(flat, examples, dynamic, kind, temporary)
    description = {
        "trainer": __version__,
        "step": trained.step,
        "model": to_values(trained.config)["model"],
        "inputs": list(examples),
        "output": trained.task.output_meaning(),
        "schema": trained.schema.to_json(),
        "preprocessing": trained.fitted,
    }
    disk.write_json(out.with_suffix(".json"), description)


def _write_graph(
    flat: _Flat, examples: dict[str, Tensor], dynamic: list[dict[int, Any]], kind: str, path: Path
) -> None:
    if kind == "onnx" and not (find_spec("onnx") and find_spec("onnxscript")):
        raise Refused("format=onnx needs two more packages. Install them with: pip install onnx onnxscript")
    arguments, shapes = tuple(examples.values()), (tuple(dynamic),)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            if kind == "pt2":
                with path.open("wb") as file:
                    torch.export.save(torch.export.export(flat, arguments, dynamic_shapes=shapes), file)
            else:
                program = torch.onnx.export(
                    flat,
                    arguments,
                    input_names=list(examples),
                    output_names=["output"],
                    dynamic_shapes=shapes,
                    verbose=False,
                )
                assert program
                path.write_bytes(program.model_proto.SerializeToString())
    except OSError:
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Failed(
            f"torch cannot trace this model as {kind}: {reason}\nformat=safetensors works for any model."
        ) from None
    finally:
        logging.disable(logging.NOTSET)
