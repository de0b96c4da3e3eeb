"""Layers from YAML, the model families, and every packaged config."""

from importlib import import_module

import numpy as np
import pytest
import torch
from harness import ROOT
from samples import people, write_csv, write_images, write_series
from torch import nn

from trainer.models.recurrent import Recurrent
from trainer.models.transformer import Transformer
from trainer.schema import Field, Schema

SHAPES = {"vector": (6,), "1d": (4, 8), "2d": (4, 6, 6), "3d": (2, 4, 4, 4), "steps": (5, 8)}
LAYERS = [
    ("vector", "{Linear: 8}, {Bilinear: 5}, BatchNorm1d, LayerNorm, RMSNorm, {Dropout: 0.1}, {dropout: {p: 0.1}}"),
    ("vector", "{Linear: 8}, GLU, RReLU, PReLU, GELU, SiLU, Mish, ELU, Softplus, Hardswish, relu, {leaky_relu: 0.2}"),
    ("1d", "{Conv1d: [6, 3]}, InstanceNorm1d, {ConvTranspose1d: [4, 2]}, {MaxPool1d: 2}, Dropout1d"),
    (
        "2d",
        "{Conv2d: {out_channels: 8, kernel_size: 3, padding: same, groups: in_channels}}, BatchNorm2d, {GroupNorm: 2}",
    ),
    ("2d", "{ConvTranspose2d: [8, 2]}, {PixelShuffle: 2}, {Upsample: {scale_factor: 2}}, {AdaptiveAvgPool2d: 2}"),
    ("2d", "{Conv2d: [2, 1]}, {interpolate: {scale_factor: 2}}, {avg_pool2d: {kernel_size: 2}}, {max_pool2d: 2}"),
    ("2d", "{repeat: {times: 2, layers: [{Conv2d: [5, 1]}, {residual: [{Conv2d: [5, 1]}, ReLU]}]}}"),
    ("3d", "{Conv3d: [3, 2]}, BatchNorm3d, {ConvTranspose3d: [2, 2]}, {AvgPool3d: 2}"),
    ("steps", "{RNN: {hidden_size: 4, nonlinearity: relu}}, {GRU: 4}, {LSTM: {hidden_size: 4, bidirectional: true}}"),
    ("steps", "{residual: [{MultiheadAttention: 2}]}, {TransformerEncoderLayer: {nhead: 2, dim_feedforward: 8}}"),
    ("steps", "{TransformerDecoderLayer: {nhead: 2, dim_feedforward: 8}}, {select: {dim: 1, index: -1}}"),
    ("tokens", "{Embedding: 4}, {mean: {dim: 1}}"),
    ("tokens", "{EmbeddingBag: 4}"),
]


def write_sequential(kind, layers):
    generator = np.random.default_rng(0)
    x = generator.integers(0, 9, (30, 5)) if kind == "tokens" else generator.normal(size=(30, *SHAPES[kind]))
    np.savez("x.npz", x=x, y=np.arange(30) % 3)
    with open("c.yaml", "w") as file:
        file.write(f"defaults: [model: sequential]\ndata: {{path: x.npz}}\nmodel:\n  layers: [{layers}]\n")


@pytest.mark.parametrize(("kind", "layers"), LAYERS)
def test_a_step_goes_through_each_family_of_layers(cli, kind, layers):
    write_sequential(kind, f"{layers}, Flatten, Linear")
    run = cli.fit("run", "config=c.yaml train.steps=2 checkpoint.every_steps=1")
    before, after = run.weights(0), run.weights(1)
    assert [name for name in before if "weight" in name and torch.equal(before[name], after[name])] == []


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("Flatten, Linaer", "model.layers.1: torch has no layer 'Linaer'. Did you mean Linear?"),
        ("{Linear: {out_feature: 3}}", "out_features?"),
        ("{Conv2d: [4, 9]}", "model.layers.0"),
        ("{residual: [{Linear: 2}]}", "[2, 4, 6, 6] into [2, 4, 6, 2]"),
        ("{repeat: {times: 1000000000, layers: [ReLU]}}", "limit"),
        ("Flatten, Linear, Softmax", "softmax"),
        ("load", "no layer"),
    ],
)
def test_layers_that_cannot_work_are_refused_by_place(cli, layers, expected):
    write_sequential("2d", layers)
    assert expected in cli.refused("fit config=c.yaml")


