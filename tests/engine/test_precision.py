"""`runner.precision=auto` on a CPU, and the faster CPU kernels beside torch's own."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_equal_runs
from torch import nn
from torch.nn import functional as F

from trainer.engine.dry_run.auto_precision import has_bf16
from trainer.engine.shortcuts.cpu_kernels import fast_cpu_kernels
from trainer.runner.choices import Choices
from trainer.runner.group import Group
from trainer.runner.precision import autocast_inside
from trainer.runner.runner import Runner

needs_bf16 = pytest.mark.skipif(not has_bf16(), reason="needs a processor with bf16 instructions")
WIDE = (
    "data.path=blobs.npz model.hidden=[700,700] model.dropout=0.1 data.batch_size=200 train.steps=4 train.log_every=1"
)


def precision(run):
    return run.result["hardware"]["precision"]


def kernels(precision):
    return fast_cpu_kernels(Runner(Choices("cpu", 1, 1, precision, compile=False), Group()))


@needs_bf16
def test_a_large_classifier_takes_bf16_says_so_and_resumes_equal(cli):
    whole = cli.fit("whole", WIDE)
    assert precision(whole) == "bf16" and "runner.precision=fp32" in cli.jobs[-1].out
    paused = cli.fit("paused", WIDE, "train.stop_at=2")
    cli("resume paused")
    assert_equal_runs(whole, paused)
    assert precision(cli.fit("shared", WIDE, "runner.replicas=4 train.micro_batch_size=2 train.steps=1")) == "bf16"


@needs_bf16
@pytest.mark.parametrize(
    "keys",
    [
        "model.hidden=[64]",
        "data.path=line.npz",
        "data.path=years.npz",
        "model={_target_:fussy.Net,fault:numpy}",
        "model={_target_:fussy.Net,fault:cancels}",
    ],
)
def test_what_is_small_or_needs_its_digits_stays_in_fp32(cli, keys):
    x, y = np.load("blobs.npz").values()
    np.savez("years.npz", x=np.c_[x, 2000 + np.arange(250) % 20].astype(np.float32), y=y)
    Path("fussy.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, fault):\n"
        "        super().__init__(nn.Linear(8, 700), nn.Linear(700, 700), nn.Linear(700, 3))\n"
        "        self.fault = fault\n"
        "    def forward(self, x):\n"
        "        scores = super().forward(x)\n"
        "        if self.fault == 'numpy':\n"
        "            scores.detach().numpy()\n"
        "        return (20 * scores + 3000) - 3000 if self.fault == 'cancels' else scores\n"
    )
    base = WIDE if "fussy" not in keys else "data.path=blobs.npz data.batch_size=200 train.steps=1"
    assert precision(cli.fit("run", base, keys)) == "fp32"


@pytest.mark.parametrize("seed", range(6))
def test_matrix_products_and_their_second_gradients_are_torchs(seed):
    draw = np.random.default_rng(seed)
    rows, inner, columns = (int(size) for size in draw.integers(130, 260, 3))
    torch.manual_seed(seed)
    x, weight = torch.randn(rows, inner, requires_grad=True), torch.randn(columns, 2 * inner, requires_grad=True)
    bias = torch.randn(2 * columns, requires_grad=True)
    weights = [weight[:, :inner].contiguous(), weight[:, ::2], weight[:, :inner].t().contiguous().t()]

    def results():
        outputs = [F.linear(x, weights[seed % 3], bias[::2] if seed % 2 else None)]
        outputs += [
            torch.addmm(bias[:columns], x[:1].expand_as(x), weights[0].t(), beta=0.5),
            x.double() @ x.double().T,
        ]
        (slopes,) = torch.autograd.grad((outputs[0] / 16).tanh().sum(), x, create_graph=True)
        return outputs, slopes, torch.autograd.grad(slopes.square().sum(), (x, weight), retain_graph=True)

    with kernels("fp32"):
        fast = results()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.mm(x, torch.ones(inner + 1, 999))
    torch.testing.assert_close(fast, results(), rtol=1e-3, atol=1e-3)


def test_dropout_keeps_its_rate_follows_the_seed_and_is_torchs_again_afterwards():
    def draw(seed):
        torch.manual_seed(seed)
        return nn.Dropout(0.3)(torch.ones(301, 333).t())

    before = draw(0)
    with kernels("bf16"):
        first, again, other = draw(0), draw(0), draw(1)
    assert torch.equal(first, again) and torch.equal(before, draw(0)) and not torch.equal(first, before)
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(0.09, abs=0.005)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_in_bf16_has_the_gradient_of_fp32(masked):
    torch.manual_seed(0)
    x, mask = torch.randn(2, 3, 20, 16).bfloat16(), torch.rand(2, 1, 20, 20) < 0.7

    def gradient(dtype):
        given = x.to(dtype).detach().requires_grad_()
        attended = F.scaled_dot_product_attention(given, given, given, mask if masked else None, is_causal=not masked)
        return torch.autograd.grad(attended.float().square().sum(), given)[0].float()

    with kernels("bf16"):
        rounded = gradient(torch.bfloat16)
    assert (rounded - gradient(torch.float32)).norm() < 0.01 * rounded.norm()


def test_a_models_own_fp32_block_stays_so_and_a_dataclass_is_widened():
    @dataclasses.dataclass
    class Output:
        rounded: torch.Tensor
        type_in_block: torch.dtype

    class Model(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                exact = self[0](x)
            return Output(self[0](x), exact.dtype)

    model, x = Model(nn.Linear(3, 3)), torch.randn(2, 3)
    with autocast_inside(model, x.device, torch.bfloat16):
        output = model(x)
    assert output.type_in_block == output.rounded.dtype == torch.float32
    assert torch.equal(output.rounded, output.rounded.bfloat16().float())
