"""Convolutions on the CPU run about twice as fast with the channels last in memory, for the same results."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.settings import Config
from trainer.data.batch import Batch, floats_as, map_tensors
from trainer.data.loading.gathered import arrange
from trainer.engine.objective import Objective
from trainer.engine.shortcuts.convolutions import speed_up_convolutions


def convert_weights(objective: Objective, config: Config) -> None:
    """Give the model the layout that it has in training, where a blank batch shows that it works."""
    model, task, runner = objective.model, objective.task, objective.runner
    fields = task.schema.inputs.values()
    if _has_convolutions(model) and all(field.dtype == "float32" and field.numel for field in fields):
        blank = arrange([torch.zeros(2, *filter(None, field.shape)) for field in fields], task.schema)
        batch = runner.place(Batch(floats_as(runner.dtype, blank), None, 2))
        with suppress(TypeError, RuntimeError):  # not every model can be copied
            copy = deepcopy(model)
            speed_up_convolutions(model, copy, lambda: task.forward(copy, batch), config)


def converting_images(objective: Objective) -> Callable[[Batch], Any]:
    """`objective.output`, for a model that is the caller's to look at and so keeps its weights as they are.

    A convolution follows the layout of its input, so the images are converted instead.
    """
    fields = objective.task.schema.inputs.values()
    takes_images = all(field.dims == ("channel", "height", "width") for field in fields)
    converts = takes_images and _has_convolutions(objective.model)

    def output(batch: Batch) -> Any:
        nonlocal converts
        if converts:
            try:
                converted = batch.map(lambda images: images.to(memory_format=torch.channels_last))
                return map_tensors(_in_usual_layout, objective.output(converted))
            except RuntimeError:  # a .view() in the model cannot take that layout
                converts = False
        return objective.output(batch)

    return output


def _in_usual_layout(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_sparse else tensor.contiguous()


def _has_convolutions(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in model.modules())
