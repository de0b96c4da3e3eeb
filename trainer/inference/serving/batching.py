"""Gather the requests that arrive together, and answer them on one thread beside the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

_BYTES_PER_BATCH = 4 << 20


@dataclass(frozen=True, slots=True)
class Body:
    content: bytes
    media_type: str  # in lower case, without parameters; may be empty


Answer = bytes | Exception  # JSON, or why there is none


class Batcher:
    """Never waits for company: a batch is whatever came in while the one before it was being answered."""

    def __init__(self, answer: Callable[[list[Body]], list[Answer]], batch_size: int) -> None:
        self._answer, self._batch_size = answer, batch_size
        self._waiting: deque[tuple[Body, asyncio.Future[Answer]]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._draining: asyncio.Task[None] | None = None

    async def submit(self, body: Body) -> Answer:
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append((body, answer))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await answer

    def close(self) -> None:
        self._thread.shutdown()

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            bodies, futures = self._next_batch()
            try:
                answers = await loop.run_in_executor(self._thread, self._answer, bodies)
            except Exception as error:
                answers = [error] * len(bodies)
            for future, answer in zip(futures, answers, strict=True):
                if not future.cancelled():
                    future.set_result(answer)

    def _next_batch(self) -> tuple[list[Body], list[asyncio.Future[Answer]]]:
        bodies: list[Body] = []
        futures, size = [], 0
        while self._waiting and len(bodies) < self._batch_size and size < _BYTES_PER_BATCH:
            body, future = self._waiting.popleft()
            bodies.append(body)
            futures.append(future)
            size += len(body.content)
        return bodies, futures
