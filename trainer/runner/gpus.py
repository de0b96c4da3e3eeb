"""Whether a GPU that the driver lists can compute. An old driver, a missing kernel or another job may prevent it."""

import os
from collections.abc import Sequence

import torch

from trainer.signals import ignore_signals, signals_held
from trainer.torch_internals import is_forked_after_cuda_began

_CANNOT_TELL = "?"


def fault_of(index: int) -> str | None:
    """Why nothing runs on this GPU; None if it works. This starts CUDA, which a forked child then cannot use."""
    try:
        torch.ones(1, device=torch.device("cuda", index)).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().splitlines()[0]
    return None


def find_faults(indices: Sequence[int]) -> dict[int, str]:
    """The fault of each GPU that has one. Children try them side by side, so that this process can still fork."""
    children = {index: _try_in_child(index) for index in indices}
    faults = {}
    for index, (pid, pipe) in children.items():
        with open(pipe) as answers:
            answer: str | None = answers.read()
        if os.waitpid(pid, 0)[1]:
            answer = "it crashed the process that tried it"
        elif answer == _CANNOT_TELL:  # CUDA has begun here already, so there is nothing to lose
            answer = fault_of(index)
        if answer:
            faults[index] = answer
    return faults


def _try_in_child(index: int) -> tuple[int, int]:
    """The child's process id, and the pipe on which it answers."""
    reading, writing = os.pipe()
    with signals_held():
        if not (pid := os.fork()):
            ignore_signals()
    if pid:
        os.close(writing)
        return pid, reading
    try:
        answer = _CANNOT_TELL if is_forked_after_cuda_began() else fault_of(index) or ""
        os.write(writing, answer.encode())
    finally:
        os._exit(0)