TOKENS = Field(("length",), (None,), "int64", vocab_size=9)
LABEL = Field((), (), "int64", (0, 1, 2))


@pytest.mark.parametrize(
    "make",
    [
        *(lambda s, p=p: Transformer(s, 3, 16, 2, 2, positions=p) for p in ("rotary", "learned", "sinusoidal")),
        *(
            lambda s, c=c: Recurrent(s, 3, c, 8, 2, bidirectional=True, learned_state=True)
            for c in ("lstm", "gru", "rnn")
        ),
    ],
)
def test_padding_does_not_change_a_sequences_output_but_order_does(make):
    torch.manual_seed(0)
    model, tokens = make(Schema({"input": TOKENS}, LABEL)).eval(), torch.tensor([[1, 2, 3, 7, 7], [4, 5, 6, 7, 8]])
    together = model(tokens, torch.arange(5) < torch.tensor([[3], [5]]))
    torch.testing.assert_close(together[:1], model(tokens[:1, :3]))
    assert not torch.allclose(together[1:], model(tokens[1:].flip(1)), atol=1e-5)


def test_the_recurrent_model_equals_torchs_own_bidirectional_stack():
    model, reference = (
        Recurrent(Schema({"input": TOKENS}, LABEL), 3, "lstm", 8, 2, True),
        nn.LSTM(8, 8, 2, True, True, 0, True),
    )
    for depth, layer in enumerate(model.layers):
        for direction, suffix in zip(layer, ("", "_reverse"), strict=True):
            for name, value in direction.cell.named_parameters():
                getattr(reference, f"{name[:-1]}{depth}{suffix}").data = value.data
    tokens = torch.randint(9, (2, 5))
    torch.testing.assert_close(
        model(tokens), model.head(torch.cat(list(reference(model.embed(tokens))[1][0][-2:]), dim=1))
    )


@pytest.mark.parametrize("positions", ["rotary", "learned", "sinusoidal"])
def test_the_language_model_is_causal_and_its_cache_changes_nothing(positions):
    model, tokens, cache = (
        Transformer(Schema({"input": TOKENS}, TOKENS), 9, 16, 2, 2, positions),
        torch.randint(9, (2, 7)),
        [],
    )
    pieces = [model(piece, cache=cache) for piece in tokens.split([3, 1, 2, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(tokens))


NEEDS = {
    "table": "data.path=t.csv data.target=outcome",
    "images": "data.path=pictures",
    "text": "data.path=t.csv",
    "series": "data.path=s.csv",
    "mnist_distill": "task.teacher=teacher",
    "finetune_images": "data.path=pictures model.name=tiny_images",
    "finetune_chat": "data.path=t.csv data.prompt=note data.target=outcome model.name=tiny_chat",
    "finetune_text": "data.path=t.csv data.target=outcome model.name=tiny_text",
}


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("configs/*.yaml"))])
def test_every_packaged_config_takes_a_few_steps(cli, name, request):
    write_csv("t.csv", people())
    write_images("pictures")
    write_series("s.csv")
    if name == "mnist_distill":
        cli.fit("teacher", "config=mnist_mlp train.steps=2")
    if name.startswith("finetune"):
        request.getfixturevalue("tiny_pretrained")
        import_module("tiny_language_models").make_model("tiny_chat")
    options = NEEDS.get(name, "") + " data.target=outcome" * (name == "text")
    run = cli.fit("run", f"config={name} train.steps=3", options)
    assert run.result["status"] == "finished" and np.isfinite(run.metrics["val/loss"])
