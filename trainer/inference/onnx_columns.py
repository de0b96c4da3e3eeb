"""`raw=true`: an ONNX graph that takes a table's columns and gives predictions.

Every constant comes from the encoder's `Vectorizer` and the task's `output_meaning`. ONNX runs no Python, so their
steps are said again here in its operators, and each export is compared with the real thing.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trainer.data.encoders.table import TableEncoder
from trainer.data.encoders.table_features import OUTLIER
from trainer.data.encoders.table_vectors import Listed
from trainer.data.readers.table.columns import Column
from trainer.data.readers.table.spellings import TRUTHS
from trainer.errors import Refused, abridge
from trainer.schema import Field

INPUT_TYPES = {
    "number": TensorProto.FLOAT,
    "date": TensorProto.DOUBLE,
    "category": TensorProto.STRING,
    "boolean": TensorProto.STRING,
}
_BOOLEANS = TRUTHS | {"1": 1, "1.0": 1, "0": 0, "0.0": 0}
_MOST_RESPELT = 50_000  # categories of a column that are also listed with padding
_ML = "ai.onnx.ml"


class _Builder:
    """Collects nodes. An operand is the name of a value, or anything that NumPy makes a constant of."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._names = (f"trainer/{number}" for number in itertools.count())

    def __call__(self, operator: str, *operands: Any, output: str | None = None, **attributes: Any) -> str:
        output = output or next(self._names)
        self.nodes.append(helper.make_node(operator, list(map(self._name, operands)), [output], **attributes))
        return output

    def lookup(self, strings: str, numbers: Mapping[str, int], default: int) -> str:
        table = {"keys_strings": list(numbers), "values_int64s": list(numbers.values()), "default_int64": default}
        return self("LabelEncoder", strings, domain=_ML, **table)  # type: ignore[arg-type]

    def _name(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        self.constants.append(numpy_helper.from_array(np.asarray(operand), next(self._names)))
        return self.constants[-1].name


def refuse_what_cannot_be_encoded(columns: Sequence[Column]) -> None:
    if not columns:
        raise Refused("raw=true is for runs that were trained with data=table.")
    if unfit := [f"{column.name} ({column.kind})" for column in columns if column.kind not in INPUT_TYPES]:
        raise Refused(
            f"raw=true: ONNX cannot encode the column(s) {abridge(unfit)}. Train with data.ignore naming them, "
            "export without raw=true, or use `trainer serve`."
        )
    if taken := [
        column.name for column in columns if re.fullmatch(r"prediction(_q[\d.]+)?|probabilities", column.name)
    ]:
        raise Refused(f"raw=true: the column {taken[0]} has the name of one of the graph's outputs. Rename it.")


def on_raw_columns(
    bare: onnx.ModelProto,
    columns: Sequence[Column],
    encoders: Sequence[TableEncoder],
    meaning: Mapping[str, Any],
    output_width: int,
) -> onnx.ModelProto:
    """The model between its preprocessing and the reading of its output. There is an encoder for each of its inputs."""
    model, build = onnx.compose.add_prefix(bare, "model/"), _Builder()
    graph = model.graph
    for encoder, vector in zip(encoders, graph.input, strict=True):
        build("Cast", _vector(build, encoder), to=vector.type.tensor_type.elem_type, output=vector.name)
    build.nodes += graph.node
    output = build("Reshape", build("Cast", graph.output[0].name, to=TensorProto.FLOAT), [-1, output_width])
    target = encoders[0].target
    outputs = (
        _classes(build, output, output_width, target, meaning)
        if target.classes
        else _values(build, output, target, meaning)
    )
    inputs = [helper.make_tensor_value_info(column.name, INPUT_TYPES[column.kind], ["rows"]) for column in columns]
    graph.CopyFrom(helper.make_graph(build.nodes, "trainer", inputs, outputs, [*graph.initializer, *build.constants]))
    model.opset_import.append(helper.make_opsetid(_ML, 3))
    return model


def _vector(build: _Builder, encoder: TableEncoder) -> str:
    """As `Vectors` lays it out: numbers, target means, missing flags, sines, cosines, categories."""
    fitted = encoder.vectorizer
    numbers, others = _numeric_parts(build, encoder) if fitted.numeric else ([], [])
    means, categories = [], []
    for column in fitted.listed:
        if column.feature.values:
            ranks = _ranks(build, column, encoder.missing)
            if len(column.means):
                means.append(build("Gather", column.means.T, ranks))
            places = build("Unsqueeze", build("Gather", column.places, ranks), [1])
            categories.append(build("Equal", places, column.places[0] + np.arange(column.feature.width)))
    parts = [build("Cast", part, to=TensorProto.FLOAT) for part in (*numbers, *means, *others, *categories)]
    return build("Concat", *parts, axis=1)


def _numeric_parts(build: _Builder, encoder: TableEncoder) -> tuple[list[str], list[str]]:
    """The standardised numbers and dates; and their missing flags, sines and cosines."""
    fitted = encoder.vectorizer
    columns = [_as_doubles(build, feature.name, feature.kind, encoder.missing) for feature in fitted.numeric]
    raw = build("Concat", *(build("Unsqueeze", column, [1]) for column in columns), axis=1)
    is_missing = build("IsNaN", build("Sub", raw, raw))  # so that infinities count too
    filled = build("Where", is_missing, fitted.mean, raw)
    bounded = build("Min", build("Max", filled, fitted.low), fitted.high)
    standard = build("Div", build("Sub", bounded, fitted.mean), fitted.scale)
    within = build("Min", build("Max", standard, -OUTLIER), OUTLIER)
    beyond = build("Sub", standard, within)
    squashed = build("Mul", build("Sign", beyond), build("Log", build("Add", build("Abs", beyond), 1.0)))

    others = [build("Gather", is_missing, fitted.flagged, axis=1)] if len(fitted.flagged) else []
    if fitted.cyclic:
        turns = build("Mod", build("Mul", build("Gather", filled, fitted.cyclic, axis=1), fitted.speeds), 1.0, fmod=1)
        angles = build("Cast", build("Mul", turns, 2 * np.pi), to=TensorProto.FLOAT)
        is_blank = build("Gather", is_missing, fitted.cyclic, axis=1)
        others += [build("Where", is_blank, np.float32(0), build(wave, angles)) for wave in ("Sin", "Cos")]
    return [build("Add", within, squashed)], others


def _as_doubles(build: _Builder, name: str, kind: str, missing: Sequence[float | str]) -> str:
    if kind == "boolean":
        words = {spelt: value for word, value in _BOOLEANS.items() for spelt in _padded(word)}
        return build("Gather", [0.0, 1.0, np.nan], build.lookup(_lower(build, name, "C"), words, default=2))
    for marker in missing if kind == "number" else ():
        if not isinstance(marker, str):
            name = build("Where", build("Equal", name, np.float32(marker)), np.float32("nan"), name)
    return build("Cast", name, to=TensorProto.DOUBLE)


def _ranks(build: _Builder, column: Listed, missing: Sequence[float | str]) -> str:
    """The rank of each row's category, or -1 for an unknown one. Letter case counts in single letters only."""
    ranks = column.rank_of
    blanks = {
        f"{marker:g}" if isinstance(marker, float) else str(marker).lower(): ranks.get("", -1) for marker in missing
    }
    letters: dict[str, int] = {}
    words: dict[str, int] = {}
    for key, rank in (ranks | blanks).items():
        forms = [key, f"{key}.0"] if re.fullmatch(r"-?\d+", key) else [key]
        spellings = [padded for form in forms for padded in _padded(form)] if len(ranks) <= _MOST_RESPELT else forms
        (letters if len(key) == 1 else words).update(dict.fromkeys(spellings, rank))
    # ONNX Runtime lowers letters by a locale of the system's. Every system has the first, which knows ASCII alone.
    locale = "C" if all(word.isascii() for word in words) else "C.UTF-8"
    name = column.feature.name
    found = [build.lookup(name, letters, -1)] if letters else []
    found += [build.lookup(_lower(build, name, locale), words, -1)] if words else []
    return build("Max", *found)


def _lower(build: _Builder, strings: str, locale: str) -> str:
    return build("StringNormalizer", strings, case_change_action="LOWER", is_case_sensitive=1, locale=locale)


def _padded(word: str) -> list[str]:
    """ONNX cannot trim a string, so the usual paddings are listed."""
    return [word, f" {word}", f"{word} ", f" {word} "]


def _classes(
    build: _Builder, scores: str, width: int, target: Field, meaning: Mapping[str, Any]
) -> list[onnx.ValueInfoProto]:
    classes = target.classes or ()
    is_single_score = width == 1 and not target.multi_label
    if meaning["activation"]:
        scores = build("Sigmoid", scores) if target.multi_label or is_single_score else build("Softmax", scores)
    if is_single_score:
        scores = build("Concat", build("Sub", np.float32(1), scores), scores, axis=1)
    build("Identity", scores, output="probabilities")
    probabilities = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["rows", len(classes)])
    if target.multi_label:
        build("Greater", scores, np.float32(0.5), output="prediction")
        return [helper.make_tensor_value_info("prediction", TensorProto.BOOL, ["rows", len(classes)]), probabilities]
    labels = np.array(classes, object if isinstance(classes[0], str) else None)
    build("Gather", labels, build("ArgMax", scores, axis=1, keepdims=0), output="prediction")
    label_type = helper.np_dtype_to_tensor_dtype(labels.dtype)
    return [helper.make_tensor_value_info("prediction", label_type, ["rows"]), probabilities]


def _values(build: _Builder, output: str, target: Field, meaning: Mapping[str, Any]) -> list[onnx.ValueInfoProto]:
    levels, count = meaning.get("last_dimension", ["prediction"]), target.numel or 1
    values = build("Reshape", output, [-1, count, len(levels)])
    if activation := meaning.get("activation"):
        values = build("Softmax", values, axis=1) if activation == "softmax" else build(activation.title(), values)
    for key, operator in (("multiply_by", "Mul"), ("then_add", "Add"), ("at_least", "Max"), ("at_most", "Min")):
        if key in meaning:
            operand = [[-np.inf if number is None else number] for number in meaning[key]]
            values = build(operator, values, np.array(operand, np.float32))
    shape, outputs = [count] if count > 1 else [], []
    for index, level in enumerate(levels):
        name = f"prediction_q{level:g}" if index else "prediction"
        build("Reshape", build("Gather", values, index, axis=2), [-1, *shape], output=name)
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", *shape]))
    return outputs
