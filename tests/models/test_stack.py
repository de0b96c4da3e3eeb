"""The stack that `config=table` trains on a small regression."""

import numpy as np
import torch
from samples import write_csv

from trainer.models.stack import STYLES, Stack
from trainer.schema import Field

TABLE = "config=table data.path=t.csv data.target=y"


def write_table(inputs):
    write_csv("t.csv", np.c_[inputs, np.sin(3 * inputs[:, 0]) * inputs[:, 1]].tolist(), ["a", "b", "y"])


def test_a_row_trains_either_a_group_or_its_blend_and_every_group_has_rows_of_its_own():
    torch.manual_seed(0)
    field = Field(("features",), (3,), "float32", columns=("a", "b"), bins=((-1.0, 0.0, 1.0), ()))
    stack, kept_from = Stack(field, 1, width=8, depth=1, groups=3, dropout=0, is_classifier=False), []
    for row in torch.randn(60, 1, 3):
        stack.zero_grad()
        stack(row).outputs.sum().backward()
        untrained = (stack.layers[-1].bias.grad.view(3, len(STYLES)) == 0).all(1).nonzero().flatten().tolist()
        assert len(untrained) == bool(stack.blend.grad.any())
        kept_from += untrained
    assert set(kept_from) == {0, 1, 2} and 15 < len(kept_from) < 45


def test_the_stack_is_chosen_where_it_suits_and_follows_its_weights(cli):
    inputs = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    write_table(inputs)
    run = cli.fit("run", TABLE, "model.width=16")
    assert run.record["derived"]["model.stacked"] and run.metrics["test/r2"] > 0.97
    cli.fit("again", TABLE, "model.width=16 model.weights=run train.steps=1")
    assert "Loaded" in cli.jobs[-1].out and "New:" not in cli.jobs[-1].out
    assert "model.stacked" not in cli.fit("brief", TABLE, "train.stop_at=1 train.epochs=2").record["derived"]
    write_table(inputs.round(0) + 0.25)
    assert "model.stacked" not in cli.fit("copies", TABLE, "train.stop_at=1 task=regression").record["derived"]
