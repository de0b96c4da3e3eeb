"""The independent answer for project/methods.py: a loop as anyone would write it."""

import torch
from torch.nn import functional as F

STEPS = 8
OWN = (
    f"data=custom data.train._target_=methods.classes model._target_=methods.Net data.batch_size=32 train.steps={STEPS}"
)
SGD = f"{OWN} optim=sgd optim.lr=0.1 train.log_every=1"
VECTORS = "data.train._target_=methods.vectors"
VAL = "data.val={_target_:methods.classes,size:13,seed:5}"
CUTS = ["", "train.micro_batch_size=5", "runner.replicas=3 train.micro_batch_size=4"]


def by_hand(model, dataset, loss=F.cross_entropy, also=(), optimizer=None, after_step=lambda step, optimizer: None):
    """Train the model in place, and return each step's loss."""
    x, y = dataset.tensors
    optimizer, losses = optimizer or torch.optim.SGD([*model.parameters(), *also], lr=0.1), []
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        optimizer.step()
        after_step(step, optimizer)
        losses.append(value.item())
    return losses


def assert_trained_as(run, model, part="model"):
    saved = run.weights(part=part)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(saved[name], parameter.detach(), rtol=1e-4, atol=2e-5)
