"""Padded batches that run as groups of like length."""

import pytest
import torch
from harness import assert_close_runs
from samples import write_csv

from trainer.data.batch import Padded
from trainer.engine.shortcuts.length_groups import _forward_in_groups
from trainer.models.recurrent import Recurrent
from trainer.models.transformer import Transformer
from trainer.schema import Field, Schema

LENGTHS = (3, 250, 9, 1, 90, 4, 95, 7, 240, 2)
SCHEMA = Schema({"input": Field(("length",), (None,), "int64", vocab_size=20)}, Field((), (), "int64", classes=(0, 1)))


@pytest.mark.parametrize(
    "make_model", [lambda: Transformer(SCHEMA, 2, 16, 1), lambda: Recurrent(SCHEMA, 2, width=8, bidirectional=True)]
)
def test_each_sample_gives_what_it_gives_alone_and_little_is_padded(monkeypatch, make_model):
    torch.manual_seed(0)
    model, samples, shapes = make_model(), [torch.randint(20, (length,)) for length in LENGTHS], []
    alone, embed = torch.cat([model(sample[None]) for sample in samples]), model.embed.forward
    monkeypatch.setattr(model.embed, "forward", lambda tokens: shapes.append(tokens.shape) or embed(tokens))
    torch.testing.assert_close(_forward_in_groups(model, *Padded.of(samples)), alone)
    assert shapes == [(6, 9), (2, 95), (2, 250)]


def test_a_run_in_groups_is_close_to_one_that_takes_a_sample_at_a_time(cli):
    rows = [("ab"[length % 2] * length, length % 2) for length in LENGTHS * 2]
    write_csv("texts.csv", rows, ["text", "label"])
    keys = "data=text data.path=texts.csv data.target=label data.tokenizer=char model=transformer model.width=16"
    keys += " model.depth=1 optim=sgd optim.lr=0.1 train.steps=3"
    assert_close_runs(cli.fit("groups", keys), cli.fit("alone", keys, "train.micro_batch_size=1"))
