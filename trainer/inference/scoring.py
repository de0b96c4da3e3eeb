"""`trainer eval`: a saved run's metrics on its test split, or on other files."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from trainer.config.fields import Trait
from trainer.config.settings import has_trait
from trainer.data.readers.files import expand
from trainer.data.source import Data
from trainer.engine.dry_run.auto_precision import has_bf16
from trainer.errors import Refused
from trainer.inference.predictor import Predictor
from trainer.store.folder import RunFolder


@dataclass
class Scored:
    step: int
    metrics: dict[str, float]
    baseline: dict[str, float]
    baseline_name: str


def use_recorded_precision(trained: Predictor, run: Path) -> None:
    """Take the 16 bits that the run trained in if this device has them, so that the scores are the run's own."""
    recorded, device = RunFolder(run).record().choices["precision"], trained.runner.device
    if device.type == "cuda":
        has_them = recorded == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_them = recorded == "bf16" and device.type == "cpu" and has_bf16()
    if has_them and recorded in ("bf16", "fp16"):
        trained.runner.set_precision(recorded)


def score(trained: Predictor, changed_keys: Collection[str]) -> Scored:
    """Test data with a path of its own is read alone. A held-out split needs the data that it was held out of."""
    config = trained.config
    source, _ = trained.source()
    if config.data.test_path and (source.reads_paths or "data.test_path" in changed_keys):
        paths = expand(config.data.test_path, "data.test_path")
        data = Data(trained.schema, {"test": trained.labelled(paths)}, {})
    elif reading := [key for key in changed_keys if _says_how_to_read(key)]:
        raise Refused(f"{reading[0]} says how to read another file, and none is given: trainer eval RUN FILE.")
    else:
        data = trained.training_data(check=not any(key.startswith("data.test") for key in changed_keys))
    evaluator = trained.evaluator(data)
    split = next((name for name in ("test", "val") if name in data.splits), None)
    if split:
        baseline, metrics = evaluator.score_beside_baseline(split)
    elif evaluator.loader.validation_splits:
        baseline, metrics = {}, evaluator.validate()
    else:
        raise Refused("This run has no test or validation split. Give it one: data.test_path=FILE.")
    return Scored(trained.step, metrics, baseline, trained.task.trivial_name)


def _says_how_to_read(key: str) -> bool:
    return key.startswith("data.") and not key.startswith("data.test") and not has_trait(key, Trait.LOADING)
