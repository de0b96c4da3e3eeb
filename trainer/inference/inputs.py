"""Whatever a user gives to predict, preprocessed as in training."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from trainer import urls
from trainer.data import cache
from trainer.data.batch import Batch, Padded, leaves
from trainer.data.encoders import arrays
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.images import ImageEncoder
from trainer.data.loading.samples import named_inputs
from trainer.data.readers import frames
from trainer.data.readers.files import expand
from trainer.data.source import Inputs, Request, Source
from trainer.data.streams import collate
from trainer.errors import Refused, abridge
from trainer.schema import Field, Schema

if TYPE_CHECKING:
    import pyarrow as pa

_TEXTS_AT_ONCE = 512


@dataclass(frozen=True)
class InputReader:
    source: Source
    request: Request
    schema: Schema
    encoder: Encoder | None
    float_type: torch.dtype

    def pieces(self, inputs: Any) -> Iterator[Inputs]:
        """Inputs of any kind, some samples at a time."""
        takes_texts = self.encoder is not None and self.encoder.kind in ("documents", "terms")
        if isinstance(inputs, str | os.PathLike):
            return self._from_files([inputs])
        if _is_list_of(str, inputs) and takes_texts:
            return self._from_texts(list(inputs))
        if _is_list_of(os.PathLike, inputs) or (_is_list_of(str, inputs) and is_tensor(self.schema.input)):
            return self._from_files(inputs)
        if self.encoder and frames.is_frame(inputs):
            return self._from_table(frames.to_arrow(inputs))
        if isinstance(inputs, Dataset | DataLoader):
            return map(_piece, self.source.from_dataset(inputs, self.schema, self.request, self.float_type))
        return self._from_arrays(inputs)

    def _from_files(self, paths: Sequence[str | os.PathLike[str]]) -> Iterator[Inputs]:
        return self._read(expand([urls.to_path(path).absolute() for path in paths], "predict"))

    def _read(self, files: Sequence[Any]) -> Iterator[Inputs]:
        return self.source.unlabelled(files, self.schema, self.encoder, self.request)

    def _from_texts(self, texts: list[str]) -> Iterator[Inputs]:
        assert self.encoder
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            group = texts[start : start + _TEXTS_AT_ONCE]
            encoded = self.encoder.encode([text.strip() for text in group])
            yield Inputs(Batch(encoded, None, len(group)), {"text": group})

    def _from_table(self, table: "pa.Table") -> Iterator[Inputs]:
        from trainer.data.readers.table.in_memory import InMemory

        if not len(table):
            raise Refused("The table has no rows.")
        if self.source.has_columns:
            yield from self._read([InMemory(table)])
        else:
            with frames.as_file(table, ".parquet", "the table") as path:
                yield from self._read([path])

    def _from_arrays(self, inputs: Any) -> Iterator[Inputs]:
        if isinstance(self.encoder, ImageEncoder):
            inputs = self.encoder.rescale(inputs)
        elif self.encoder:
            raise Refused(f"A run on {self.encoder.kind} data reads files, not arrays. Give a path or a DataFrame.")
        given = self._by_name(inputs)
        masks = {name: _as_array(mask) for name, mask in given.items() if name not in self.schema.inputs}
        checked = {}
        for name, field in self.schema.inputs.items():
            values = _stacked(given[name], field, name)
            if isinstance(values, Padded):
                masks[f"{name}_mask"] = _as_array(values.mask)
                values = values.values
            checked[name] = self._checked(values, field, name)
        if len({len(values) for values in checked.values()}) > 1:
            found = ", ".join(f"{name} has {len(values):,}" for name, values in checked.items())
            raise Refused(f"Each input needs one row for every sample, but {found}.")
        return (Inputs(batch, {}) for batch in arrays.batches(checked, masks, self.schema, self.float_type))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        """Each input under the schema's name for it, and any masks."""
        is_single = self.schema.call == "single"
        given = {"input": inputs} if is_single and not isinstance(inputs, Mapping) else named_inputs(inputs)
        if is_single and "input" not in given:  # whatever it is called
            given["input"] = next((values for name, values in given.items() if not name.endswith("mask")), None)
        if missing := [name for name in self.schema.inputs if given.get(name) is None]:
            raise Refused(f"The model takes {self.schema.describe_inputs()}, and was not given {abridge(missing)}.")
        return {name: values for name, values in given.items() if name in self.schema.inputs or name.endswith("mask")}

    def _checked(self, values: Any, field: Field, name: str) -> Any:
        if not is_tensor(field):
            return list(values)
        array = arrays.conformed(_as_array(values), field, name)
        if self.source.reads_paths:  # a user's own dataset may give NaN, to a model that expects it
            arrays.refuse_non_finite(array, name)
        return array


def is_tensor(field: Field) -> bool:
    """False where a user's dataset gave plain values, such as strings."""
    return isinstance(getattr(torch, field.dtype, None), torch.dtype)


def _stacked(values: Any, field: Field, name: str) -> Any:
    """A list of samples as one batch. A sequence in a list is known to have no padding."""
    if not (isinstance(values, list) and values and is_tensor(field)):
        return values
    try:
        stacked = collate(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Refused(f"The samples of {name} cannot be stacked: {error}.") from None
    if isinstance(stacked, Padded) and not field.is_variable:
        raise Refused(f"The samples of {name} differ in length, but the model takes {field}.")
    return Padded.whole(stacked) if field.has_mask and isinstance(stacked, Tensor) else stacked


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = np.asarray(values)
    # Reading lets go of a mapping's pages, and with them of whatever the caller changed in memory only.
    return array.copy() if array.flags.writeable and cache.mapping_of(array) is not None else array


def _piece(inputs: Any) -> Inputs:
    return Inputs(Batch(inputs, None, len(next(leaves(inputs)))), {})


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, kind) for item in value)
