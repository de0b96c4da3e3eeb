"""`trainer predict`: raw files through a run's preprocessing and model, as columns with a row for each input."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from trainer.data.encoders.text import TextEncoder
from trainer.errors import Refused, abridge
from trainer.inference.columns import Columns
from trainer.inference.predictor import Predictor
from trainer.tasks.language_model import LanguageModel


def predict_files(trained: Predictor, paths: Sequence[Path], keep: Sequence[str] = ()) -> Iterator[Columns]:
    if isinstance(trained.task, LanguageModel) and trained.encoder:
        raise Refused("A language model continues a text: give prompt=TEXT. To score a file, use `trainer eval`.")
    trained.speed_up()
    return trained.predict_pieces(paths, keep)


def generate(trained: Predictor, prompt: str, length: int, temperature: float, top_k: int | None) -> str:
    """The prompt and `length` tokens more."""
    if not isinstance(trained.task, LanguageModel) or not isinstance(trained.encoder, TextEncoder):
        raise Refused("prompt= is for a language model trained with data=text. Give this run a file to predict.")
    restored = trained.encoder.tokenizer
    tokens = restored.encode([prompt or "\n"])[0].tolist()
    if prompt and restored.unknown in tokens:
        unseen = [each for each, token in zip(prompt, tokens, strict=True) if token == restored.unknown]
        raise Refused(f"prompt: the training text never had {abridge(map(repr, dict.fromkeys(unseen)))}.")
    following = trained.task.generate(trained.model, tokens, temperature, top_k, trained.config.seed, restored.unknown)
    with trained.runner.autocast():
        return restored.decode([*(tokens if prompt else ()), *islice(following, length)])
