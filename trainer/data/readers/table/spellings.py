"""Numbers, dates and words, however people spell them. Each reader takes an Arrow array of text."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Values = NDArray[np.float64]  # NaN where the text does not read that way
Missing = Sequence[float | str]  # the values that `data.missing` declares

_MISSING = (
    r"(?i)^(|n/?a|n\.a\.?|<na>|nan|nat|null|none|nil|missing|[+-]?inf(inity)?|[?*.\-–—]+|\\N|#n/a|#[a-z/0]+[!?])$"  # noqa: RUF001
)
_PLAIN_NUMBER = re.compile(r"-?[\d.]+([eE][-+]?\d+)?")
SURELY_A_POINT = r"\.\d\d?$|\.\d{4}|^-?0?\.\d"  # these digits are no group of thousands
TRUTHS = {"true": 1, "yes": 1, "t": 1, "y": 1, "false": 0, "no": 0, "f": 0, "n": 0}
MONTH_NAMES = "jan feb mar apr may jun jul aug sep oct nov dec".split()
SERIAL_OF_1970 = 25_569  # spreadsheets count days from the end of 1899
_WEEKDAYS = "mon|tue|wed|thu|fri|sat|sun"
# Every number, date and quantity has a digit, and begins with no word but the name of a month or a day.
_MAY_BE_VALUE = rf"(?is)^(\d|([^a-z]|{'|'.join(MONTH_NAMES)}|{_WEEKDAYS}).*\d)"
_CLOCK = r"(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
_DATE = (
    rf"^(?:(?:{_WEEKDAYS})[a-z]*,? )?"
    r"(?P<a>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?P<mark>[-/. ]) ?"
    r"(?P<b>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?:[-/., ]+(?P<c>\d{1,4}))?"
    rf"(?:[t, ]+{_CLOCK} ?(?:z|utc|gmt|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)


def without_nulls(text: pa.Array) -> pa.Array:
    return text.fill_null("") if text.null_count else text


def means_missing(text: pa.Array) -> NDArray[np.bool_]:
    """Among numbers and dates, that is. Among words, `None` and `?` may be real values."""
    return _holds(pc.match_substring_regex(text, _MISSING))


def is_missing(cell: str) -> bool:
    return bool(re.fullmatch(_MISSING, cell))


def is_plain_number(cell: str) -> bool:
    return bool(_PLAIN_NUMBER.fullmatch(cell))


def any_match(column: pa.Array, pattern: str) -> bool:
    """Whether any cell is text that matches. The first few mostly settle it, which spares Arrow's compiling."""
    if not pa.types.is_string(column.type):
        return False
    is_early = any(re.search(pattern, cell, re.ASCII) for cell in column[:8].to_pylist())
    return is_early or (len(column) > 8 and pc.match_substring_regex(column, pattern).true_count > 0)


def are_all_words(text: pa.Array) -> bool:
    """Whether no cell can be a number, a date or a quantity. This is far quicker than trying to read them."""
    return not any_match(text, _MAY_BE_VALUE)


def blanked(text: pa.Array, words: Sequence[str]) -> pa.Array:
    """The text with an empty cell for each of these words, in any letter case."""
    if not words:
        return text
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array([word.lower() for word in words])), "", text)


def without_declared(values: Values, missing: Missing) -> Values:
    """The values with NaN for each number that is declared missing."""
    numbers = [value for value in missing if not isinstance(value, str)]
    return np.where(np.isin(values, numbers), np.nan, values) if numbers else values


def word_key(text: pa.Array) -> pa.Array:
    """Words match whatever their letter case. Single letters do not, since `a` and `A` are often two classes."""
    if not _is_ascii(text):
        text = pa.array([unicodedata.normalize("NFKC", word) for word in text.to_pylist()], pa.string())
    return pc.if_else(pc.equal(pc.utf8_length(text), 1), text, pc.utf8_lower(text))


def word_keys(words: Iterable[object]) -> list[str]:
    return word_key(pa.array(map(str, words), pa.string())).to_pylist()


def word_counts(text: pa.Array) -> NDArray[np.int32]:
    """Each Chinese character counts as a word."""
    word = r"\S+" if _is_ascii(text) else r"\p{Han}|[^\s\p{Han}]+"  # which takes far longer to compile
    return pc.count_substring_regex(text, word).to_numpy()


def tokens(text: pa.Array) -> pa.ListArray:
    """Words and signs in lower case. Digits become zeros, so that phone numbers of one shape are one token."""
    apart = r"([^\pL\pN\pM\s]|\p{Han}|\p{Hiragana}|\p{Katakana}|\pN+)"
    if _is_ascii(text):  # the same, but far quicker to compile
        apart = r"([^a-zA-Z\d\s]|\d+)"
    spaced = pc.replace_substring_regex(word_key(text), apart, r" \1 ")
    return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(pc.replace_substring_regex(spaced, r"\d", "0")))


