"""A digest of each row of a table, which is the same wherever the row stands and however the file was saved."""

import zlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.readers.table.spellings import word_keys
from trainer.data.readers.table.store import Store
from trainer.data.seen_rows import Digests, digest_rows, digest_spans

_CELLS_AT_ONCE = 1 << 19


def row_digests(store: Store, inputs: Collection[str], targets: Callable[[Any], NDArray[Any]]) -> Digests:
    """Of the columns named in `inputs`, and of what `targets` gives for each row."""
    columns = {column.name: column for column in store.columns}
    names = sorted(inputs)
    numeric = [
        store.place(name) + item
        for name in names
        if name not in store.vocabularies
        for item in range(columns[name].width)
    ]
    # Codes follow the order of the rows, so each stands here for the checksum of its word.
    checksums = {name: _checksums(store.vocabularies[name]) for name in names if name in store.vocabularies}
    categories = [name for name in checksums if columns[name].kind == "category"]
    texts = [
        digest_spans(checksums[name][store.arrays[f"tokens {name}"]], store.arrays[f"spans {name}"])
        for name in checksums
        if columns[name].kind == "text"
    ]
    digests, stride = [], max(1, _CELLS_AT_ONCE // sum(column.width for column in store.columns))
    for start in range(0, len(store), stride):
        stop = min(start + stride, len(store))
        parts = [text[start:stop] for text in texts]
        if numeric:
            parts.append(store.arrays["numbers"][start:stop].take(numeric, axis=1))
        if categories:
            parts.append(np.stack([checksums[name][store.values(name)[start:stop]] for name in categories], axis=1))
        digests.append(digest_rows(parts, targets(np.arange(start, stop))))
        cache.release(store.arrays.values())
    return np.concatenate(digests)


def _checksums(words: list[str]) -> NDArray[np.uint32]:
    """One for each word, and a last one for the code of an unlisted word."""
    return np.array([*(zlib.crc32(key.encode()) for key in word_keys(words)), 0], np.uint32)
