"""`trainer ensemble`: choose runs and their weights on validation data, and copy them into one folder."""

import hashlib
import json
import math
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer import disk
from trainer.config.overrides import Override
from trainer.config.saved import to_values
from trainer.data.batch import Batch, leaves
from trainer.data.source import Data
from trainer.engine.events import Observer
from trainer.errors import Refused, abridge
from trainer.inference import averaging
from trainer.inference.ensemble import Ensemble, encoding_of, load_ensemble, member_folder
from trainer.inference.predictor import Predictor, load
from trainer.store.checkpoints import Checkpoints
from trainer.store.folder import ENSEMBLE_FILE, FORMAT
from trainer.store.result import Result

_ROUNDS = 20  # each gives one more share to the candidate that helps most
_BATCH_SIZE = 1_024
_IDENTITY = ("config.yaml", "run.json", "preprocessing.json")


@dataclass
class _Scored:
    """A run, with its answers on its own validation data."""

    path: Path
    fold: tuple[int, int] | None
    setting: str  # its config, but for which of the folds it is
    kind: Any  # what it predicts
    held_out: Any  # tells which samples it was validated and tested on
    encoding: str | None  # where every member must encode alike
    batches: list[Batch]  # without their inputs
    answers: list[Tensor]


Candidate = list[_Scored]  # one run, or the folds of one setting in order


def make_ensemble(runs: Sequence[Path], out: Path, overrides: Sequence[Override], observer: Observer) -> Result:
    began, scored = time.monotonic(), []
    for number, path in enumerate(runs):
        observer.preparing("Scoring runs", number, len(runs))
        scored.append(_score(path, overrides))
    candidates = _comparable(_by_setting(scored), observer)
    judge = Ensemble.of([load(candidates[0][0].path, "best", overrides)], [1.0])
    candidates.sort(key=lambda candidate: _loss(judge, candidate, _answers(candidate)))
    if unlike := [candidate for candidate in candidates if candidate[0].encoding != candidates[0][0].encoding]:
        observer.notice(f"Left out, since they read their data otherwise than the best run: {_names(unlike)}.")
        candidates = [candidate for candidate in candidates if candidate[0].encoding == candidates[0][0].encoding]
    shares, loss = _choose(judge, candidates)
    members = [
        (run.path, share / shares.total() / len(candidates[index]))
        for index, share in shares.most_common()
        for run in candidates[index]
    ]
    with disk.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
            folder = Path(scratch, "ensemble")
            _copy(members, folder)
            result = _evaluate(folder, overrides)
            if candidates[0][0].fold:  # each sample was predicted by the members that never saw it
                count = sum(batch.size for run in candidates[0] for batch in run.batches)
                result.metrics = {"val/loss": loss, "val/count": count, **result.metrics}
            result.seconds = time.monotonic() - began
            result.write()
            folder.rename(out)
    return replace(result, dir=out)


def _score(path: Path, overrides: Sequence[Override]) -> _Scored:
    run = load(path, "best", overrides)
    Ensemble.of([run], [1.0])  # which refuses a task that cannot be averaged
    data = run.training_data()
    loader = run.evaluator(data).loader
    if not loader.validation_splits:
        raise Refused(f"{path} has no validation data, on which the members of an ensemble are chosen.")
    batches, answers = [], []
    with run.tuned():
        for split in loader.validation_splits:
            with closing(loader.steps(split, batch_size=_BATCH_SIZE)) as steps:
                for step in steps:
                    answers.append(averaging.answer(run.task, run.outputs(step.batch.input)))
                    batches.append(replace(step.batch, input=None).map(Tensor.cpu))
    values, target, fold = to_values(run.config), run.schema.target, run.config.data.fold
    assert target
    setting = values | {"data": values["data"] | {"fold": fold and fold[1]}, "run": None}
    kind = (target.classes, target.shape, target.columns, getattr(run.task, "quantiles", ()), type(run.source()[0]))
    can_differ = run.encoder is not None and run.encoder.kind != "series"
    encoding = None if can_differ else repr(encoding_of(run))
    held_out = _held_out(run, data, batches)
    return _Scored(path, fold, json.dumps(setting, default=str), kind, held_out, encoding, batches, answers)


def _held_out(run: Predictor, data: Data, batches: list[Batch]) -> str:
    """A digest of the data's files, the rows of each held-out split, and the validation targets."""
    files = sorted(found["digest"] for key, found in data.fingerprints.items() if "optional" not in found)
    digest = hashlib.sha256(repr(files).encode())
    for name in sorted(data.splits.keys() - {"train"}):
        digest.update(name.encode() + np.asarray(getattr(data.splits[name], "rows", ()), np.int64).tobytes())
    for batch in batches:
        for tensor in leaves(batch.target):
            digest.update(tensor.float().numpy().tobytes())
    return digest.hexdigest()


