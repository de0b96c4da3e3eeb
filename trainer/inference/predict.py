"""`trainer predict`: raw files through a run's preprocessing and model, as columns with a row for each input."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.data.encoders.text import TextEncoder
from trainer.errors import Refused, abridge
from trainer.inference.predictor import Predictor
from trainer.schema import Field
from trainer.tasks.forecasting import Forecasting
from trainer.tasks.language_model import LanguageModel

Columns = dict[str, Any]  # lists, or NumPy or Arrow arrays, all of one length


def predict_files(trained: Predictor, paths: Sequence[Path], keep: Sequence[str] = ()) -> Iterator[Columns]:
    if isinstance(trained.task, LanguageModel) and trained.encoder:
        raise Refused("A language model continues a text: give prompt=TEXT. To score a file, use `trainer eval`.")
    if keep and not trained.source()[0].has_columns:
        raise Refused("keep= names columns to carry over, and this run was not trained with data=table.")
    for inputs in trained.read(paths, keep):
        predicted = trained.task.predict(trained.outputs(inputs.batch.input))
        if isinstance(trained.task, Forecasting) and inputs.beside:  # a row for each step ahead
            predicted = {name: values[0] for name, values in predicted.items()}
        columns = _flattened(predicted, trained.schema.target)
        yield {f"input_{name}" if name in columns else name: values for name, values in inputs.beside.items()} | columns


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


def _flattened(predicted: dict[str, Any], target: Field | None) -> Columns:
    """A column for each class's probability and for each of several targets."""
    columns: Columns = {}
    for name, values in predicted.items():
        labels = () if target is None else (target.classes or ()) if name == "probabilities" else target.columns
        if not isinstance(values, Tensor):
            columns[name] = values
        elif values[0].numel() == 1:
            columns[name] = values.flatten().numpy()
        elif values.ndim == 2 and values.shape[1] == len(labels):
            stem = "probability" if name == "probabilities" else name
            columns |= dict(zip((f"{stem}_{label}" for label in labels), values.T.contiguous().numpy(), strict=True))
        else:
            columns[name] = values.tolist()
    return columns
