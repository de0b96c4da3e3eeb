"""Build the model and the task, for training or for a run that is opened later."""

from typing import Any

import torch
from torch import nn

from trainer.config import build as components
from trainer.config.component import is_our_class
from trainer.config.settings import Config, ModelConfig
from trainer.engine.objective import LossTraits, Objective
from trainer.engine.setup import warm_start
from trainer.engine.setup.fine_tuning import set_base_is_pinned
from trainer.models.adapters import add_adapters
from trainer.models.pretrained import Pin
from trainer.optim.fused import make_dense
from trainer.runner.runner import Runner
from trainer.schema import Schema
from trainer.seeding import derive, seed_everything
from trainer.tasks.auto import build_task
from trainer.tasks.language_model import LanguageModel, suited_to
from trainer.tasks.task import overrides


def build_objective(
    config: Config,
    schema: Schema,
    runner: Runner,
    traits: LossTraits,
    model: nn.Module | None = None,
    pin: dict[str, Any] | None = None,
    is_new_run: bool = False,
) -> Objective:
    """The task and, unless one is given, the model, on the runner's device. `pin` is a checkpoint's."""
    seed_everything(derive(config.seed, "task"))
    task = build_task(config.task, schema)
    if model is None:
        seed_everything(config.seed)
        model = _build_model(config.model, task.model_sizes(schema) | ({"pin": Pin(**pin)} if pin else {}))
        if config.lora.rank:
            add_adapters(model, config.lora, trains_output_layer=not isinstance(task, LanguageModel))
            set_base_is_pinned(model, not pin or pin["needs_weights"])
        # A task may copy the model in `bind`, as a reference or a teacher. It may also add to the model, which is why
        # `build` loads the weights afterwards in any case.
        may_copy_model = overrides(task, "bind") and not is_our_class(task)
        if may_copy_model and is_new_run and config.model.weights and not has_lazy_layers(model):
            warm_start.load_weights(model, config.model.weights, schema)
    task = suited_to(model, task, config.task)
    task.bind(schema, config.task, model)
    objective = Objective(model, task, runner, traits).to(runner.device)
    _suit_to_optimizers(objective)
    return objective.double() if runner.dtype == torch.float64 else objective


def _build_model(config: ModelConfig, sizes: dict[str, object]) -> nn.Module:
    built = components.build(config.component, offered=sizes)
    return components.expect(config.component, built, nn.Module, "an nn.Module")


def _suit_to_optimizers(objective: Objective) -> None:
    """Give the same weights and gradients the form that every optimizer and reduction takes."""
    for module in objective.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False
    for parameter in objective.parameters():
        if not nn.parameter.is_lazy(parameter):
            make_dense(parameter)


def has_lazy_layers(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, module.parameters()))
