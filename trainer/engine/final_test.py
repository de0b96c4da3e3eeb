"""Once training is over: score the best checkpoint on the test split, beside the baseline."""

from collections.abc import Callable
from pathlib import Path

from trainer.engine.evaluate import Evaluator, Scores
from trainer.engine.state import TrainState, load_scored, receive
from trainer.store.checkpoints import Checkpoints
from trainer.store.result import Result


def score_best(state: TrainState, evaluator: Evaluator, folder: Path) -> tuple[Scores, Scores]:
    """The baseline's scores and the model's. Without a test split there are only the baseline's, on validation."""
    group, splits = state.runner.group, state.loader.data.splits
    if "test" not in splits:
        return evaluator.score_baseline("val") if "val" in splits else {}, {}
    best = state.progress.best_step or state.progress.step
    state.objective.context.step = best
    # A callback may have changed the weights since they were saved.
    if best == state.progress.step and not state.config.callbacks:
        with state.scored_weights():
            return evaluator.score_beside_baseline("test")
    with group.sharing_errors():
        stored = Checkpoints(folder).open_scored(best) if group.is_leader else None
    load_scored(state.objective, receive(group.broadcast(stored), state.objective, state.strategy))
    return evaluator.score_beside_baseline("test")


def say_if_beaten(metrics: Scores, result: Result, notice: Callable[[str], None]) -> None:
    """A forecast can look good and yet be worse than repeating the past."""
    for key in ("test/mase", "val/mase"):
        if key in result.baseline and metrics.get(key, 0) > result.baseline[key]:
            notice(
                f"The model lost to simply repeating {result.baseline_name}: "
                f"its {key} is {metrics[key]:.3g}, against {result.baseline[key]:.3g}."
            )
