"""A run's model with its preprocessing, ready to predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config.imports import expose_user_code
from trainer.config.overrides import Override
from trainer.config.settings import Config, RunnerConfig
from trainer.data.batch import Batch, Padded, concatenate, leaves, map_tensors
from trainer.data.resident import arrange, present
from trainer.data.samples import named_inputs
from trainer.data.streams import collate
from trainer.errors import Refused, abridge
from trainer.runner.choices import choose
from trainer.runner.group import Group
from trainer.runner.runner import Runner
from trainer.runs.checkpoints import Checkpoints
from trainer.runs.folder import RunFolder
from trainer.schema import Field, Schema
from trainer.tasks.task import Task
from trainer.training.assembly import Assembly, bind_task, build_model, load_data


@dataclass
class Trained:
    """Inputs are given as the training data held them: a row for each sample, in a dict or tuple if several."""

    config: Config
    schema: Schema
    model: nn.Module  # the bare module, in eval mode
    task: Task
    runner: Runner
    step: int

    def __call__(self, inputs: Any) -> Any:
        """The model's output, on the CPU."""
        whole = self.preprocess(inputs)
        share = self.runner.scatter(whole)
        outputs = []
        with torch.no_grad(), self.runner.autocast():
            for part in Batch(share, None, len(next(leaves(share)))).split(self.config.data.batch_size):
                outputs.append(map_tensors(Tensor.cpu, self.task.forward(self.model, self.runner.place(part))))
        return self.runner.gather(concatenate(outputs) if outputs else None)

    def predict(self, inputs: Any) -> Any:
        """For each sample, its class label or its value."""
        return self.task.predict(self(inputs))["prediction"]

    def with_data(self) -> Assembly:
        """This model beside the data that its config names."""
        data = replace(load_data(self.config, lambda text: None), schema=self.schema)
        return Assembly(self.config, self.runner, data, self.model, self.task)

    def preprocess(self, inputs: Any) -> Any:
        """The inputs as the bare module takes them."""
        given = (
            named_inputs(inputs) if self.schema.call != "single" or isinstance(inputs, Mapping) else {"input": inputs}
        )
        given = dict(zip(self.schema.inputs, given.values(), strict=False)) if self.schema.call == "single" else given
        if missing := [name for name in self.schema.inputs if name not in given]:
            raise Refused(f"The model also takes {abridge(missing)}.")
        return arrange([self._present(given[name], field) for name, field in self.schema.inputs.items()], self.schema)

    def _present(self, values: Any, field: Field) -> Any:
        if isinstance(values, list):
            values = collate(values)
        if isinstance(values, list):
            return values
        if isinstance(values, Padded):
            return Padded(self._present(values.values, field), values.mask)
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        if field.divisor != 1 and tensor.is_floating_point():
            raise Refused(f"The model was trained on uint8 images, which it scales itself, but got {tensor.dtype}.")
        if not field.is_variable:
            wanted = [size for size in field.shape if size != 1]
            if tensor.ndim == 0 or [size for size in tensor.shape[1:] if size != 1] != wanted:
                raise Refused(f"The input has shape {list(tensor.shape)}, but the model takes {field}.")
            tensor = tensor.reshape(len(tensor), *field.shape)  # type: ignore[arg-type]
        return present(tensor, field, self.runner.dtype)


def load(path: Path, checkpoint: int | str = "best", overrides: Sequence[Override] = ()) -> Trained:
    folder, checkpoints = RunFolder(path), Checkpoints(path)
    # The hardware that trained it may not be here.
    here = [Override("runner.device", "cpu"), Override("runner.replicas", 1), Override("runner.compile", False)]
    config = folder.open_config([*here, *overrides])
    if config.runner.precision != "fp64" and not any(each.key == "runner.precision" for each in overrides):
        config = replace(config, runner=replace(config.runner, precision=RunnerConfig().precision))
    expose_user_code(config)
    schema, runner = Schema.from_json(folder.record().schema), Runner(choose(config.runner), Group())
    with torch.random.fork_rng(devices=[]):
        model = build_model(config, schema, runner)
    step = pick_step(checkpoints, checkpoint)
    load_scored_weights(model, checkpoints, step)
    return Trained(config, schema, model.eval(), bind_task(config, schema, model, runner), runner, step)


def pick_step(checkpoints: Checkpoints, which: int | str) -> int:
    best, steps = checkpoints.best_step(), checkpoints.steps()
    step = {"best": best, "last": steps[-1]}.get(str(which), which)
    if step not in steps:
        raise Refused(f"checkpoint={which}: expected best, last or one of the steps kept: {abridge(steps)}.")
    return int(step)


def load_scored_weights(model: nn.Module, checkpoints: Checkpoints, step: int) -> None:
    """The weights that evaluation scored at this step: the averaged ones, if the run kept an average."""
    parts = checkpoints.load(step, weights_only=True)
    try:
        model.load_state_dict(parts["model"] | parts.get("ema", {}))
    except RuntimeError as error:
        raise Refused(f"{checkpoints.path(step)} does not fit the model as it is now built: {error}") from None
