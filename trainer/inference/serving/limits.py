"""What the server takes on, and how it turns down the rest."""

from dataclasses import dataclass

from trainer.errors import Refused

SECONDS_FOR_BODY = 30
BODIES_HELD = 32  # the queue holds no more bytes than this many bodies of the largest size
MOST_EXPANSION = 32  # times `max_body` that a compressed file may hold


class BadRequest(Refused):
    """A refusal with an HTTP status of its own. Any other is a 422."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Limits:
    max_body: int = 16_000_000  # bytes in one request
    max_rows: int = 100_000  # in one request
    max_queue: int = 1024  # requests that are being read, waiting or being answered
    max_length: int = 2048  # tokens generated for one request, over all its prompts

    def check_rows(self, count: int) -> None:
        if count > self.max_rows:
            raise BadRequest(f"The request has more rows than max_rows, {self.max_rows:,}.", 413)

    def check_unpacked(self, size: int) -> None:
        if size > MOST_EXPANSION * self.max_body:
            raise BadRequest(f"The body unpacks to {size:,} bytes, more than {MOST_EXPANSION} times max_body.", 413)
