"""While a backbone is frozen and its input is not augmented, its features are computed once, and only the head runs."""

import hashlib
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.component import is_our_class
from trainer.config.imports import user_module_digests
from trainer.config.saved import to_values
from trainer.config.secret import named_values
from trainer.config.settings import Config
from trainer.data import cache
from trainer.data.batch import Batch
from trainer.data.loading.gathered import ArraySplit, GatheredSplit
from trainer.data.source import Epoch, Step
from trainer.engine.events import Observer
from trainer.engine.inference_loop import infer
from trainer.engine.loader import Loader
from trainer.engine.objective import Objective
from trainer.engine.snapshot import Snapshot
from trainer.optim.groups import is_frozen
from trainer.runner.group import Group
from trainer.schema import Field
from trainer.store import trust
from trainer.tasks.classification import Classification
from trainer.tasks.multi_label import MultiLabel
from trainer.tasks.regression import Regression
from trainer.torch_internals import has_hooks

_MOST_FEATURES = 32_768


class _Head(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, features: Tensor, **masks: Tensor) -> Any:
        return self.layers(features)


class _FeatureSplit(ArraySplit):
    def steps(self, epoch: Epoch) -> Generator[Step, None, None]:
        features = {"input": Field((), (), "float32")}
        return super().steps(replace(epoch, schema=replace(epoch.schema, inputs=features)))


def use_frozen_features(config: Config, objective: Objective, loader: Loader, observer: Observer) -> Loader:
    """Where that provably computes the same, make the objective call the head, and return a loader of features."""
    splits, target = loader.data.splits, loader.data.schema.target
    has_fixed_input = (
        all(isinstance(split, GatheredSplit) for split in splits.values()) and not splits["train"].augments
    )
    has_plain_loss = type(objective.task) in (Classification, MultiLabel, Regression) and not config.data.weights
    # A callback or a hook could unfreeze the backbone, or wait for it to be called.
    is_watched = config.callbacks or any(map(has_hooks, objective.model.modules()))
    if not has_fixed_input or not has_plain_loss or is_watched or not target or len(target.shape) > 1:
        return loader
    parts = _backbone_and_head(objective.model)
    if not parts or not _gives_fixed_features(objective, loader.first_batch("train", 3), *parts):
        return loader
    observer.notice("The backbone is frozen and the input is not augmented, so its features are computed once.")
    features = {name: _features(config, objective, loader, parts[0], name, observer) for name in splits}
    objective.call_instead(_Head(parts[1]))
    return replace(loader, data=replace(loader.data, splits=dict(features)))


def _backbone_and_head(model: nn.Module) -> tuple[nn.Module, nn.Module] | None:
    """For a model that is `head(backbone(x))`, or a Sequential that begins with frozen layers."""
    children = dict(model.named_children())
    if children.keys() == {"backbone", "head"} and is_frozen(children["backbone"]) and _only_joins(model):
        return children["backbone"], children["head"]
    if type(model) is nn.Sequential:
        # Layers without parameters count only up to the last frozen one, and only if training does not change them.
        fixed = takewhile(lambda layer: is_frozen(layer) or _is_plain_function(layer), model)
        if count := max((index + 1 for index, layer in enumerate(fixed) if is_frozen(layer)), default=0):
            return model[:count], model[count:]
    return None


def _only_joins(model: nn.Module) -> bool:
    """Whether `forward` is `self.head(self.backbone(x))`, however it is spelt. No sample of inputs could show that."""
    if is_our_class(model):
        return True
    names = getattr(getattr(model.forward, "__code__", None), "co_names", ())
    if set(names) != {"backbone", "head"}:  # it reads something else, which may change
        return False
    from torch import fx

    class Shallow(fx.Tracer):
        def is_leaf_module(self, module: nn.Module, name: str) -> bool:
            return True

    try:
        given, backbone, head, returned = Shallow().trace(model).nodes
    except Exception:  # it has further steps, or branches on its input
        return False
    calls = [(node.target, node.args, node.kwargs) for node in (backbone, head, returned)]
    return calls == [("backbone", (given,), {}), ("head", (backbone,), {}), ("output", (head,), {})]


def _is_plain_function(layer: nn.Module) -> bool:
    """Whether it is one of torch's layers that has no tensors, and does the same in either mode."""
    parts = list(layer.modules())
    is_random = any("Drop" in type(part).__name__ or isinstance(part, nn.RReLU) for part in parts)
    is_torch = all(type(part).__module__.startswith("torch.") for part in parts)
    return is_torch and not is_random and not [*layer.parameters(), *layer.buffers()]


@torch.no_grad()
def _gives_fixed_features(objective: Objective, batch: Batch, backbone: nn.Module, head: nn.Module) -> bool:
    """Whether a sample's features are the same on every call and in any company, and are all that the head needs."""
    task, snapshot = objective.task, Snapshot(objective)
    objective.eval()
    try:
        whole = task.forward(objective.model, batch.map(Tensor.clone))
        features, again = (task.forward(backbone, batch.map(Tensor.clone)) for _ in range(2))
        alone = task.forward(backbone, batch.rows(0, 1))
        is_fixed = torch.equal(features, again) and torch.allclose(features[:1], alone, rtol=1e-3, atol=1e-4)
        return is_fixed and features[0].numel() <= _MOST_FEATURES and torch.equal(whole, head(features))
    except Exception:
        return False
    finally:
        snapshot.restore()


def _features(
    config: Config, objective: Objective, loader: Loader, backbone: nn.Module, split: str, observer: Observer
) -> ArraySplit:
    runner, data = loader.runner, loader.data

    def compute(batch: Batch) -> tuple[Tensor, Tensor]:
        with runner.autocast():
            return objective.task.forward(backbone, batch).to(runner.dtype), batch.target

    def write(writer: cache.Writer) -> None:
        with closing(loader.steps(split, replicas=Group(), batch_size=16)) as steps:
            for parts in infer(objective, (step.batch for step in steps), compute, None):
                for features, target in parts:
                    writer.append("features", features.numpy(force=True))
                    writer.append("target", target.numpy(force=True))
                observer.preparing(f"Computing {split} features", writer.length("target"), data.splits[split].size)

    content = hashlib.sha256()
    for tensor in (*backbone.parameters(), *backbone.buffers()):
        content.update(tensor.detach().to_dense().reshape(-1).view(torch.uint8).numpy(force=True).data)
    values = to_values(config)
    reading = {key: value for key, value in values["data"].items() if key not in ("batch_size", "workers")}
    arithmetic = [runner.choices.precision, runner.choices.threads, runner.device.type]
    options = [split, reading, values["model"], config.seed, *arithmetic]
    content.update(repr([data.fingerprints, data.schema, user_module_digests(config.run.code)]).encode())
    content.update(repr(trust.secret_digests(named_values(config.secrets))).encode())  # `values` leaves them out
    entry = cache.cached(f"{split} features of {config.run.name}", options, content.hexdigest(), write)
    return _FeatureSplit({"input": entry.arrays["features"]}, entry.arrays["target"])