def _by_setting(runs: Sequence[_Scored]) -> list[Candidate]:
    """Group the folds of each setting. Between them they predict every row, by a model that never saw it."""
    candidates: dict[Any, dict[Any, _Scored]] = {}
    for run in runs:
        candidates.setdefault(run.setting if run.fold else run.path, {})[run.fold or ()] = run
    return [[by_fold[fold] for fold in sorted(by_fold)] for by_fold in candidates.values()]


def _comparable(candidates: list[Candidate], observer: Observer) -> list[Candidate]:
    fullest = max(candidates, key=len)
    if partial := [candidate for candidate in candidates if len(candidate) < len(fullest) and candidate[0].fold]:
        observer.notice(f"Left out, since some of their folds are missing: {_names(partial)}.")
    candidates = [candidate for candidate in candidates if len(candidate) == len(fullest) or not candidate[0].fold]
    for candidate in candidates:
        pair = f"{candidate[0].path} and {fullest[0].path}"
        if candidate[0].kind != fullest[0].kind:
            raise Refused(f"{pair} do not predict the same thing: their targets, classes or quantiles differ.")
        if [run.held_out for run in candidate] != [run.held_out for run in fullest]:
            raise Refused(
                f"{pair} did not hold out the same rows of the same data, so one may have trained on what the other is "
                "scored on. Train them with the same data.path, data.split_seed, fractions and folds."
            )
    return candidates


def _choose(judge: Predictor, candidates: list[Candidate]) -> tuple[Counter[int], float]:
    """Greedy selection with replacement: the shares of each candidate, and the loss of their average."""
    answers = list(map(_answers, candidates))
    totals = [torch.zeros_like(batch) for batch in answers[0]]
    chosen: list[int] = []
    best: tuple[Counter[int], float] = (Counter(), math.inf)
    for count in range(1, _ROUNDS + 1):
        means = ([(total + batch) / count for total, batch in zip(totals, own, strict=True)] for own in answers)
        losses = [_loss(judge, candidates[0], mean) for mean in means]
        chosen.append(losses.index(min(losses)))
        totals = [total + batch for total, batch in zip(totals, answers[chosen[-1]], strict=True)]
        if min(losses) < best[1]:
            best = Counter(chosen), min(losses)
    if not best[0]:
        raise Refused("No run has a finite loss on its validation data.")
    return best


def _answers(candidate: Candidate) -> list[Tensor]:
    return [answers for run in candidate for answers in run.answers]


def _loss(judge: Predictor, candidate: Candidate, answers: list[Tensor]) -> float:
    """The mean loss of these answers on the candidate's validation data."""
    assert judge.schema.target
    totals: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for batch, mean in zip((batch for run in candidate for batch in run.batches), answers, strict=True):
        for name, term in judge.objective.loss(averaging.as_output(mean, judge.schema.target), batch).items():
            totals[name] += float(term.total)  # type: ignore[assignment]
            counts[name] += float(term.count)  # type: ignore[assignment]
    loss = sum(totals[name] / counts[name] for name in totals)
    return loss if math.isfinite(loss) else math.inf


def _copy(members: list[tuple[Path, float]], folder: Path) -> None:
    for index, (run, _) in enumerate(members):
        checkpoints, copy = Checkpoints(run), member_folder(folder, index)
        step = checkpoints.best_step()
        shutil.copytree(checkpoints.path(step), Checkpoints(copy).path(step))
        for file in (*(run / name for name in (*_IDENTITY, "result.json")), checkpoints.refit_path(step)):
            if file.exists():
                shutil.copy(file, copy / file.relative_to(run))
        for file in run.glob("*.safetensors"):  # which rows were held out, and any frozen weights
            shutil.copy(file, copy)
    for name in _IDENTITY:
        if (members[0][0] / name).exists():
            shutil.copy(members[0][0] / name, folder)
    listed = [{"run": _name(run), "weight": weight} for run, weight in members]
    disk.write_json(folder / ENSEMBLE_FILE, {"format": FORMAT, "members": listed})


def _name(run: Path) -> str:
    """As it was typed or, of a whole path, the end, which does not tell where the user keeps things."""
    return str(Path(*run.parts[-3:]) if run.is_absolute() else run)


def _evaluate(folder: Path, overrides: Sequence[Override]) -> Result:
    ensemble = load_ensemble(folder, "best", overrides, None)
    data, result = ensemble.training_data(), Result(folder, "finished", baseline_name=ensemble.task.trivial_name)
    evaluator = ensemble.evaluator(data)
    with ensemble.tuned():
        if evaluator.loader.validation_splits:
            result.metrics = evaluator.validate()
        if "test" in data.splits:
            result.baseline, tested = evaluator.score_beside_baseline("test")
            result.metrics |= tested
    return result


def _names(candidates: list[Candidate]) -> str:
    return abridge((candidate[0].path for candidate in candidates), 4)
