"""The part of a run's page that shows where the model goes wrong."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trainer.config.overrides import Override
from trainer.errors import explain
from trainer.report.plots import Section, thumbnail
from trainer.report.summary import Summary
from trainer.report.text import number, value

if TYPE_CHECKING:
    from trainer.inference.diagnosis import Example


def mistakes(run: Summary, overrides: Sequence[Override]) -> list[Section]:
    """These need the model and the data again, and the rest of the page stands without them."""
    from trainer.inference.diagnosis import diagnose
    from trainer.inference.predictor import load

    try:
        trained = load(run.path, overrides=overrides)
        diagnosis = diagnose(trained.objective, trained.evaluator(trained.training_data()).loader)
    except Exception as error:
        return [Section("Errors", f"The confusion matrix or residuals are left out. {explain(error)}")]
    if diagnosis is None:
        return []
    rows = [_row(each, trained.schema.input.dims, diagnosis.classes) for each in diagnosis.worst]
    section = Section(f"Errors on the {diagnosis.split} split", rows=rows)
    if diagnosis.classes:
        section.plots.confusion(diagnosis.classes, diagnosis.actual, diagnosis.predicted)
    else:
        section.plots.residuals(diagnosis.actual, diagnosis.predicted)
    return [section]


def _row(example: "Example", dims: tuple[str, ...], classes: Sequence[int | str] | None) -> dict[str, Any]:
    def shown(outcome: Any) -> str:
        if classes and isinstance(outcome, int) and outcome < len(classes):
            return str(classes[outcome])
        return _first_values(outcome) if isinstance(outcome, list) else number(outcome)

    return {
        "worst examples": f"no. {example.position}",
        "input": _as_seen(example.input, dims),
        "actual": shown(example.actual),
        "predicted": shown(example.predicted),
        "loss" if classes else "error": number(example.badness),
    }


def _as_seen(sample: Any, dims: tuple[str, ...]) -> Any:
    if "height" in dims:
        return {"image_url": thumbnail((sample.movedim(0, -1) if dims[0] == "channel" else sample).numpy())}
    return _first_values(sample.flatten().tolist()) if hasattr(sample, "flatten") else str(sample)[:80]


def _first_values(values: list[Any]) -> str:
    return ", ".join(map(value, values[:6])) + ", …" * (len(values) > 6)
