"""`model=sequential` gives a sequence the same output and gradients in a padded batch as alone."""

import copy
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer import Padded
from trainer.models.sequential import Sequential
from trainer.schema import Field, Schema

SCHEMA = Schema({"input": Field(("length", "dim1"), (None, 4), "float32")}, None)
# Each takes and gives [batch, length, 4].
BLOCKS = [
    "Linear: 4, GELU",
    "LayerNorm",
    "LSTM: 4",
    "GRU: {hidden_size: 2, bidirectional: true}",
    "TransformerEncoderLayer: {nhead: 2, dim_feedforward: 4, dropout: 0.0}",
    "MultiheadAttention: 2",
    "Softmax: 1",
    "residual: [Linear: 4, softmax: 1]",
    "repeat: {times: 2, layers: [Linear: 4, relu]}",
    *(
        f"transpose: [1, 2], {layer}, transpose: [1, 2]"
        for layer in (
            "Conv1d: {out_channels: 4, kernel_size: 3, padding: same}",
            "Conv1d: {out_channels: 4, kernel_size: 3, padding: 2, stride: 2, dilation: 2}",
            "Conv1d: {out_channels: 4, kernel_size: 3, padding: 1, padding_mode: replicate}",
            "MaxPool1d: {kernel_size: 3, stride: 2, padding: 1}",
            "AvgPool1d: {kernel_size: 3, stride: 1, padding: 1}",
            "max_pool1d: {kernel_size: 2, ceil_mode: true}",
            "GroupNorm: 1",
        )
    ),
]
POOLS = ["mean: 1", "sum: {dim: 1}", "amax: 1", "select: [1, -1]", "select: [1, 0]", "mean: [[1, 2]], unsqueeze: 1"]
POOLS += [f"permute: [[0, 2, 1]], {pool}, Flatten" for pool in ("AdaptiveAvgPool1d: 1", "AdaptiveMaxPool1d: 1")]
POOLS += ["permute: [[0, 2, 1]], AdaptiveAvgPool1d: 2, Flatten"]


def build(layers):
    torch.manual_seed(0)
    return Sequential(SCHEMA, yaml.safe_load(f"[{layers}]"), out_features=2).double()


def gradients(model, output):
    return torch.autograd.grad(output.square().sum(), list(model.parameters()))


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(BLOCKS), max_size=3),
    st.sampled_from(POOLS),
    st.lists(st.integers(1, 9), min_size=3, max_size=3),
)
def test_padding_changes_neither_outputs_nor_gradients(blocks, pool, lengths):
    model = build(", ".join([*blocks, pool, "Linear"]))
    sequences = [torch.randn(length, 4, dtype=torch.float64) for length in lengths]
    values, mask = Padded.of([*sequences, torch.zeros(11, 4, dtype=torch.float64)])
    together = model(values[:3], mask[:3])
    alone = torch.cat([model(sequence[None]) for sequence in sequences])
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(gradients(model, together), gradients(model, alone))


def test_batch_norm_counts_real_steps_only():
    model = build("transpose: [1, 2], BatchNorm1d, transpose: [1, 2]")
    reference, sequences = copy.deepcopy(model[1]), [torch.randn(length, 4).double() + 3 for length in (2, 7)]
    values, mask = Padded.of(sequences)
    torch.testing.assert_close(model(values, mask)[mask], reference(torch.cat(sequences)))
    torch.testing.assert_close(model[1].running_mean, reference.running_mean)


@pytest.mark.parametrize("layer", ["Conv1d: [4, 3]", "max_pool1d: 3"])
def test_a_sequence_shorter_than_a_window_is_padded_to_fit(layer):
    model = build(f"transpose: [1, 2], {layer}, mean: 2")
    values, mask = Padded.of([torch.randn(length, 4).double() for length in (1, 7)])
    torch.testing.assert_close(model(values, mask)[0], model(values[:1, :3])[0])


def test_a_run_does_not_depend_on_how_much_padding_its_batches_have(cli):
    Path("padded.py").write_text(
        "import torch\n"
        "def data():\n"
        "    return [(torch.randn(2 + index % 9, 4) + index % 3, index % 3) for index in range(24)]\n"
    )
    layers = "[Linear: 8, Tanh, mean: 1, Linear]"
    Path("pooled.yaml").write_text(f"defaults: [data: custom, model: sequential]\nmodel: {{layers: {layers}}}")
    options = "config=pooled.yaml data.train._target_=padded.data data.val_fraction=0.5 train.steps=1 optim.lr=0"
    together, apart = cli.fit("together", options), cli.fit("apart", options, "data.batch_size=1")
    assert together.metrics["val/loss"] == pytest.approx(apart.metrics["val/loss"], abs=1e-6)
