"""What a user's dataset owns, at any depth: its random generators, and what would not work after a fork."""

import concurrent.futures
import functools
import gc
import logging
import pickle
import random
import socket
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from trainer.seeding import GENERATORS, derive, get_state, set_state

_MOST_OBJECTS, _MOST_ITEMS = 20_000, 200  # in all, and of one list or dict, which may hold a million samples
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, logging.Logger)
_UNFORKABLE = (threading.Thread, concurrent.futures.Executor, socket.socket)


def survives_fork(owner: Any) -> bool:
    """False for an object that holds a thread, a connection, or a tensor on a GPU."""
    return not any(
        issubclass(type(part), _UNFORKABLE) or (issubclass(type(part), torch.Tensor) and not part.is_cpu)
        for part in _reachable(owner)
    )


class OwnGenerators:
    """The generator objects that a dataset or its transforms hold, as opposed to the three global ones.

    Left alone, each worker would draw the same numbers from its copy, in every epoch.
    """

    def __init__(self, owner: Any = None) -> None:
        global_ones = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
        self.generators = [
            part
            for part in _reachable(owner)
            if issubclass(type(part), GENERATORS)
            and not isinstance(part, random.SystemRandom)
            and not any(part is other for other in global_ones)
        ]
        self.in_use: set[int] = set()  # the places of those that the dataset has been seen to draw from

    def seed_those_in_use(self, seed: int) -> None:
        for place in self.in_use:
            _seed(self.generators[place], derive(seed, place))

    def seed_all(self, seed: int, with_state: bool = False) -> None:
        """`with_state` keeps apart generators that the user has seeded differently, such as by rank."""
        for place, generator in enumerate(self.generators):
            _seed(generator, derive(seed, place, _fingerprint(generator).hex() if with_state else ""))

    def unused_states(self) -> dict[int, bytes]:
        places = range(len(self.generators))
        return {place: _fingerprint(self.generators[place]) for place in places if place not in self.in_use}

    def note_draws(self, unused_states: dict[int, bytes]) -> bool:
        """Put in use those that have moved on from these states, and return whether any has."""
        moved = {place for place, state in unused_states.items() if _fingerprint(self.generators[place]) != state}
        self.in_use |= moved
        return bool(moved)

    def states(self) -> list[Any]:
        return [get_state(generator) for generator in self.generators]

    @contextmanager
    def continuing(self, states: list[Any]) -> Iterator[None]:
        """Draw on from `states`, which are then updated. Whoever else uses the generators notices nothing."""
        outside = self.states()
        self._set_states(states)
        try:
            yield
        finally:
            states[:] = self.states()
            self._set_states(outside)

    def _set_states(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            set_state(generator, state)


def _fingerprint(generator: Any) -> bytes:
    state = get_state(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


def _reachable(owner: Any) -> Iterator[Any]:
    """The objects that this one refers to, nearest first, in the same order in every process."""
    queue, seen = deque([owner]), {id(owner): owner}
    while queue and len(seen) < _MOST_OBJECTS + len(queue):
        yield (part := queue.popleft())
        for child in _children(part):
            if not issubclass(type(child), _LEAVES) and id(child) not in seen:
                seen[id(child)] = child
                queue.append(child)


def _children(part: Any) -> list[Any]:
    """Found by type and through the garbage collector, which runs none of the user's code."""
    kind = type(part)
    if issubclass(kind, (torch.Tensor, ModuleType, set, frozenset, *GENERATORS, *_UNFORKABLE)):
        return []
    if kind in (list, tuple, deque):
        holds_numbers = len(part) > 8 and type(part[0]) is type(part[-1]) in (int, float)
        return [] if holds_numbers else list(islice(part, _MOST_ITEMS))
    if kind is dict:
        return list(islice(part.values(), _MOST_ITEMS))
    if issubclass(kind, type):
        return [*vars(part).values(), *part.__bases__] if _is_users(str(part.__module__)) else []
    if kind is FunctionType:
        return [part.__closure__, part.__defaults__, part.__kwdefaults__, *_globals_named_by(part)]
    try:
        attributes = object.__getattribute__(part, "__dict__")
    except (AttributeError, TypeError):
        attributes = None
    return [attributes, kind, *gc.get_referents(part)[:_MOST_ITEMS]]


def _globals_named_by(function: FunctionType) -> list[Any]:
    """What a user's function takes from the top of its module, or of another of the user's modules."""
    if not _is_users(str(function.__module__)):
        return []
    names = _names_in(function.__code__)
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [value for value in found if type(value) is ModuleType and _is_users(value.__name__)]
    return found + [vars(module)[name] for module in modules for name in names if name in vars(module)]


def _names_in(code: CodeType) -> list[str]:
    nested = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return [*code.co_names, *nested]


@functools.cache
def _is_users(module: str) -> bool:
    """Whether a module is the user's own, and not a library, whose globals would lead everywhere."""
    package = module.partition(".")[0]
    file = str(getattr(sys.modules.get(module), "__file__", None) or "")
    is_library = (
        package == "trainer" or not file or file.startswith(sysconfig.get_path("stdlib")) or "-packages/" in file
    )
    return module == "__main__" or not is_library