def _is_ascii(text: pa.Array) -> bool:
    return not pc.string_is_ascii(text).false_count


def _number(text: pa.Array, point: str, group: str) -> Values:
    text = pc.replace_substring_regex(text, r"[\p{Sc}\s\x{a0}\x{202f}]*\p{Sc}[\s\x{a0}]*|[\s\x{a0}\x{202f}]+(%)", r"\1")
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    text = pc.replace_substring_regex(text, r"^\((.*)\)$|^(\d.*)-$", r"-\1\2")  # as accountants write a loss
    marks = rf"[{group} '’\x{{a0}}\x{{202f}}]"  # noqa: RUF001
    whole = rf"\d+|[1-9]\d{{0,2}}({marks}\d{{3}})+|[1-9]\d?([{group}]\d\d)+[{group}]\d{{3}}"
    valid = pc.match_substring_regex(text, rf"^[+-]?(({whole})([{point}]\d*)?|[{point}]\d+)([eE][+-]?\d+)?%?$")
    digits = pc.replace_substring(pc.replace_substring_regex(text, rf"{marks}|%|^\+", ""), point, ".")
    values = floats(pc.if_else(valid, digits, None))
    return np.where(_holds(pc.ends_with(text, "%")), values / 100, values)


def _with_point(text: pa.Array) -> Values:
    try:
        values = floats(text)
    except pa.ArrowInvalid:
        values = _number(text, point=".", group=",")
    return np.where(np.isfinite(values), values, np.nan)


def _with_comma(text: pa.Array) -> Values:
    return _number(text, point=",", group=".")


def _with_either(text: pa.Array) -> Values:
    """For a column that mixes the two decimal marks. A value that reads in two ways, such as 1,234, is not taken."""
    point, comma = _with_point(text), _with_comma(text)
    return np.where(np.isnan(point), comma, np.where(np.isnan(comma) | (point == comma), point, np.nan))


def _truth(text: pa.Array) -> Values:
    index = pc.index_in(pc.utf8_lower(text), pa.array(list(TRUTHS))).fill_null(len(TRUTHS))
    return np.array([*TRUTHS.values(), np.nan])[index.to_numpy()]


