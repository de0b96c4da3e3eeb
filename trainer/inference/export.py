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
from trainer.data.encoders.table import TableEncoder
from trainer.data.loading.gathered import arrange
from trainer.errors import Failed, Refused, TrainerError
from trainer.inference import export_checks
from trainer.inference.inputs import is_tensor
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


def export(trained: Predictor, kind: str, out: Path, raw: bool = False) -> None:
    """The file takes its place only once it has been run, and has given what the model gives."""
    merge_adapters(trained.model)
    flat = _Flat(trained).eval()
    if raw:
        from trainer.inference.onnx_columns import refuse_what_cannot_be_encoded

        refuse_what_cannot_be_encoded(trained.input_columns)
        if not trained.task.output_meaning():
            raise Refused(f"raw=true: ONNX cannot follow how {trained.task.describe()} predicts. Export without it.")
    with disk.replacing(out) as temporary:
        if kind == "safetensors":
            tensor_files.write(temporary, trained.model.state_dict())
            export_checks.check_weights(temporary, trained.model)
        else:
            # Checked at other sizes than the traced ones, since a trace may have taken those for constants.
            traced, *checked = (_examples(flat, trained.runner.dtype, *sizes) for sizes in ((3, 7), (5, 9), (1, 6)))
            with torch.no_grad():  # first, or the trace would leave its fake tensors in whatever the model memoises
                output = flat(*(tensor.clone() for tensor in traced.values()))
            _write_graph(flat, traced, kind, temporary)
            with _failing_plainly():
                export_checks.check_graph(temporary, kind, flat, checked)
                if raw:
                    _add_preprocessing(trained, output[0].numel(), temporary)
    description = {
        "trainer": __version__,
        "step": trained.step,
        "model": to_values(trained.config)["model"],
        "inputs": [name for name, _, _ in flat.inputs()],
        "output": trained.task.output_meaning(),
        "schema": trained.schema.to_json(),
        "preprocessing": trained.encoder and trained.encoder.to_json(),
    }
    if raw:  # the graph holds the rest
        description = {key: description[key] for key in ("trainer", "step", "model")}
        description["inputs"] = {column.name: column.kind for column in trained.input_columns}
        description["classes"] = trained.schema.target and trained.schema.target.classes
    disk.write_json(out.with_suffix(".json"), description)


def _add_preprocessing(trained: Predictor, output_width: int, path: Path) -> None:
    import onnx

    from trainer.inference.onnx_columns import on_raw_columns

    encoders = [encoder for encoder in trained.encoders if isinstance(encoder, TableEncoder)]
    bare, meaning = onnx.load_from_string(path.read_bytes()), trained.task.output_meaning()
    path.write_bytes(on_raw_columns(bare, trained.input_columns, encoders, meaning, output_width).SerializeToString())
    export_checks.check_raw_graph(path, trained, [feature for encoder in encoders for feature in encoder.features])


def _examples(flat: _Flat, float_type: torch.dtype, samples: int, length: int) -> dict[str, Tensor]:
    """Random inputs. Where there is a mask, the last sample is shorter than the others."""
    generator, examples = torch.Generator().manual_seed(0), {}
    for name, field, is_mask in flat.inputs():
        if not is_tensor(field):
            raise Refused(f"Only tensors can go into an exported graph, but the input {name} is {field.dtype}.")
        dtype = float_type if field.dtype == "float32" else getattr(torch, field.dtype)
        shape = (samples, *(size or length for size in field.shape))
        if is_mask:
            examples[name] = torch.ones(shape[:2], dtype=torch.bool)
            examples[name][-1, -2:] = samples == 1
        elif dtype == torch.bool:
            examples[name] = torch.ones(shape, dtype=dtype)
        elif dtype.is_floating_point:
            examples[name] = torch.rand(shape, generator=generator, dtype=dtype)
        else:
            examples[name] = torch.randint(field.vocab_size or 1, shape, generator=generator, dtype=dtype)
    return examples


@contextlib.contextmanager
def _failing_plainly() -> Iterator[None]:
    try:
        yield
    except (OSError, TrainerError):
        raise
    except Exception as error:
        raise Failed(f"The exported graph does not run, so nothing was written: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]


def _write_graph(flat: _Flat, examples: dict[str, Tensor], kind: str, path: Path) -> None:
    arguments, names, free = tuple(examples.values()), list(examples), torch.export.Dim.DYNAMIC
    shapes = (
        tuple({0: free, 1: free} if field.dims[:1] == ("length",) else {0: free} for _, field, _ in flat.inputs()),
    )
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
        advice = "format=safetensors works for any model."
        raise Failed(f"torch cannot trace this model as {kind}: {_first_line(error)}\n{advice}") from None
    finally:
        logging.disable(logging.NOTSET)
