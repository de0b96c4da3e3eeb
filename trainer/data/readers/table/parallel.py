"""Work on the parts of a large file side by side. Arrow and NumPy release the GIL, so threads will do."""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import TypeVar

from trainer.data.streams import Stream, pmap
from trainer.processes import cores

T = TypeVar("T")
U = TypeVar("U")
_MOST_THREADS = 4  # each holds some parts in memory


def in_parallel(function: Callable[[T], U], items: Stream[T]) -> Iterator[U]:
    """`map` on a few threads, unless there is only one item."""
    with closing(items):
        first = list(islice(items, 2))
        # Half of the cores, since one pool parses while another works on what was parsed.
        threads = min(max(1, cores() // 2), _MOST_THREADS) if len(first) > 1 else 0
        yield from pmap(function, put_back(first, items), threads, ahead=threads)


def put_back(first: list[T], rest: Iterator[T]) -> Iterator[T]:
    """Like `chain`, but it empties `first` as it goes, which frees their memory."""
    while first:
        yield first.pop(0)
    yield from rest
