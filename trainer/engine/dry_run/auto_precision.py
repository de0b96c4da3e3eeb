"""`runner.precision=auto` on a CPU: bf16 where the processor, the task and the model's shapes all speak for it.

The rule uses no timing, and reads the batch of all replicas, so the same run makes the same choice every time.
"""

import math

import torch
from torch import Tensor

from trainer import torch_internals
from trainer.config.component import is_our_class
from trainer.config.settings import Config
from trainer.data.batch import Batch, leaves
from trainer.engine.dry_run.dry_run import DryRunner
from trainer.engine.objective import Objective
from trainer.runner.norms import tolerating_one_sample
from trainer.seeding import seed_everything
from trainer.tasks.classification import Classification
from trainer.tasks.multi_label import MultiLabel

_LEAST_PRODUCTS = 60e6  # multiplications in a step's forward pass
_LEAST_PRODUCTS_PER_VALUE = 32  # or else casting the values takes as long as the faster products save
_LEAST_AGREEMENT = 0.8  # the cosine between the gradients in fp32 and in bf16


def has_bf16() -> bool:
    cpu = torch_internals.cpu_capabilities()
    return bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))


def settle_precision(dry_runner: DryRunner, is_resumed: bool) -> str | None:
    """Set the runner's precision, and return what to tell the user if it has changed."""
    config, runner = dry_runner.config, dry_runner.objective.runner
    if config.runner.precision != "auto" or runner.device.type != "cpu":
        return None
    if runner.choices.precision == "bf16" and not has_bf16():
        runner.set_precision("fp32")
        return "This processor has no bf16 instructions, so the run goes on in fp32."
    if is_resumed or not (
        has_bf16() and _suits(dry_runner.objective, config) and _pays(dry_runner, config.data.batch_size)
    ):
        return None
    if not _keeps_inputs_apart(dry_runner.samples) or not _agrees_with_fp32(dry_runner):
        runner.set_precision("fp32")
        return "The model or its inputs would be unsound in bf16, so it trains in fp32."
    return "Training in bf16, which is faster for this model on this processor. For fp32, set runner.precision=fp32."


def _suits(objective: Objective, config: Config) -> bool:
    """Our own classification and language modelling do, but not on a table, whose numbers need their digits."""
    task = objective.task
    is_ours = is_our_class(task) and isinstance(task, Classification | MultiLabel)
    return is_ours and not task.schema.input.columns and config.optim.component.name != "LBFGS"


def _pays(dry_runner: DryRunner, batch_size: int) -> bool:
    scale = batch_size / dry_runner.result.batch.size
    layers = [layer for layer in dry_runner.result.layers if layer.products]
    products = scale * sum(layer.products for layer in layers)
    values = sum(scale * layer.activations + layer.parameters for layer in layers)
    return products >= max(_LEAST_PRODUCTS, _LEAST_PRODUCTS_PER_VALUE * values)


def _keeps_inputs_apart(samples: Batch) -> bool:
    """Whether rounding leaves the differences between samples, as it does not for unscaled years or coordinates."""
    for values in leaves(samples.input):
        if isinstance(values, Tensor) and values.is_floating_point() and values.ndim > 1 and not values.is_sparse:
            rows = values.flatten(0, -2)
            spread, error = rows.amax(0) - rows.amin(0), (rows - rows.bfloat16()).abs().amax(0)
            if bool(((spread > 0) & (error > spread / 20)).any()):
                return False
    return True


def _agrees_with_fp32(dry_runner: DryRunner) -> bool:
    """Whether the trial batches run in bf16, to about the same loss and gradient. Leaves the runner in bf16."""
    objective = dry_runner.objective

    def loss_and_gradients(precision: str) -> tuple[float, list[Tensor]]:
        objective.runner.set_precision(precision)
        dry_runner.modes.train()
        seed_everything(0)
        batch = dry_runner.batches["train"].map(Tensor.clone)
        with tolerating_one_sample(objective):
            loss = torch.stack([term.total for term in objective(batch).values()]).sum()
        trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        return loss.item(), [
            gradient.flatten() for gradient in torch.autograd.grad(loss, trained, materialize_grads=True)
        ]

    try:
        exact_loss, exact = loss_and_gradients("fp32")
        rounded_loss, rounded = loss_and_gradients("bf16")
        dry_runner.try_evaluations()
        overlap = sum(float(one @ other) for one, other in zip(exact, rounded, strict=True))
    except Exception:
        return False
    lengths = float(torch.nn.utils.get_total_norm(exact) * torch.nn.utils.get_total_norm(rounded))
    return math.isclose(exact_loss, rounded_loss, rel_tol=0.05) and overlap >= _LEAST_AGREEMENT * lengths
