"""Which rows a run's weights have seen, so that a run that starts from them is not scored on those rows.

A row is known by a digest of its content, which survives sorting the file and adding to it. Copies are counted:
if three were trained on and the file now has five, two may still be held out.
"""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from trainer import disk
from trainer.data import cache
from trainer.data.splitting import SPLITS, Rows, rows_by_split
from trainer.errors import Refused

Digests = NDArray[np.uint64]
OWN_FILE, EARLIER_FILE = "rows.safetensors", "earlier_rows.safetensors"
MOST_ROWS, MOST_BYTES = 5_000_000, 1 << 30  # larger data is not recorded, as that would delay its first step
_UNMATCHED = "unmatched"  # in the earlier file: the rows that the earlier run trained on and this one lacks
_TARGET_BITS = np.uint64(16)  # the low end of a digest; the rest stands for the inputs


class SeenRows:
    """Follows the record of an earlier run, if there is one, and makes this run's own."""

    def __init__(self, earlier_file: Path | None, notice: Callable[[str], None]) -> None:
        self.earlier_file = earlier_file
        self.notice = notice
        self.earlier = _read(earlier_file) if earlier_file else {}  # the earlier run's rows, by split
        self.unmatched = dict(self.earlier)  # those of them that `follow` did not find in this run's data
        self.digest: Callable[[], Digests] | None = None
        self.rows: dict[str, Rows] = {}

    def follow(
        self,
        rows: dict[str, Rows],
        digest: Callable[[], Digests],
        nbytes: int,
        lasting: Collection[str] = (),
        groups: NDArray[Any] | None = None,
    ) -> dict[str, Rows]:
        """The splits, with every row that the earlier run trained on in `train`, and the rest of its group too.

        `digest` gives one for each row of the data, which takes `nbytes`. Rows that the earlier run had in one of the
        `lasting` splits go there again, so that the two runs can be compared.
        """
        size = sum(map(len, rows.values()))
        if self.unmatched:
            rows = self._moved(rows, digest(), lasting, groups)
        if size <= MOST_ROWS and nbytes <= MOST_BYTES:
            self.rows, self.digest = rows, digest
        return rows

    def unseen(self, name: str, size: int, digest: Callable[[], Digests]) -> Rows:
        """Of a split that has its own files, the rows that the earlier run did not train on. Call `follow` first."""
        return _unseen(self.unmatched.get("train"), name, size, digest, self.notice)

    def save(self, folder: Path) -> None:
        """Write this run's record, and a copy of the earlier one, which a resumed run must follow again."""
        if self.earlier_file and not (folder / EARLIER_FILE).exists():
            _write(folder / EARLIER_FILE, self.earlier | {_UNMATCHED: self.unmatched["train"]})
        if self.digest and not (folder / OWN_FILE).exists():
            digests = self.digest()
            record = {name: digests[rows] for name, rows in self.rows.items()}
            # The weights go on having seen the rows that this data lacks.
            record["train"] = np.concatenate([record["train"], self.unmatched.get("train", digests[:0])])
            _write(folder / OWN_FILE, record)

    def _moved(
        self, rows: dict[str, Rows], digests: Digests, lasting: Collection[str], groups: NDArray[Any] | None
    ) -> dict[str, Rows]:
        usual = np.zeros(len(digests), np.uint8)
        for name, chosen in rows.items():
            usual[chosen] = SPLITS.index(name)
        earlier = self._earlier_splits(digests, usual)
        splits = usual.copy()
        for name in ("train", *lasting):
            splits[earlier == SPLITS.index(name)] = SPLITS.index(name)
        if groups is not None:
            splits[np.isin(groups, groups[earlier == 0])] = 0
        moved = rows_by_split([splits])
        if "train" not in moved:
            return rows  # all that is left is what the earlier run held out
        if count := np.count_nonzero(splits != usual):
            lost = "".join(f" No row is left for the {name} split." for name in rows if name not in moved)
            self.notice(f"{count:,} rows change their split, so that none that model.weights saw is held out.{lost}")
        return moved

    def _earlier_splits(self, digests: Digests, usual: NDArray[np.uint8]) -> NDArray[np.int8]:
        """For each row, its index into SPLITS in the earlier run, or -1 if it is new."""
        earlier = np.full(len(digests), -1, np.int8)
        for ignored_bits in (np.uint64(0), _TARGET_BITS):  # a row that has another target now was still seen
            for code, name in enumerate(SPLITS):
                known, left = self.unmatched.get(name, digests[:0]), np.flatnonzero(earlier < 0)
                left = left[np.argsort(usual[left] != code, kind="stable")]  # of copies, first those that need not move
                ours, theirs = digests[left] >> ignored_bits, known >> ignored_bits
                earlier[left[_among(ours, theirs)]] = code
                self.unmatched[name] = known[~_among(theirs, ours)]
        return earlier


