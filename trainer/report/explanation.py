"""The sections that help to decide whether to trust a model. They need the model and its data again."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from trainer.config.overrides import Override
from trainer.data.loading.windows import WindowSplit
from trainer.data.source import Data
from trainer.errors import explain
from trainer.inference import permutation
from trainer.inference.diagnosis import Diagnosis, can_diagnose, diagnose, held_out_split
from trainer.inference.generation import generates
from trainer.inference.originals import originals
from trainer.inference.predictor import Predictor
from trainer.inference.runs import open_run
from trainer.report import classes
from trainer.report.forecasts import forecasts
from trainer.report.generations import generations
from trainer.report.mistakes import worst_mistakes
from trainer.report.section import Section
from trainer.tasks.classification import Classification
from trainer.tasks.multi_label import MultiLabel
from trainer.tasks.regression import Regression

_MOST_BARS = 25


def explanation(run: Path, overrides: Sequence[Override]) -> list[Section]:
    """As many sections as can be made. The rest of the page stands without them."""
    sections = []
    try:
        trained = open_run(run, overrides=overrides)
        with trained.tuned():
            for section in _sections(trained):
                sections.append(section)
    except Exception as error:
        sections.append(Section("Left out", f"Some sections need the model and its data again. {explain(error)}"))
    return sections


def _sections(trained: Predictor) -> Iterator[Section]:
    if not can_diagnose(trained.task):
        return
    data = trained.training_data()
    if not (split := held_out_split(data)):
        return
    if generates(trained):
        yield generations(trained, data, split)
        return
    latest = "test" if "test" in data.splits else split
    if isinstance(windows := data.splits[latest], WindowSplit):
        yield forecasts(trained, windows, latest)
    diagnosis = diagnose(trained, data, split)
    yield from _errors(trained, diagnosis)
    if isinstance(windows, WindowSplit):
        return
    columns = [column.name for column in trained.input_columns]
    if columns and diagnosis.worst:
        section, columns = _importance(trained, data, diagnosis, columns)
        yield section
    if mistakes := worst_mistakes(trained, data, diagnosis, columns):
        yield mistakes


def _errors(trained: Predictor, diagnosis: Diagnosis) -> Iterator[Section]:
    task, predicted, actual = trained.task, diagnosis.predicted.double(), diagnosis.actual.numpy()
    section = Section(f"Errors on the {diagnosis.split} split", f"From {diagnosis.samples:,} samples.")
    if isinstance(task, Classification):
        names = [*task.classes, *range(len(task.classes), predicted.shape[1])]
        classes.confusion(section, names, actual, predicted.argmax(1).numpy())
        yield section
        holds = actual[:, None] == np.arange(len(names))
        yield classes.probabilities(names, predicted.softmax(1).numpy(), holds, is_multi_label=False)
    elif isinstance(task, MultiLabel):
        assert trained.schema.target and trained.schema.target.classes
        labels = trained.schema.target.classes
        yield classes.probabilities(labels, predicted.sigmoid().numpy(), actual > 0.5, is_multi_label=True)
    else:
        section.plots.predicted_against_actual(actual.ravel(), predicted.numpy().ravel())
        section.plots.residuals(actual.ravel(), predicted.numpy().ravel())
        yield section


def _importance(trained: Predictor, data: Data, diagnosis: Diagnosis, columns: list[str]) -> tuple[Section, list[str]]:
    """The section, and the columns in order of importance."""
    section = Section("Which columns matter")
    if len(columns) > permutation.MOST_COLUMNS:
        section.text = f"Left out for a table of more than {permutation.MOST_COLUMNS} input columns."
        return section, columns
    places = permutation.places_to_shuffle(diagnosis.samples, len(columns))
    rows = originals(trained, data, diagnosis.split, places)
    rises = permutation.column_importance(trained, rows, diagnosis.actual[places], columns)
    section.text = (
        f"How much worse the model does when one column is shuffled among {len(places):,} rows of the "
        f"{diagnosis.split} split. Columns that say the same share their credit. One that towers over the rest may "
        "give the target away."
    )
    title = "Permutation importance" + (f", the first {_MOST_BARS}" if len(rises) > _MOST_BARS else "")
    unit = "rise in RMSE" if isinstance(trained.task, Regression) else "rise in log loss"
    section.plots.bars(title, dict(list(rises.items())[:_MOST_BARS]), unit)
    return section, list(rises)
