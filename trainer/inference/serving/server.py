"""`trainer serve`: the HTTP side, with its limits and its shutdown. `answers.py` turns bodies into predictions."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from trainer.errors import Refused, explain
from trainer.inference.predictor import Predictor
from trainer.inference.serving.answers import Answerer
from trainer.inference.serving.batching import Batcher, Body
from trainer.inference.serving.limits import BODIES_HELD, SECONDS_FOR_BODY, BadRequest, Limits
from trainer.inference.serving.threads import SharingCores
from trainer.signals import StopRequest, stop_requests


class Endpoints:
    def __init__(self, answerer: Answerer, limits: Limits, log: Callable[[str], None]) -> None:
        self.answerer, self.limits, self.log = answerer, limits, log
        *reading, answering = answerer.stages()
        threads = answerer.trained.runner.choices.threads
        self.batcher = Batcher([*reading, SharingCores(answering, threads)], answerer.handler.batch_size)
        self.requests_held = self.bytes_held = 0

    def app(self) -> Starlette:
        routes = [
            Route("/predict", self.predict, methods=["POST"]),
            Route("/health", self.health),
            Route("/schema", self.schema),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})

    async def health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def schema(self, _: Request) -> Response:
        return JSONResponse(self.answerer.describe())

    async def predict(self, request: Request) -> Response:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        try:
            with self._place_in_queue(int(request.headers.get("content-length", 0))) as content:
                await self._receive(request, content)
                answer = await self.batcher.submit(Body(bytes(content), media_type))
        except BadRequest as refusal:
            answer = refusal
        if isinstance(answer, bytes):
            return Response(answer, media_type="application/json")
        if isinstance(answer, Refused):
            return _error(answer.status if isinstance(answer, BadRequest) else 422, str(answer))
        self.log(explain(answer))  # which may show the user's code, and so is not for the client
        return _error(500, "The model failed on this request. The server's output has the error.")

    @contextmanager
    def _place_in_queue(self, declared_bytes: int) -> Iterator[bytearray]:
        """Taken before the body is read, so that a full server refuses at once. The body is to go into the array."""
        if declared_bytes > self.limits.max_body:
            raise self._too_large()
        if self.requests_held >= self.limits.max_queue:
            raise BadRequest(f"The queue is full (max_queue={self.limits.max_queue}). Try again shortly.", 503)
        self._check_room(declared_bytes)
        content = bytearray()
        self.requests_held += 1
        try:
            yield content
        finally:
            self.requests_held -= 1
            self.bytes_held -= len(content)

    async def _receive(self, request: Request, content: bytearray) -> None:
        """Bytes count as they come, since a body in chunks does not declare its length."""
        try:
            async with asyncio.timeout(SECONDS_FOR_BODY):
                async for chunk in request.stream():
                    if len(content) + len(chunk) > self.limits.max_body:
                        raise self._too_large()
                    self._check_room(len(chunk))
                    content += chunk
                    self.bytes_held += len(chunk)
        except (TimeoutError, ClientDisconnect):
            raise BadRequest(f"The body did not arrive within {SECONDS_FOR_BODY} seconds.", 408) from None

    def _check_room(self, size: int) -> None:
        if self.bytes_held + size > BODIES_HELD * self.limits.max_body:
            raise BadRequest(f"The queue is full ({BODIES_HELD} times max_body). Try again shortly.", 503)

    def _too_large(self) -> BadRequest:
        return BadRequest(f"The body is larger than max_body, {self.limits.max_body:,} bytes.", 413)


class _Server(uvicorn.Server):
    """Stops on the signals that every command of ours stops on, once the requests in flight are answered."""

    stop: StopRequest

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.stop.signal is not None


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Refused(f"Cannot listen on {host}, port {port}: {reason}. host= and port= choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body waits 40 ms behind its headers
    return listener


def serve(trained: Predictor, listener: socket.socket, limits: Limits, log: Callable[[str], None]) -> int | None:
    """Answer requests until a stop signal comes, and return its number."""
    endpoints = Endpoints(Answerer(trained, limits), limits, log)
    options = uvicorn.Config(
        endpoints.app(),
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
    )
    server = _Server(options)
    host, port = listener.getsockname()[:2]
    with stop_requests(patience=None) as server.stop, closing(endpoints.batcher), trained.tuned():
        log(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}: POST /predict, GET /schema, GET /health")
        server.run([listener])
    return server.stop.signal


def _error(status: int, message: str) -> Response:
    printable = message.encode(errors="backslashreplace").decode()  # it may quote half a surrogate pair
    return JSONResponse({"error": printable}, status, {"Retry-After": "1"} if status == 503 else None)


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _error(error.status_code, f"{error.detail}. There are POST /predict, GET /schema and GET /health.")
