"""`runner.precision=auto` on a CPU, and what stays in fp32 under mixed precision."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_equal_runs
from torch import nn

from trainer.engine.dry_run.auto_precision import has_bf16
from trainer.runner.precision import autocast_inside

needs_bf16 = pytest.mark.skipif(not has_bf16(), reason="needs a processor with bf16 instructions")
WIDE = (
    "data.path=blobs.npz model.hidden=[700,700] model.dropout=0.1 data.batch_size=200 train.steps=4 train.log_every=1"
)


def precision(run):
    return run.result["hardware"]["precision"]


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
