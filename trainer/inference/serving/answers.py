"""From the bodies of some requests to the answer to each, with one pass through the model for all that can share it."""

import codecs
import json
from dataclasses import asdict
from typing import Any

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
from trainer.inference.serving.batching import Answer, Body, Stage
from trainer.inference.serving.handlers import (
    ArrayHandler,
    DocumentHandler,
    Handler,
    ImageHandler,
    Rows,
    Samples,
    SeriesHandler,
    TableHandler,
)
from trainer.inference.serving.limits import BadRequest, Limits
from trainer.inference.serving.prompts import PromptHandler

# What clients send unasked, whatever the body is.
_VAGUE_TYPES = ("", "application/x-www-form-urlencoded", "application/octet-stream", "text/plain")


class Answerer:
    def __init__(self, trained: Predictor, limits: Limits) -> None:
        self.trained, self.limits = trained, limits
        self.handler = _handler_for(trained, limits)

    def describe(self) -> dict[str, Any]:
        target = self.trained.schema.target
        return {
            "task": self.trained.task.describe(),
            "step": self.trained.step,
            "inputs": self.handler.fields(),
            "target": target and {"columns": target.columns, "classes": target.classes},
            "limits": asdict(self.limits),
        }

    def stages(self) -> list[Stage]:
        """torch lets go of the GIL, so the next images can be decoded while the model works on those before."""
        if self.handler.reads_ahead:
            return [self._read_all, self._answer_all]
        return [lambda bodies: self._answer_all(self._read_all(bodies))]

    def _read_all(self, bodies: list[Body]) -> list[Samples | Rows | Exception]:
        requests: list[Samples | Rows | Exception] = []
        for body in bodies:
            try:
                requests.append(self._read(body))
            except Exception as error:
                requests.append(error)
        return requests

    def _answer_all(self, requests: list[Samples | Rows | Exception]) -> list[Answer]:
        answers: dict[int, Answer] = {}
        sharing: dict[int, Samples] = {}
        for index, request in enumerate(requests):
            if isinstance(request, Exception):
                answers[index] = request
            elif not isinstance(request, Samples):
                answers[index] = _as_json(request)
            elif request.can_share_batch:
                sharing[index] = request
            else:
                answers |= self._predict({index: request})
        if sharing:
            answers |= self._predict(sharing)
        return [answers[index] for index in range(len(requests))]

    def _read(self, body: Body) -> Samples | Rows:
        """Samples for the model or, for a file or a series, the finished answer."""
        if not body.content:
            raise BadRequest("The body is empty. Send a JSON list of rows, or a file.", 400)
        if body.media_type.startswith("multipart/"):
            raise BadRequest("Send the file itself as the body, as `curl --data-binary @FILE` does.", 415)
        if (rows := _json_rows(body)) is not None:
            self.limits.check_rows(len(rows))
            return self.handler.read(rows) if rows else []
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
