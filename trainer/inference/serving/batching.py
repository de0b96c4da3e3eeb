"""Gather the requests that arrive together. Beside the event loop, one thread reads them and another answers them."""

import asyncio
from collections.abc import Callable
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


@dataclass(slots=True)
class _Request:
    value: Any  # the body, and then what each stage made of it
    size: int  # of the body
    answer: asyncio.Future[Answer]


class Batcher:
    """Never waits for company: a batch is whatever came in while the one before it was being answered.

    torch lets go of the GIL, so the next images are decoded while the model works on those before.
    """

    def __init__(self, read: Stage, answer: Stage, batch_size: int) -> None:
        self._read, self._answer, self._batch_size = read, answer, batch_size
        self._unread: asyncio.Queue[_Request] = asyncio.Queue()
        self._unanswered: asyncio.Queue[_Request] = asyncio.Queue()
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="reader")
        self._model = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._tasks: list[asyncio.Task[None]] = []

    async def submit(self, body: Body) -> Answer:
        if not self._tasks:  # which only a running loop can start
            self._tasks = [asyncio.create_task(self._keep_reading()), asyncio.create_task(self._keep_answering())]
        request = _Request(body, len(body.content), asyncio.get_running_loop().create_future())
        self._unread.put_nowait(request)
        return await request.answer

    def close(self) -> None:
        self._reader.shutdown()
        self._model.shutdown()

    async def _keep_reading(self) -> None:
        bytes_ahead = 0
        while True:
            for request in await self._run_batch(self._unread, self._reader, self._read):
                if isinstance(request.value, Exception):
                    _finish(request)
                else:
                    bytes_ahead = request.size + (0 if self._unanswered.empty() else bytes_ahead)
                    self._unanswered.put_nowait(request)
            if bytes_ahead >= _BYTES_PER_BATCH:  # decoded images take far more memory than their files
                await self._unanswered.join()

    async def _keep_answering(self) -> None:
        while True:
            for request in await self._run_batch(self._unanswered, self._model, self._answer):
                _finish(request)

    async def _run_batch(
        self, waiting: asyncio.Queue[_Request], thread: ThreadPoolExecutor, stage: Stage
    ) -> list[_Request]:
        """Take the next batch through a stage, whose results replace the requests' values."""
        batch = [await waiting.get()]
        size = batch[0].size
        while not waiting.empty() and len(batch) < self._batch_size and size < _BYTES_PER_BATCH:
            batch.append(waiting.get_nowait())
            size += batch[-1].size
        values = [request.value for request in batch]
        try:
            results = await asyncio.get_running_loop().run_in_executor(thread, stage, values)
        except Exception as error:
            results = [error] * len(batch)
        for request, result in zip(batch, results, strict=True):
            request.value = result
            waiting.task_done()
        return batch


def _finish(request: _Request) -> None:
    if not request.answer.cancelled():
        request.answer.set_result(request.value)
