"""The `Encoder`: what a source fits on its training split, saved with the run as `preprocessing.json`."""

import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, get_args, get_origin, get_type_hints

from torch import Tensor

from trainer.schema import Field, Schema

# By the name that records hold. Each is imported on demand, since most need a heavy library.
_CLASSES = {
    "table": "trainer.data.encoders.table:TableEncoder",
    "series": "trainer.data.encoders.series:SeriesEncoder",
    "images": "trainer.data.encoders.images:ImageEncoder",
    "text": "trainer.data.encoders.text:TextEncoder",
    "documents": "trainer.data.encoders.text:DocumentEncoder",
    "terms": "trainer.data.encoders.terms:TermEncoder",
    "chat": "trainer.data.encoders.chat:ChatEncoder",
}


@dataclass(frozen=True, kw_only=True)
class Encoder(ABC):
    """Turns raw values into a model's input, and encoded targets back into the user's terms.

    Its fields are its record. Each holds plain JSON, a dataclass, or a list of dataclasses.
    """

    kind: ClassVar[str]
    version: ClassVar[int] = 1  # raised, with a step in store/migrate.py, when a released record changes its meaning

    target: Field

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """What `encode` gives, and the target that goes with it."""

    @abstractmethod
    def encode(self, raw: Any) -> Any:
        """The model's input, on the CPU, for some samples in memory."""

    def decode(self, encoded: Tensor) -> Any:
        """The label of each class index. Other targets are in the user's units already, and come back as lists."""
        if self.target.classes and not self.target.multi_label:
            return [self.target.classes[index] for index in encoded.tolist()]
        return encoded.tolist()

    def regroup(self, predictions: Any) -> Any:
        """Predictions for a file's samples, as its reader expects them: as they are, unless a sample is part of one."""
        return predictions

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "version": self.version, **_to_json(self)}


def restore(record: dict[str, Any]) -> Encoder:
    """The encoder that `to_json` made this record of. Raises ValueError if it is no such record."""
    try:
        values = dict(record)
        encoder_class = pkgutil.resolve_name(_CLASSES[values.pop("kind")])
        if (version := values.pop("version")) != encoder_class.version:
            raise ValueError(f"it has version {version}, and this release reads version {encoder_class.version}")
        return _from_json(encoder_class, values)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"a field is missing, unknown or of the wrong type: {error}") from None


def _to_json(value: Any) -> Any:
    """Like `dataclasses.asdict`, without copying every word of a vocabulary."""
    if is_dataclass(value):
        return {field.name: _to_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, list) and value and is_dataclass(value[0]):
        return [_to_json(item) for item in value]
    return value


def _from_json(annotation: Any, value: Any) -> Any:
    """The value with its dataclasses and tuples put back, as the annotation has them."""
    if value is None or annotation in (str, int, float, bool):
        return value
    if get_origin(annotation) is UnionType:
        annotation = next(option for option in get_args(annotation) if option is not NoneType)
    if isinstance(annotation, type) and is_dataclass(annotation):
        types = _field_types(annotation)
        return annotation(**{name: _from_json(types[name], item) for name, item in value.items()})
    container = get_origin(annotation)
    if container is tuple or (container is list and is_dataclass(get_args(annotation)[0])):
        return container(_from_json(get_args(annotation)[0], item) for item in value)
    return value


_field_types = cache(get_type_hints)
