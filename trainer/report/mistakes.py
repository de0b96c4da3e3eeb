"""The samples that a model got most wrong, shown as the user gave them."""

from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.data.encoders.images import ImageEncoder
from trainer.data.readers import pictures
from trainer.data.source import Data
from trainer.inference.diagnosis import Diagnosis
from trainer.inference.originals import originals
from trainer.inference.predictor import Predictor
from trainer.report.plots import THUMBNAIL_SIDE, thumbnail
from trainer.report.section import Card, Section
from trainer.report.text import number, shortened, value
from trainer.tasks.classification import Classification
from trainer.tasks.multi_label import MultiLabel

_MOST_COLUMNS, _LONGEST_CELL, _LONGEST_TEXT = 40, 120, 600


def worst_mistakes(trained: Predictor, data: Data, diagnosis: Diagnosis, columns: list[str]) -> Section | None:
    """`columns` are a table's inputs, in the order to show them."""
    places = [place for place in diagnosis.worst if _is_wrong(trained, diagnosis, place)]
    if not places:
        return None
    outcomes = [_outcome(trained, diagnosis.predicted[place], diagnosis.actual[place]) for place in places]
    section = Section("The worst mistakes", "The furthest from the truth come first. Some may have a wrong label.")
    given = originals(trained, data, diagnosis.split, places)
    rows = given.to_pylist() if given else [{} for _ in places]
    for place, outcome, row in zip(places, outcomes, rows, strict=True):
        if columns:
            section.rows.append(_table_row(trained, outcome, row, columns))
        elif row:
            section.cards.append(_card(trained, outcome, row))
        elif "height" in (dims := trained.schema.input.dims):
            image = diagnosis.worst[place].movedim(0, -1) if dims[0] == "channel" else diagnosis.worst[place]
            section.cards.append(Card(outcome | {"sample": str(place)}, image_url=thumbnail(image.numpy())))
        else:
            section.rows.append(outcome | {"sample": place, "input": _first_values(diagnosis.worst[place])})
    return section


def _is_wrong(trained: Predictor, diagnosis: Diagnosis, place: int) -> bool:
    predicted, actual = diagnosis.predicted[place], diagnosis.actual[place]
    if isinstance(trained.task, Classification):
        return bool(predicted.argmax() != actual)
    return not isinstance(trained.task, MultiLabel) or bool(((predicted > 0) != (actual > 0.5)).any())


def _outcome(trained: Predictor, predicted: Tensor, actual: Tensor) -> dict[str, str]:
    assert trained.schema.target
    classes = trained.schema.target.classes or ()

    def names(indices: Tensor) -> str:
        return ", ".join(str(classes[index] if index < len(classes) else index) for index in indices.flatten().tolist())

    if isinstance(trained.task, Classification):
        sureness = predicted.softmax(0).max().item()
        return {"actual": names(actual), "predicted": f"{names(predicted.argmax())} ({sureness:.0%})"}
    if isinstance(trained.task, MultiLabel):
        return {"actual": names((actual > 0.5).nonzero()), "predicted": names((predicted > 0).nonzero())}
    return {"actual": _first_values(actual), "predicted": _first_values(predicted)}


def _table_row(trained: Predictor, outcome: dict[str, str], row: dict[str, Any], columns: list[str]) -> dict[str, str]:
    """The outcome, what identifies the row, the inputs, and then the other columns."""
    assert trained.schema.target
    order = dict.fromkeys([*getattr(trained.encoder, "identifiers", ()), *columns, *row])
    names = [name for name in order if name in row and name not in trained.schema.target.columns][:_MOST_COLUMNS]
    cells = {name: "" if row[name] is None else shortened(str(row[name]), _LONGEST_CELL) for name in names}
    return outcome | {f"{name} (input)" if name in outcome else name: cell for name, cell in cells.items()}


def _card(trained: Predictor, outcome: dict[str, str], row: dict[str, str]) -> Card:
    card = Card(outcome | ({"file": str(Path(*Path(row["path"]).parts[-2:]))} if "path" in row else {}))
    if isinstance(trained.encoder, ImageEncoder):
        content = Path(row["path"]).read_bytes()
        card.image_url = thumbnail(pictures.whole(content, row["path"], THUMBNAIL_SIDE, trained.encoder.scale))
    else:
        card.text = shortened(row["text"], _LONGEST_TEXT)
    return card


def _first_values(sample: Any) -> str:
    if not isinstance(sample, Tensor):
        return shortened(value(sample), _LONGEST_CELL)
    values = sample.flatten().tolist()
    return ", ".join(map(number, values[:6])) + (", …" if len(values) > 6 else "")
