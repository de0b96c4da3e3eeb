"""From the bodies of some requests to the answer to each, with one pass through the model for all that can share it."""

import codecs
import json
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import torch

from trainer.data.encoders.images import ImageEncoder
from trainer.data.encoders.series import SeriesEncoder
from trainer.data.encoders.table import TableEncoder
from trainer.data.encoders.terms import TermEncoder
from trainer.data.encoders.text import DocumentEncoder
from trainer.data.readers.table.cells import as_text
from trainer.errors import Refused
from trainer.inference.generation import generates
from trainer.inference.json_rows import as_json
from trainer.inference.predictor import Predictor
from trainer.inference.serving.batching import Answer, Body
from trainer.inference.serving.handlers import (
    ArrayHandler,
    DocumentHandler,
    Handler,
    ImageHandler,
    Job,
    Rows,
    Samples,
    SeriesHandler,
    TableHandler,
)
from trainer.inference.serving.limits import BadRequest, Limits
from trainer.inference.serving.prompts import PromptHandler
from trainer.processes import cores

T = TypeVar("T")

_QUICK_SECONDS = 0.002
# What clients send unasked, whatever the body is.
_VAGUE_TYPES = ("", "application/x-www-form-urlencoded", "application/octet-stream", "text/plain")


class Answerer:
    def __init__(self, trained: Predictor, limits: Limits) -> None:
        self.trained, self.limits = trained, limits
        self.handler = _handler_for(trained, limits)
        self.cores_but_one = max(1, cores() - 1)

    def describe(self) -> dict[str, Any]:
        target = self.trained.schema.target
        return {
            "task": self.trained.task.describe(),
            "step": self.trained.step,
            "inputs": self.handler.fields(),
            "target": target and {"columns": target.columns, "classes": target.classes},
            "limits": asdict(self.limits),
        }

    def read(self, bodies: list[Body]) -> list[Samples | Job | Exception]:
        """What each body asks of the model, which is not called here."""
        return [_or_error(partial(self._read, body)) for body in bodies]

    def answer(self, requests: list[Samples | Job]) -> list[Answer]:
        began = time.perf_counter()
        answers: dict[int, Answer] = {}
        sharing: dict[int, Samples] = {}
        for index, request in enumerate(requests):
            if not isinstance(request, Samples):
                rows = _or_error(request)
                answers[index] = rows if isinstance(rows, Exception) else _as_json(rows)
            elif request.can_share_batch:
                sharing[index] = request
            else:
                answers |= self._predict({index: request})
        if sharing:
            answers |= self._predict(sharing)
        self._share_cores((time.perf_counter() - began) / len(requests))
        return [answers[index] for index in range(len(requests))]

    def _share_cores(self, seconds_per_request: float) -> None:
        """A quick model leaves a core to the network and the reader, or its threads would wait for each other."""
        threads = self.trained.runner.choices.threads
        if seconds_per_request < _QUICK_SECONDS:
            threads = min(threads, self.cores_but_one)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def _read(self, body: Body) -> Samples | Job:
        if not body.content:
            raise BadRequest("The body is empty. Send a JSON list of rows, or a file.", 400)
        if body.media_type.startswith("multipart/"):
            raise BadRequest("Send the file itself as the body, as `curl --data-binary @FILE` does.", 415)
        if (rows := _json_rows(body)) is not None:
            self.limits.check_rows(len(rows))
            return self.handler.read(rows) if rows else list
        return self.handler.read_file(body)

    def _predict(self, requests: dict[int, Samples]) -> dict[int, Answer]:
        """If the batch fails, each half is tried alone, until the request at fault is the only one to fail."""
        try:
            values = [value for samples in requests.values() for value in samples.values]
            rows = iter(self.handler.predict(values))
            return {index: _as_json(samples.answered(rows)) for index, samples in requests.items()}
        except Exception as error:
            if len(requests) == 1:
                return dict.fromkeys(requests, error)
        items = list(requests.items())
        return self._predict(dict(items[: len(items) // 2])) | self._predict(dict(items[len(items) // 2 :]))


def _or_error(call: Callable[[], T]) -> T | Exception:
    try:
        return call()
    except Exception as error:
        return error


def _handler_for(trained: Predictor, limits: Limits) -> Handler:
    encoder = trained.encoder
    if generates(trained):
        return PromptHandler(trained, limits)
    if isinstance(encoder, TableEncoder):
        return TableHandler(trained, limits, trained.input_columns, encoder.identifiers)
    if isinstance(encoder, SeriesEncoder):
        return SeriesHandler(trained, limits, encoder.columns)
    if isinstance(encoder, ImageEncoder):
        return ImageHandler(trained, limits)
    if isinstance(encoder, DocumentEncoder | TermEncoder):
        return DocumentHandler(trained, limits, encoder.column)
    return ArrayHandler(trained, limits)


def _json_rows(body: Body) -> list[Any] | None:
    """The rows, if the body is JSON. One object stands for a list of one."""
    says_json = body.media_type == "application/json"
    says_nothing = body.media_type in _VAGUE_TYPES
    start = body.content[:64].removeprefix(codecs.BOM_UTF8).lstrip()[:1]
    if not (says_json or (says_nothing and start in (b"[", b"{"))):
        return None
    try:
        parsed = json.loads(body.content)
    except (ValueError, RecursionError) as error:
        is_json_lines = start == b"{" and getattr(error, "msg", "") == "Extra data"
        if is_json_lines or (body.media_type == "text/plain"):
            return None
        raise BadRequest(f"The body is not valid JSON: {error}.", 400) from None
    if not isinstance(parsed, list | dict):
        raise Refused(f"Expected a JSON list of rows, got {as_text(parsed)[:60]!r}.")
    return [parsed] if isinstance(parsed, dict) else parsed


def _as_json(rows: Rows) -> bytes:
    return as_json(rows).encode(errors="backslashreplace")  # which spells half a surrogate pair as JSON does