def unseen_test_rows(
    earlier_file: Path, size: int, digest: Callable[[], Digests], notice: Callable[[str], None]
) -> Rows:
    """`SeenRows.unseen` for a stored run, which needs none of its training data."""
    return _unseen(_read(earlier_file).get(_UNMATCHED), "test", size, digest, notice)


def _unseen(
    trained_on: Digests | None, split: str, size: int, digest: Callable[[], Digests], notice: Callable[[str], None]
) -> Rows:
    if trained_on is None or not len(trained_on):
        return np.arange(size)
    seen = _among(digest() >> _TARGET_BITS, trained_on >> _TARGET_BITS)
    if seen.all():
        raise Refused(f"model.weights were trained on every row of the {split} split, so it can score nothing.")
    if seen.any():
        notice(f"Left out {seen.sum():,} of {size:,} rows of the {split} split: model.weights trained on them.")
    return np.flatnonzero(~seen)


def digest_rows(inputs: Iterable[NDArray[Any]], target: NDArray[Any]) -> Digests:
    """A digest for each row of these arrays."""
    digests = np.zeros(len(target), np.uint64)
    for array in inputs:
        digests = _mixed(digests) + digest_array(array)
    return (_mixed(digests) << _TARGET_BITS) | (digest_array(target) >> (np.uint64(64) - _TARGET_BITS))


def digest_array(array: NDArray[Any]) -> Digests:
    """A digest for each row. Floats count as float32, so that saving them again in another format changes nothing."""
    stride = max(1, 2**18 // max(1, array[:1].nbytes))  # a piece that stays in the CPU's cache
    digests = []
    for mapped in cache.in_pieces(array):
        for start in range(0, len(mapped), stride):
            words = _words(mapped[start : start + stride])
            multipliers = _mixed(np.arange(1, 1 + words.shape[1], dtype=np.uint64)) | 1
            digests.append(_mixed((words ^ (words >> np.uint64(32))) @ multipliers))
    return np.concatenate(digests)


def digest_spans(tokens: NDArray[np.integer], spans: NDArray[np.integer]) -> Digests:
    """A digest for each span of `tokens`, given by its start and stop, that disregards their order."""
    totals = np.zeros(len(tokens) + 1, np.uint64)
    np.cumsum(_mixed(tokens.astype(np.uint64) + 1), out=totals[1:])
    return totals[spans[:, 1]] - totals[spans[:, 0]]


def _words(rows: NDArray[Any]) -> Digests:
    """The bytes of each row, padded to whole 64-bit words."""
    if rows.dtype.kind == "f":
        with np.errstate(over="ignore"):
            rows = np.where(np.isnan(rows), np.float32("nan"), rows.astype(np.float32) + 0)  # one NaN, and one zero
    content = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    if content.shape[1] % 8:
        content = np.pad(content, [(0, 0), (0, -content.shape[1] % 8)])
    return content.view(np.uint64)


def _mixed(values: Digests) -> Digests:
    """The values with every bit spread over the others. Stored records depend on these constants."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return values ^ (values >> np.uint64(27))


def _among(digests: Digests, known: Digests) -> NDArray[np.bool_]:
    """Which digests are known. One that is known n times marks its first n copies."""
    order, known = np.argsort(digests, kind="stable"), np.sort(known)
    ordered = digests[order]
    copy_number = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    found = np.empty(len(digests), bool)
    found[order] = copy_number < np.searchsorted(known, ordered, "right") - np.searchsorted(known, ordered)
    return found


def _write(file: Path, record: dict[str, Digests]) -> None:
    with disk.replacing(file) as temporary:
        temporary.write_bytes(safetensors.numpy.save(record))


def _read(file: Path) -> dict[str, Digests]:
    try:
        return safetensors.numpy.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise Refused(f"Cannot read {file}: {error}") from None