def seconds(stamps: pa.Array) -> Values:
    return floats(stamps.cast(pa.int64())) / {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[stamps.type.unit]


def _date(text: pa.Array, day_first: bool) -> Values:
    """Seconds since 1970. `day_first` matters only where neither a four-digit year nor a month's name comes first."""
    try:
        return seconds(text.cast(pa.timestamp("us")))
    except pa.ArrowInvalid:
        parts = pc.extract_regex(pc.utf8_lower(text), _DATE)
    (a, a_named), (b, b_named), (c, _) = (_part(parts, name) for name in "abc")
    a_long, b_long, c_long = (floats(pc.utf8_length(pc.struct_field(parts, name))) == 4 for name in "abc")
    no_day, dotted = np.isnan(c), _holds(pc.equal(pc.struct_field(parts, "mark"), "."))
    year_first = a_long & ~a_named
    month_first = ~year_first & (no_day | a_named | (~b_named & ~dotted & (not day_first)))
    year = np.where(year_first, a, np.where(no_day, b, c))
    month = np.where(month_first, a, b)
    day = np.where(no_day, 1, np.where(year_first, c, np.where(month_first, b, a)))
    year = np.where(year < 100, year + np.where(year < 69, 2000, 1900), year)
    valid = (year > 1000) & (year < 3000)
    # 1.5, 3-4 and 1.2.3 are numbers, scores and versions.
    valid &= np.where(
        no_day,
        (year_first | b_long | a_named) & ~dotted,
        ~dotted | year_first | c_long | (floats(pc.utf8_length(text)) >= 8),
    )
    zone = np.nan_to_num(_part(parts, "zone_hour")[0]) * 3600 + np.nan_to_num(_part(parts, "zone_minute")[0]) * 60
    zone *= np.where(_holds(pc.equal(pc.struct_field(parts, "sign"), "-")), -1, 1)
    return _midnight(year, month, day, valid) + _clock(parts) - zone


def _compact_date(text: pa.Array) -> Values:
    """Dates as 20240131, or with fewer or more digits: from 202401 to 20240131235959."""
    number = _unsigned(text)
    digits = np.floor(np.log10(number.clip(1))) + 1
    full = np.where(np.isin(digits, (6, 8, 10, 12, 14)), number * 10 ** (14 - digits.clip(max=14)), np.nan)
    year = full // 1e10
    month, day, hour, minute, second = (full // 10**shift % 100 for shift in (8, 6, 4, 2, 0))
    valid = (year >= 1900) & (year < 2100) & (hour < 24) & (minute < 60) & (second < 60) & (number % 1 == 0)
    return _midnight(year, month, np.where(digits == 6, 1, day), valid) + hour * 3600 + minute * 60 + second


def _epoch(text: pa.Array) -> Values:
    """Seconds since 1970, or milli-, micro- or nanoseconds, from 1979 to 2100."""
    number = _unsigned(text)
    thousands = np.floor(np.log10(number.clip(1e8) / 1e8) / 3).clip(max=3)
    stamps = number / 1000**thousands
    return np.where((stamps > 3e8) & (stamps < 4.1e9), stamps, np.nan)


def _serial(text: pa.Array) -> Values:
    """Days as spreadsheets count them, from 1927 to 2064."""
    days = _unsigned(text)
    return np.where((days >= 10_000) & (days < 60_000), ((days - SERIAL_OF_1970) * 86400).round(3), np.nan)


def _unsigned(text: pa.Array) -> Values:
    """Numbers with no sign, plain or in groups of three digits."""
    is_grouped = pc.match_substring_regex(text, r"^\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+$")
    if is_grouped.true_count:
        text = pc.if_else(is_grouped, pc.replace_substring_regex(text, r"\D", ""), text)
    return floats(pc.if_else(pc.match_substring_regex(text, r"^\d{1,20}(\.\d*)?(e\+?\d\d?)?$"), text, None))


def _midnight(year: Values, month: Values, day: Values, valid: NDArray[np.bool_]) -> Values:
    """The second at which each day begins; NaN where it is not `valid`, or the calendar has no such day."""
    valid = valid & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(valid, (year - 1970) * 12 + month - 1, 0).astype("datetime64[M]")
    first, following = (
        start.astype("datetime64[D]").astype(float) for start in (months, months + np.timedelta64(1, "M"))
    )
    return np.where(valid & (first + day <= following), (first + day - 1) * 86400, np.nan)


def _time_of_day(text: pa.Array) -> Values:
    parts = pc.extract_regex(pc.utf8_lower(text), f"^{_CLOCK}$")
    is_decimal = _holds(pc.match_substring_regex(text, r"^\d+\.\d+$"))
    return np.where(_holds(parts.is_valid()) & ~is_decimal, _clock(parts), np.nan)


def _clock(parts: pa.StructArray) -> Values:
    hour, minute, second = (np.nan_to_num(_part(parts, name)[0]) for name in ("hour", "minute", "second"))
    half = floats(pc.index_in(pc.struct_field(parts, "half"), pa.array(["am", "pm"])))
    hour = np.where(np.isnan(half), hour, hour % 12 + 12 * half)
    return np.where((hour <= 24) & (minute < 60) & (second < 61), hour * 3600 + minute * 60 + second, np.nan)


def _part(parts: pa.StructArray, name: str) -> tuple[Values, NDArray[np.bool_]]:
    """One captured group as a number, and whether it was a month's name."""
    text = pc.struct_field(parts, name)
    month = floats(pc.index_in(pc.utf8_slice_codeunits(text, 0, 3), pa.array(MONTH_NAMES))) + 1
    number = floats(pc.if_else(pc.ascii_is_decimal(pc.utf8_slice_codeunits(text, 0, 1)), text, None))
    return np.where(np.isnan(month), number, month), ~np.isnan(month)


def floats(array: pa.Array) -> Values:
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def finite_floats(array: pa.Array) -> Values:
    """With NaN for infinities."""
    values = floats(array)
    return np.where(np.isfinite(values), values, np.nan)


def _holds(condition: pa.Array) -> NDArray[np.bool_]:
    return condition.fill_null(False).to_numpy(zero_copy_only=False)


# Each way to read a column, with the kind that it gives. Where several fit a whole column, the first is taken.
READERS: dict[str, tuple[str, Callable[[Any], Values]]] = {
    "compact": ("date", _compact_date),
    "epoch": ("date", _epoch),
    "serial": ("date", _serial),
    "point": ("number", _with_point),
    "comma": ("number", _with_comma),
    "either": ("number", _with_either),
    "truth": ("boolean", _truth),
    "clock": ("date", _time_of_day),
    "dmy": ("date", lambda text: _date(text, day_first=True)),
    "mdy": ("date", lambda text: _date(text, day_first=False)),
}
DIGIT_DATES = ("compact", "epoch", "serial")  # these fit plain numbers too, so the name must speak for them
