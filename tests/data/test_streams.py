import itertools
import multiprocessing
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer import Padded
from trainer.data.streams import buffered_collate, collate, interleave, pmap, prefetch, shuffle

ITEMS = st.lists(st.integers(-99, 99), max_size=30)
# Each passes its items through unchanged, with how many it may take beyond those that it has given out.
STAGES = {
    "inline": (lambda items: pmap(int, items, workers=0), 0),
    "threads": (lambda items: pmap(int, items, workers=3, ahead=4), 4),
    "processes": (lambda items: pmap(int, items, workers=2, ahead=4, processes=True), 4),
    "prefetch": (lambda items: prefetch(items, ahead=3), 3),
    "prefetch in a process": (lambda items: prefetch(items, ahead=3, process=True), 3),
    "buffered_collate": (lambda items: (batch[0] for batch in buffered_collate(items, 1, 2, list)), 2),
    "buffered_collate by default": (lambda items: (batch[0] for batch in buffered_collate(items, 1, collate=list)), 32),
    "interleave": (lambda items: interleave([items]), 0),
    "composed": (lambda items: prefetch(pmap(int, shuffle(items, 1, seed=0), workers=2, ahead=2), ahead=1), 4),
}
each_stage = pytest.mark.parametrize(("stage", "ahead"), STAGES.values(), ids=STAGES)


@each_stage
@settings(max_examples=8)
@given(items=ITEMS)
def test_order_is_kept(stage, ahead, items):
    assert list(stage(iter(items))) == items


@given(st.lists(st.integers(0, 3), max_size=12), st.integers(1, 5))
def test_pmap_keeps_order_whatever_finishes_first(delays, workers):
    def slowly(pair):
        time.sleep(pair[1] / 2000)
        return pair

    assert list(pmap(slowly, enumerate(delays), workers)) == list(enumerate(delays))


def test_a_quick_batch_is_not_held_back_by_a_source_that_then_waits():
    was_taken = threading.Event()

    def samples():
        yield from range(50)
        assert was_taken.wait(20)
        yield 50

    batches = buffered_collate(samples(), 1, collate=sum)
    assert list(itertools.islice(batches, 50)) == list(range(50))
    was_taken.set()
    assert list(batches) == [50]


def test_pmap_really_runs_side_by_side():
    barrier = threading.Barrier(3, timeout=20)
    assert sorted(pmap(lambda _: barrier.wait(), range(3), workers=3)) == [0, 1, 2]


@each_stage
@settings(max_examples=4)
@given(wanted=st.integers(1, 9))
def test_look_ahead_is_bounded_and_leaving_early_stops_every_worker(stage, ahead, wanted):
    taken = multiprocessing.get_context("fork").Value("i", 0, lock=False)
    children = set(multiprocessing.active_children())

    def endless():
        for taken.value in itertools.count(1):
            yield taken.value

    stream = stage(endless())
    assert list(itertools.islice(stream, wanted)) == list(range(1, wanted + 1))
    time.sleep(0.02)
    stream.close()
    assert taken.value <= wanted + ahead
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("trainer")]
    assert set(multiprocessing.active_children()) <= children


@pytest.mark.parametrize("name", [name for name in STAGES if name != "composed"])
@settings(max_examples=4)
@given(good=st.integers(0, 9))
def test_an_error_in_the_source_comes_after_the_items_before_it(name, good):
    def failing():
        yield from range(good)
        raise KeyError("source")

    got = []
    with pytest.raises(KeyError, match="source"):
        got.extend(STAGES[name][0](failing()))
    assert got == list(range(good))


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 3}, {"workers": 2, "processes": True}])
def test_an_error_in_the_function_names_its_item(options):
    got = []
    with pytest.raises(ValueError, match="item 2: 'x'"):
        got.extend(pmap(int, ["0", "1", "x", "y", "4"], **options))
    assert got == [0, 1]


@given(ITEMS, st.integers(1, 10), st.integers(0, 5))
def test_shuffle_is_a_seeded_permutation_within_its_buffer(items, buffer, seed):
    numbered = list(shuffle(enumerate(items), buffer, seed))
    assert numbered == list(shuffle(enumerate(items), buffer, seed))
    assert sorted(numbered) == list(enumerate(items))
    assert all(index < position + buffer for position, (index, _) in enumerate(numbered))


def test_shuffle_depends_on_its_seed():
    assert len({tuple(shuffle(range(50), 10, seed)) for seed in range(5)}) == 5


@given(st.lists(ITEMS, max_size=5))
def test_interleave_takes_turns(shards):
    assert list(interleave(shards)) == [
        item for row in itertools.zip_longest(*shards) for item in row if item is not None
    ]


@given(ITEMS, st.integers(1, 7))
def test_buffered_collate_drops_nothing(items, size):
    batches = [batch.tolist() for batch in buffered_collate(items, size)]
    assert batches == [items[start : start + size] for start in range(0, len(items), size)]


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=5), min_size=2, max_size=5).filter(lambda s: len({*map(len, s)}) > 1)
)
def test_variable_lengths_get_padding_and_a_mask(sequences):
    padded = collate(sequences)
    assert isinstance(padded, Padded) and padded.values.dtype == torch.int64
    assert [row.tolist() for row in padded.sequences()] == sequences
    assert torch.equal(padded.mask, padded.values != 0)


def test_collate_keeps_the_structure():
    batch = collate([({"image": np.zeros((2, 3)), "name": "a"}, 1.5)] * 4)
    assert batch[0]["image"].shape == (4, 2, 3) and batch[0]["name"] == ["a"] * 4 and batch[1].tolist() == [1.5] * 4
    with pytest.raises(ValueError, match="first dimension"):
        collate([torch.zeros(2, 3), torch.zeros(2, 4)])
