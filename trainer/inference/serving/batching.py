"""Gather the requests that arrive together. Each stage of answering them has a thread beside the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

_BYTES_PER_BATCH = 4 << 20


@dataclass(frozen=True, slots=True)
class Body:
    content: bytes
    media_type: str  # in lower case, without parameters; may be empty


Answer = bytes | Exception  # JSON, or why there is none
Stage = Callable[[list[Any]], list[Any]]  # gives a result or an Exception for each request


@dataclass(frozen=True, slots=True)
class _Request:
    value: Any  # the body, or what the stage before made of it
    size: int  # of the body
    answer: asyncio.Future[Answer]


class Batcher:
    """Never waits for company: a batch is whatever came in while the one before it was at that stage."""

    def __init__(self, stages: Sequence[Stage], batch_size: int) -> None:
        self._stages, self._batch_size = stages, batch_size
        self._queues: list[asyncio.Queue[_Request]] = [asyncio.Queue() for _ in stages]
        self._threads = [ThreadPoolExecutor(1) for _ in stages]
        self._tasks: list[asyncio.Task[None]] = []

    async def submit(self, body: Body) -> Answer:
        if not self._tasks:  # which only a running loop can start
            self._tasks = [asyncio.create_task(self._work(index)) for index in range(len(self._stages))]
        request = _Request(body, len(body.content), asyncio.get_running_loop().create_future())
        self._queues[0].put_nowait(request)
        return await request.answer

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    async def _work(self, index: int) -> None:
        """Take batches through one stage, and pass them to the next."""
        following = self._queues[index + 1] if index + 1 < len(self._queues) else None
        bytes_ahead = 0
        while True:
            batch = await self._next_batch(self._queues[index])
            for request, result in zip(batch, await self._run(index, batch), strict=True):
                self._queues[index].task_done()
                if following:
                    bytes_ahead = request.size + (0 if following.empty() else bytes_ahead)
                    following.put_nowait(_Request(result, request.size, request.answer))
                elif not request.answer.cancelled():
                    request.answer.set_result(result)
            if following and bytes_ahead >= _BYTES_PER_BATCH:  # decoded images take far more memory than their files
                await following.join()

    async def _next_batch(self, waiting: asyncio.Queue[_Request]) -> list[_Request]:
        batch = [await waiting.get()]
        size = batch[0].size
        while not waiting.empty() and len(batch) < self._batch_size and size < _BYTES_PER_BATCH:
            batch.append(waiting.get_nowait())
            size += batch[-1].size
        return batch

    async def _run(self, index: int, batch: list[_Request]) -> list[Any]:
        values = [request.value for request in batch]
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads[index], self._stages[index], values)
        except Exception as error:
            return [error] * len(batch)
