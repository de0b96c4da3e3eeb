"""Requests to a language model: prompts or conversations, each with its own options for sampling."""

from itertools import groupby
from typing import Any

from trainer.config.coerce import Mismatch, coerce, complaint
from trainer.config.settings import Count, Index, NonNegative
from trainer.errors import Refused
from trainer.inference.generation import generate
from trainer.inference.serving import uploads, values
from trainer.inference.serving.batching import Body
from trainer.inference.serving.handlers import Handler, Rows, Samples
from trainer.inference.serving.limits import BadRequest
from trainer.tasks.sampling import USUAL_LENGTH, Sampling

_SAMPLING_TYPES: dict[str, Any] = {"length": Count, "temperature": NonNegative, "top_k": Count, "seed": Index}


class PromptHandler(Handler):
    batch_size = 8  # all of a batch wait for its longest answer

    def fields(self) -> Rows:
        options = [{"name": name, "kind": "number", "optional": True} for name in _SAMPLING_TYPES]
        return [{"name": "prompt", "kind": "text"}, *options]

    def read(self, rows: list[Any]) -> Samples:
        samples = [self._prompt_and_sampling(row, number) for number, row in enumerate(rows, start=1)]
        if (asked := sum(sampling.length or 0 for _, sampling in samples)) > self.limits.max_length:
            raise Refused(f"length: the rows ask for {asked:,} tokens, and max_length is {self.limits.max_length:,}.")
        echoed = [{"prompt": row["prompt"]} if "prompt" in row else {} for row, _ in samples]
        return Samples(samples, echoed)

    def read_file(self, body: Body) -> Samples:
        if uploads.checked_suffix(body, self.limits) != ".csv" or uploads.says_table(body):
            raise BadRequest("This run takes a JSON list of prompts, or one prompt as plain text.", 415)
        return self.read([uploads.as_text(body)])

    def predict(self, samples: list[Any]) -> Rows:
        texts = []
        for sampling, group in groupby(samples, key=lambda sample: sample[1]):
            texts += generate(self.trained, [row for row, _ in group], sampling)
        return [{"prediction": text} for text in texts]

    def _prompt_and_sampling(self, given: Any, number: int) -> tuple[dict[str, Any], Sampling]:
        row = dict(given) if isinstance(given, dict) else {"prompt": given}
        if "prompt" in row:
            values.text(row, ["prompt"], number)
        options: dict[str, Any] = {"length": min(USUAL_LENGTH, self.limits.max_length)}
        for name, annotation in _SAMPLING_TYPES.items():
            if (option := row.pop(name, None)) is not None:
                try:
                    options[name] = coerce(option, annotation)
                except Mismatch:
                    raise Refused(f"Row {number}: {name}: {complaint(option, annotation)}") from None
        return row, Sampling(**options)
