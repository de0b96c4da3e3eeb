"""Fit what the training loop does not train of a `Blend`: its trees, its kernel, and each part's share."""

import copy
import math
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from trainer.config.settings import Config
from trainer.data.batch import concatenate
from trainer.engine.callbacks import Callback, Run
from trainer.engine.loader import Loader
from trainer.errors import Refused
from trainer.models.blend.fitting import minimise
from trainer.models.blend.kernel import fit_kernel
from trainer.models.blend.likelihood import TrainingRows
from trainer.models.blend.model import Blend
from trainer.models.blend.trees import fit_trees
from trainer.optim.scheduler import Length
from trainer.runner.group import Group
from trainer.seeding import derive
from trainer.shards import whole_tensor

_REVIEWS = 12
_ROWS_AT_ONCE = 512
_MOST_VALUES = 200_000_000  # in the training rows' vectors, which are all held in memory
_EQUAL_SHARES_PRIOR, _CONFIDENCE_PRIOR = 8, 32  # the deviance that a logarithm of 1 costs
_TASKS = ("Auto", "Classification", "Regression")


def why_no_blend(config: Config) -> str | None:
    """The setting that rules a blend out, if there is one."""
    if config.task.loss or not config.task.component.is_ours or config.task.component.name not in _TASKS:
        return "its trees and kernel fit only the default loss of classification or regression"
    if config.train.ema:
        return "it keeps each network's best weights, in place of train.ema"
    return "it has no layers for lora to adapt" if config.lora.rank else None


class Blending(Callback):
    """Fits the trees and the kernel before the first step, and then reviews the networks now and then.

    It reads only training rows, and judges each part by those that it left out. Each replica does it all, on the CPU.
    """

    def __init__(self, model: Blend, config: Config, loader: Loader, length: Length) -> None:
        if reason := why_no_blend(config):
            raise Refused(f"model=blend does not suit this run: {reason}. Use model=tabm.")
        if (loader.data.splits["train"].size or 0) * (loader.data.schema.input.numel or 0) > _MOST_VALUES:
            raise Refused("model=blend reads all the training rows at once, and they are too many. Use model=tabm.")
        self.model, self.seed = model, config.seed
        self.rows = _training_rows(model, loader)
        self.candidates = copy.deepcopy(model.best_networks).to("cpu", torch.float32).eval()
        steps_per_epoch = loader.data.splits["train"].steps_per_epoch(config.data.batch_size)
        assert length.steps and steps_per_epoch
        self.last_step, self.evaluation_period = length.steps, config.train.eval_every or steps_per_epoch
        # Most come early, since on a noisy table the networks are soon at their best.
        self.review_steps = {math.ceil(length.steps * (number / _REVIEWS) ** 2) for number in range(_REVIEWS)}
        self.held_out = torch.empty(0)  # [part, row, score], with the parts in the order of the model's shares
        self.least_losses = torch.full((model.members,), math.inf)

    def on_start(self, run: Run) -> None:
        if len(self.held_out):  # the run is resumed
            return
        model, generator = self.model, torch.Generator().manual_seed(derive(self.seed, "blend"))
        trees = fit_trees(self.rows, model.numbers, model.likelihood, generator)
        kernel = fit_kernel(self.rows, model.numbers, model.likelihood, generator)
        model.trees.load_state_dict(trees.state)
        model.kernel.load_state_dict(kernel.state)
        self.held_out = torch.stack([torch.zeros_like(trees.held_out), trees.held_out, kernel.held_out])
        self._keep_best_networks()
        self._fit_shares()

    def after_step(self, run: Run) -> None:
        is_scored = run.step % self.evaluation_period == 0 or run.step == self.last_step
        if is_scored or run.step in self.review_steps:
            self._keep_best_networks()
        if is_scored:
            self._fit_shares()

    def state_dict(self) -> dict[str, Any]:
        return {"held_out": self.held_out, "least_losses": self.least_losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.held_out, self.least_losses = state["held_out"], state["least_losses"]

    @torch.no_grad()
    def _keep_best_networks(self) -> None:
        """Keep each network that does better than ever on the rows that it leaves out."""
        model, rows = self.model, self.rows
        weights = {name: whole_tensor(tensor) for name, tensor in model.networks.state_dict().items()}
        self.candidates.load_state_dict(weights)
        folds = model.folds(rows.vectors)
        outputs = torch.cat([self.candidates(vectors) for vectors in rows.vectors.split(_ROWS_AT_ONCE)], 1)
        scores = model.by_score(outputs)[folds, torch.arange(len(folds)), :, 0].float()
        deviances = model.likelihood.deviances(scores, rows.targets) * rows.weights
        losses = torch.zeros(model.members).index_add(0, folds, deviances)
        is_better = losses <= self.least_losses  # a member that leaves out no row has no loss, and keeps its latest
        self.least_losses[is_better] = losses[is_better]
        self.held_out[0, is_better[folds]] = scores[is_better[folds]]
        for name, best in model.best_networks.state_dict().items():
            best[is_better] = weights[name][is_better]

    def _fit_shares(self) -> None:
        """Weigh the parts by their held-out scores. For classes their sum is free, which calibrates the blend."""
        likelihood = self.model.likelihood
        logs, log_confidence = torch.zeros(len(self.held_out)), torch.zeros(())

        def shares() -> Tensor:
            return logs.softmax(0) * (log_confidence.exp() if likelihood.has_classes else 1)

        def loss() -> Tensor:
            prior = _EQUAL_SHARES_PRIOR * logs.square().sum() + _CONFIDENCE_PRIOR * log_confidence.square()
            return likelihood.misfit(torch.tensordot(shares(), self.held_out, dims=1), self.rows) + prior

        minimise(loss, [logs, log_confidence], steps=50, rate=0.25)
        self.model.shares.copy_(shares())


def _training_rows(model: Blend, loader: Loader) -> TrainingRows:
    alone: Any = {"replicas": Group(), "workers": 0, "device": torch.device("cpu"), "dtype": torch.float32}
    with closing(loader.steps("train", batch_size=4_096, **alone)) as steps:
        batches = [(step.batch.input, step.batch.target, step.batch.weight) for step in steps]
    vectors, targets, weights = concatenate(batches)
    weights = torch.ones(len(vectors)) if weights is None else weights
    if not targets.is_floating_point():
        counts = targets != model.likelihood.target.ignore_index
        vectors, targets, weights = vectors[counts], targets[counts], weights[counts]
    return TrainingRows(vectors, model.likelihood.encode(targets), weights / weights.mean())
