"""Quantities such as `1200 sqft`: a number and then a unit."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.readers.table.spellings import Values, are_all_words

_QUANTITY = (
    r"^(?P<number>[-+\x{2212}\p{Sc}]*[.,]?\d(?:[\d.,' ]*\d)?)[\s\x{a0}\x{202f}]*"
    r"(?P<unit>[\pL°/\"'][\pL°/.²³\"']*(?:[ /]\pL+\.?)?(?:\^?[23])?)$"
)
# Units that one column may mix, each with its size. Any other unit must be the same throughout.
_FAMILIES: list[dict[str, float]] = [
    {"mg": 1e-3, "g": 1, "kg": 1e3, "oz": 28.349523125, "lb": 453.59237},
    {"mm": 1e-3, "cm": 1e-2, "m": 1, "km": 1e3, "in": 0.0254, "ft": 0.3048, "mi": 1609.344},
    {"ml": 1, "cl": 10, "l": 1e3},
    {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600},
    {"day": 1, "week": 7, "month": 30.436875, "year": 365.2425},
    {"kb": 1, "mb": 1e3, "gb": 1e6, "tb": 1e9},
    {"sqft": 0.09290304, "sqm": 1, "m2": 1, "m²": 1, "acre": 4046.8564224},
    {"k": 1e3, "m": 1e6, "b": 1e9},
]
_SCALES = ("k", "m", "b")  # as in 1.5M, where a bare number counts in ones
_SAMPLE = 200


def usual_unit(text: pa.Array) -> str | None:
    """The unit of a column, by some of its filled cells: the commonest, if most have it or one that converts to it."""
    sample = text[:: 1 + len(text) // _SAMPLE]
    if are_all_words(sample):
        return None
    units = [_unit_key(parts["unit"]) for parts in pc.extract_regex(sample, _QUANTITY).to_pylist() if parts]
    units = [unit for unit in units if unit not in ("e2", "e3")]  # exponents, as in 5E3
    if not units:
        return None
    counts = Counter(units)
    are_scales = len(counts) > 1 and counts.keys() <= set(_SCALES)
    unit = "k" if are_scales else counts.most_common(1)[0][0]
    convertible = sum(count for other, count in counts.items() if not np.isnan(_factor(other, unit)))
    return unit if convertible > len(sample) / 2 else None


def split(text: pa.Array, unit: str) -> tuple[pa.Array, Values]:
    """Each cell's number as text, and what to multiply it by to have it in `unit`: NaN where that is not known."""
    parts = pc.extract_regex(text, _QUANTITY)
    found = pc.dictionary_encode(pc.struct_field(parts, "unit").fill_null(""))
    factors = np.array([_factor(_unit_key(spelt), unit) for spelt in found.dictionary.to_pylist()])
    return pc.coalesce(pc.struct_field(parts, "number"), text), factors[found.indices.to_numpy()]


def _factor(found: str, unit: str) -> float:
    if not found:
        return 1e-3 if unit == "k" else 1.0
    if found == unit:
        return 1.0
    return next((sizes[found] / sizes[unit] for sizes in _FAMILIES if found in sizes and unit in sizes), np.nan)


def _unit_key(unit: str) -> str:
    """`Sq. Ft.` is `sqft`, and `years` is `year`."""
    key = unit.lower().replace(".", "").replace(" ", "")
    return key.removesuffix("s") if len(key) > 2 and key[-2].isalpha() else key
