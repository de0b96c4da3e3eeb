"""Load a source's data, and apply the keys that mean the same for every source: `data.limit` and `balanced` weights."""

from dataclasses import replace

import numpy as np

from trainer.data.loading.balanced import BalancedSplit
from trainer.data.loading.rows import RowSplit
from trainer.data.loading.streamed import StreamedSplit
from trainer.data.source import Data, Request, Source, Split
from trainer.errors import Refused
from trainer.seeding import derive


def load_data(source: Source, request: Request) -> Data:
    """The source's data, as a run is to see it."""
    config = request.config
    if config.ignore_index is not None:
        request = replace(request, ignore_index=config.ignore_index)
    data = source.load(replace(request, needs_classes=request.needs_classes or config.weights == "balanced"))
    splits = dict(data.splits)
    if any(name.startswith("val/") for name in splits):
        splits.pop("val", None)  # a validation set among the training files gives way to the named ones
    if config.limit:
        splits = {name: _limited(split, name, config.limit) for name, split in splits.items()}
    if config.weights == "balanced":
        splits["train"] = BalancedSplit(splits["train"], data.schema, request.seed)
    elif config.weights and getattr(splits["train"], "weights", None) is None:
        raise Refused(f"data.weights: this kind of data takes only `balanced`, not {config.weights!r}.")
    return replace(data, splits=splits)


def _limited(split: Split, name: str, limit: float) -> Split:
    """A fixed random part of the split, since files are often sorted by label. Of a stream, its start."""
    if isinstance(split, RowSplit):
        count = int(limit) if limit >= 1 else max(1, round(limit * len(split.rows)))
        if count >= len(split.rows):
            return split
        places = np.random.default_rng(derive("limit", name)).choice(len(split.rows), count, replace=False)
        return split.part(split.rows[np.sort(places)])
    if not isinstance(split, StreamedSplit):
        raise Refused(f"data.limit: a {type(split).__name__} cannot be cut short.")
    if limit >= 1:
        return split.limited(int(limit))
    if split.length is None:
        raise Refused(f"data.limit={limit} is a share, but {split.collator.key} has no length. Give a count.")
    return split.limited(max(1, round(limit * split.length)))
