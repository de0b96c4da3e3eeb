"""Open what a folder holds, as the kind of `Predictor` that it calls for."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer import urls
from trainer.config.overrides import Override
from trainer.data.readers import frames
from trainer.engine.events import Observer
from trainer.inference.columns import Columns
from trainer.inference.predictor import Predictor, load
from trainer.remote.copies import fetch
from trainer.store.folder import is_ensemble


class Generator(Predictor):
    """A language model, whose prediction is the text that it writes."""

    def predict(self, inputs: Any) -> list[str]:
        return [text for piece in self.predict_pieces(inputs) for text in piece["prediction"]]

    def predict_pieces(self, inputs: Any, keep: Sequence[str] = ()) -> Iterator[Columns]:
        from trainer.inference.generation import answer_files, generate
        from trainer.tasks.sampling import Sampling

        if isinstance(inputs, str | os.PathLike):
            yield from answer_files(self, [fetch(urls.to_path(inputs))], Sampling(), keep)
        elif frames.is_frame(inputs):
            with frames.as_file(frames.to_arrow(inputs), ".parquet", "the table") as path:
                yield from answer_files(self, [path], Sampling(), keep)
        else:
            yield {"prediction": generate(self, inputs, Sampling())}


def open_run(
    path: Path, checkpoint: int | str = "best", overrides: Sequence[Override] = (), observer: Observer | None = None
) -> Predictor:
    if is_ensemble(path):
        from trainer.inference.ensemble import load_ensemble

        return load_ensemble(path, checkpoint, overrides, observer)
    trained = load(path, checkpoint, overrides, observer)
    return Generator(**vars(trained)) if trained.encoder and trained.encoder.kind in ("text", "chat") else trained
