"""While a backbone is frozen and its input is not augmented, its features are computed once, and only the head runs."""

import hashlib
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config.imports import user_module_digests
from trainer.config.saved import to_values
from trainer.data import cache
from trainer.data.loading.gathered import ArraySplit, GatheredSplit
from trainer.data.source import Epoch, Step
from trainer.engine.build import Assembly
from trainer.engine.events import Observer
from trainer.optim.groups import frozen_modules
from trainer.runner.group import Group
from trainer.schema import Field
from trainer.tasks.classification import Classification
from trainer.tasks.multi_label import MultiLabel
from trainer.tasks.regression import Regression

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


def use_frozen_features(assembly: Assembly, observer: Observer) -> None:
    """For a model that is `head(backbone(x))`, or a Sequential that begins with frozen layers."""
    splits, parts = assembly.data.splits, _parts(assembly.model)
    is_fixed = all(isinstance(split, GatheredSplit) for split in splits.values()) and not splits["train"].augments
    target = assembly.data.schema.target
    has_plain_target = target and len(target.shape) < 2
    if parts and is_fixed and has_plain_target and type(assembly.task) in (Classification, MultiLabel, Regression):
        assembly.model.eval()
        if _agrees(assembly, *parts):
            observer.notice("The backbone is frozen and the input is not augmented, so its features are computed once.")
            assembly.data.splits = {name: _compute(assembly, parts[0], name, observer) for name in splits}
            assembly.called = _Head(parts[1])


def _parts(model: nn.Module) -> tuple[nn.Module, nn.Module] | None:
    frozen, children = frozen_modules(model), dict(model.named_children())
    if children.keys() == {"backbone", "head"} and children["backbone"] in frozen:
        return children["backbone"], children["head"]
    if type(model) is nn.Sequential:
        # Layers without parameters count only up to the last frozen one, and only if training does not change them.
        fixed = takewhile(lambda layer: layer in frozen or not (list(layer.parameters()) or _is_random(layer)), model)
        if count := max((index + 1 for index, layer in enumerate(fixed) if layer in frozen), default=0):
            return model[:count], model[count:]
    return None


def _is_random(layer: nn.Module) -> bool:
    return (
        not type(layer).__module__.startswith("torch.")
        or any("Drop" in type(each).__name__ or isinstance(each, nn.RReLU) for each in layer.modules())
        or bool(list(layer.buffers()))
    )


@torch.no_grad()
def _agrees(assembly: Assembly, backbone: nn.Module, head: nn.Module) -> bool:
    """Whether the model, in training too, does nothing but join these parts."""
    with closing(assembly.steps("train", replicas=Group(), batch_size=2)) as steps:
        batch = assembly.runner.place(next(steps).batch)
    try:
        assembly.model.training = True  # itself alone, so that no layer's statistics move
        whole = assembly.task.forward(assembly.model, batch.map(Tensor.clone))
        features = assembly.task.forward(backbone, batch)
        return features[0].numel() <= _MOST_FEATURES and torch.equal(whole, head(features))
    except Exception:
        return False
    finally:
        assembly.model.training = False


@torch.no_grad()
def _compute(assembly: Assembly, backbone: nn.Module, split: str, observer: Observer) -> ArraySplit:
    config, runner, data = assembly.config, assembly.runner, assembly.data

    def decode(writer: cache.Writer) -> None:
        with closing(assembly.steps(split, replicas=Group(), batch_size=16)) as steps, runner.autocast():
            for step in steps:
                features = assembly.task.forward(backbone, runner.place(step.batch))
                writer.append("features", features.to(runner.dtype).numpy(force=True))
                writer.append("target", step.batch.target.numpy(force=True))
                observer.preparing(f"Computing {split} features", writer.length("target"), data.splits[split].size)

    content = hashlib.sha256()
    for tensor in backbone.state_dict().values():
        content.update(np.ascontiguousarray(tensor.numpy(force=True)).data)
    values = to_values(config)
    reading = {key: value for key, value in values["data"].items() if key not in ("batch_size", "workers")}
    arithmetic = [runner.choices.precision, runner.choices.threads, runner.device.type]
    options = [split, reading, values["model"], config.seed, *arithmetic]
    content.update(repr([data.fingerprints, data.schema, user_module_digests(config.run.code)]).encode())
    entry = cache.cached(f"{split} features of {config.run.name}", options, content.hexdigest(), decode)
    return _FeatureSplit({"input": entry.arrays["features"]}, entry.arrays["target"])
