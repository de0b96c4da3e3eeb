"""The CUDA paths, on pretend GPUs. The docstring of pretend_gpu.py says what those can and cannot show."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ROOT, Run, assert_close_runs, assert_equal_runs
from PIL import Image
from pretend_gpu import pretend_gpu

import trainer

SHORT = "data.batch_size=10 train.steps=6"
STACK = "config=blobs.yaml model._target_=blocks.Stack runner.precision=fp32 optim=sgd"


def gpus(count, **settings):
    """The options that run a command with this many GPUs."""
    more = {f"PRETEND_GPU_{name.upper()}": value for name, value in settings.items()}
    return {"env": {"PRETEND_GPUS": str(count), "HF_HUB_OFFLINE": "1", **more}, "prepare": pretend_gpu.install}


def hardware(run):
    return run.result["hardware"]["device"], run.result["hardware"]["replicas"]


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


# Each kind of data writes its files, and returns the arguments of `fit` and those of `predict`.


def arrays():
    return "data=arrays data.path=blobs.npz", "blobs.npz out=out.csv"


def table():
    rows = (f"{a:.3f},{b:.3f},{'xyz'[row % 3]},{a + 2 * b:.3f}\n" for row, (a, b) in enumerate(noise(120, 2)))
    Path("data.csv").write_text("a,b,c,y\n" + "".join(rows))
    return "config=table data.path=data.csv data.target=y model.width=16", "data.csv out=out.csv"


def images():
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 128, (60, 12, 12, 3))):
        folder = Path(f"photos/class{number % 2}")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels + 100 * (number % 2)).astype(np.uint8)).save(folder / f"{number}.png")
    return "config=images data.path=photos data.flip=true model.stem=4 model.channels=[8]", "photos/class0 out=out.csv"


def text():
    Path("data.txt").write_text("the quick brown fox jumps over the lazy dog. " * 60)
    return "config=text data.path=data.txt data.context=16 model.width=16 model.depth=1", "prompt=the"


def series():
    rows = (f"{np.sin(time / 4) + error / 10:.3f},{np.cos(time / 7):.3f}\n" for time, error in enumerate(noise(300)))
    Path("data.csv").write_text("a,b\n" + "".join(rows))
    return "config=series data.path=data.csv data.context=16 data.horizon=4", "data.csv out=out.csv"


def documents():
    rows = (
        f"{'so fine and bright' if row % 2 else 'so grim'} {'indeed ' * (row % 5)},{row % 2}\n" for row in range(80)
    )
    Path("data.csv").write_text("review,stars\n" + "".join(rows))
    return "config=text data.path=data.csv data.target=stars", "data.csv out=out.csv"


def chat():
    import tiny_language_models as tiny

    tiny.make_model("tiny")
    tiny.write_lines("chats.jsonl", [{"messages": messages} for messages in tiny.chats(60)])
    return "config=finetune_chat model.name=tiny data.path=chats.jsonl", None


def sentences():
    return "config=own.yaml model._target_=nets.Tagger data.train._target_=sets.Sentences data.val_fraction=0.1", None


def stream():
    return "config=own.yaml data.train._target_=sets.Stream data.val={_target_:sets.Stream,size:3}", None


@pytest.mark.parametrize(
    ("kind", "first", "second", "export"),
    [
        (arrays, 4, 1, "pt2"),
        (table, 2, 1, "safetensors"),
        (images, 1, 4, None),
        (text, 1, 2, None),
        (series, 2, 1, None),
        (documents, 2, 1, None),
        (chat, 1, 2, None),
        (sentences, 1, 2, None),
        (stream, 2, 1, None),
    ],
)
def test_each_verb_works_on_each_kind_of_data(cli, kind, first, second, export):
    fit, predict = kind()
    run = cli.fit("run", fit, SHORT, "train.stop_at=2", **gpus(first))
    assert (run.result["status"], hardware(run)) == ("paused", ("cuda", first))
    cli(f"resume run runner.replicas={second}", **gpus(second))
    assert (run.result["status"], hardware(run)) == ("finished", ("cuda", second))
    cli("eval run out=scores.json", **gpus(1))
    scores = json.loads(Path("scores.json").read_text())
    loss = "test/loss" if "test/loss" in scores else "val/loss"
    assert scores[loss] == pytest.approx(run.metrics[loss], rel=0.02)
    if predict:
        job = cli("predict run", predict, **gpus(1))
        assert job.out.startswith("the") if kind is text else Path("out.csv").stat().st_size
    if export:
        cli(f"export run out=model.{export}", **gpus(1))
        assert Path(f"model.{export}").stat().st_size


@pytest.mark.parametrize(
    ("example", "count"), [("dcgan", 2), ("simclr", 4), ("diffusion", 1), ("multi_task", 2), ("model_loss", 1)]
)
def test_each_example_trains(cli, example, count):
    options = "model.width=4 callbacks.samples.every=2" if example == "dcgan" else ""
    short = "data.limit=16 data.batch_size=8 train.steps=2"
    run = cli.fit("run", f"config={ROOT}/examples/{example}/config.yaml", short, options, **gpus(count))
    assert hardware(run) == ("cuda", count) and np.isfinite(run.losses).all()


def test_a_sweep_gives_each_trial_one_gpu(cli):
    cli("sweep config=blobs.yaml optim.lr=1e-3,1e-2 run.dir=sweep", SHORT, **gpus(2))
    trials = [Run(path) for path in Path("sweep/trials").iterdir()]
    assert [(trial.result["status"], hardware(trial)) for trial in trials] == [("finished", ("cuda", 1))] * 2


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("runner.strategy=allreduce", 4),
        ("runner.strategy=ddp runner.recompute=auto", 2),
        ("task.whole_batch=true runner.recompute=auto", 2),
    ],
)
def test_batch_norm_on_several_gpus_is_close_to_one_cpu(cli, options, count):
    work = f"{STACK} model.norm=true data.batch_size=22 data.val_fraction=0.2 data.test_fraction=0"
    work += " train.steps=9 train.clip_norm=1"
    assert_close_runs(cli.fit("cpu", work), cli.fit("gpus", work, options, **gpus(count)))


def test_a_subclass_of_batch_norm_keeps_its_forward_and_takes_one_sample_from_each_gpu(cli):
    work = f"{STACK} model._target_=blocks.with_own_norm data.batch_size=4 train.steps=5 runner.precision=fp64"
    assert_close_runs(cli.fit("cpu", work), cli.fit("gpus", work, **gpus(4)), tolerance=1e-9)


def test_batch_norm_learns_when_shares_take_unequal_passes_or_none(cli):
    np.savez("far.npz", x=noise(202, 3) + 5, y=np.arange(202) % 2)
    work = "data.path=far.npz data.val_fraction=0 data.test_fraction=0 model._target_=blocks.norm_first"
    work += " data.batch_size=50 train.micro_batch_size=4 train.steps=15 runner.strategy=ddp"
    assert cli.fit("run", work, **gpus(4)).weights()["0.running_mean"].mean() == pytest.approx(5, abs=0.3)


def test_a_resumed_run_is_equal_with_dropout_and_fp16(cli):
    work, old_cards = f"config=blobs.yaml model.dropout=0.5 model.norm=true {SHORT}", gpus(2, capability="7.5")
    paused = cli.fit("paused", work, "train.stop_at=3", **old_cards)
    cli("resume paused", **old_cards)
    assert paused.result["hardware"]["precision"] == "fp16"
    assert_equal_runs(cli.fit("whole", work, **old_cards), paused)


def test_auto_takes_ddp_for_a_large_model(cli):
    job = cli("check data.path=blobs.npz model.hidden=[2600,2600] runner.precision=fp32", **gpus(2))
    assert "runner.strategy is ddp, since 27 MB" in job.out + job.err


def waits_in_a_step(cli, work, count, **settings):
    """Where the host waits for a GPU in most steps, from two runs that differ in length and log only at the end."""
    stalls = Counter()
    for steps, sign in ((2, -1), (10, 1)):
        file = Path(f"waits{steps}.jsonl").resolve()
        length = f"train.log_every=1000 train.eval_every=1000 data.batch_size=4 train.steps={steps}"
        cli.fit(f"run{steps}", work, length, **gpus(count, syncs=str(file), **settings))
        for row in map(json.loads, file.read_text().splitlines()):
            stalls[f"{Path(row['file']).name}:{row['function']} {row['what']}"] += sign * row["stalls"]
    return sorted(place for place, extra in stalls.items() if extra >= 6 and not place.startswith("tensor_files.py"))


@pytest.mark.parametrize(
    ("kind", "count"), [(images, 2), (series, 1), (table, 1), (text, 1), (documents, 1), (chat, 1)]
)
def test_the_host_never_waits_for_the_gpu_within_a_step(cli, kind, count):
    assert waits_in_a_step(cli, kind()[0] + " runner.strategy=ddp", count) == []


def test_the_host_does_not_wait_to_see_whether_fp16_overflowed(cli):
    assert waits_in_a_step(cli, "config=blobs.yaml train.clip_norm=1", 1, capability="7.5") == []


def test_the_pretence_counts_a_wait_and_catches_a_tensor_on_the_host(cli):
    assert waits_in_a_step(cli, "config=blobs.yaml model._target_=nets.Branching", 1) == ["nets.py:forward bool"]
    mistaken = "check config=blobs.yaml model._target_=blocks.Careless"
    cli(mistaken)
    assert "same device" in cli.refused(mistaken, **gpus(1))


def test_a_run_in_16_bits_is_scored_so_but_predicts_in_fp32(cli):
    run = cli.fit("run", "data.path=line.npz optim.lr=1e-2 train.epochs=2", **gpus(1))
    assert run.result["hardware"]["precision"] == "bf16"

    def predictions(*options, **how):
        cli("predict run line.npz out=out.csv", *options, **how)
        return np.genfromtxt("out.csv", delimiter=",", names=True)["prediction"]

    on_gpu = predictions(**gpus(1))
    np.testing.assert_allclose(on_gpu, predictions(), rtol=1e-5, atol=1e-5)
    assert np.abs(on_gpu - predictions("runner.precision=bf16", **gpus(1))).max() > 1e-3
    cli("eval run out=scores.json", **gpus(1))
    assert json.loads(Path("scores.json").read_text())["test/loss"] == pytest.approx(run.metrics["test/loss"], rel=1e-6)


@pytest.mark.parametrize("positions", ["rotary", "sinusoidal"])
def test_the_transformer_keeps_exact_angles_in_bf16(cli, positions):
    np.savez("long.npz", x=noise(20, 1024, 8), y=(noise(20, 1024) > 0).astype(np.int64))
    work = "data.path=long.npz task=classification data.batch_size=2 train.steps=1 data.limit=2 model=transformer"
    cli.fit("run", work, f"model.positions={positions} model.width=32 model.heads=2 model.depth=1")
    model = trainer.load("run").model.requires_grad_(False)
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.normal_(0, 0.5)  # sharp attention, as after training
    inputs = torch.randn(2, 1024, 8)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(inputs)
    assert (model(inputs) - rounded).norm() < 0.015 * rounded.norm()


def test_a_run_in_fp32_is_scored_in_fp32(cli):
    run = cli.fit("run", "data.path=line.npz runner.precision=fp32 train.epochs=2", **gpus(1))
    cli("eval run out=scores.json", **gpus(1))
    assert json.loads(Path("scores.json").read_text())["test/loss"] == pytest.approx(run.metrics["test/loss"], rel=1e-6)


def test_a_run_goes_back_to_the_gpus_after_a_spell_on_the_cpu(cli):
    run = cli.fit("run", "config=blobs.yaml train.stop_at=2", SHORT, **gpus(2))
    cli("resume run train.stop_at=4")
    assert hardware(run) == ("cpu", 1)
    cli("resume run", **gpus(2))
    assert hardware(run) == ("cuda", 2)


def test_a_gpu_on_which_nothing_runs_is_passed_over_or_refused(cli):
    job = cli("fit config=blobs.yaml run.dir=some train.steps=1", **gpus(3, broken="1"))
    assert "GPU 1 is left out" in job.out + job.err and Run("some").record["choices"]["indices"] == [0, 2]
    assert hardware(cli.fit("none", "config=blobs.yaml train.steps=1", **gpus(1, broken="0"))) == ("cpu", 1)
    assert "no kernel image" in cli.refused("fit config=blobs.yaml runner.device=cuda", **gpus(2, broken="1"))


def test_kernels_are_deterministic_where_each_operation_has_one(cli):
    def modes(*options):
        job = cli("fit config=blobs.yaml model._target_=blocks.Careless model.careful=true", *options, **gpus(1))
        return Path("mode.txt").read_text(), job.out + job.err

    assert modes("train.steps=1")[0] == "error"
    assert modes("train.steps=1 runner.deterministic=false")[0] == "default"
    mode, said = modes("train.steps=1 model.puts=true")
    assert mode == "default" and "no deterministic kernel for put_" in said and "UserWarning" not in said
    insisting = "model._target_=blocks.Careless model.careful=true model.puts=true runner.deterministic=true"
    assert "put_" in cli.refused("check config=blobs.yaml", insisting, **gpus(1))


def test_a_call_from_python_after_cuda_has_begun_leaves_torchs_settings_alone(cli):
    program = (
        "import torch, trainer\n"
        "torch.ones(1).cuda()\n"
        "trainer.fit('blobs.yaml', 'train.steps=2', 'run.dir=run')\n"
        "assert not torch.are_deterministic_algorithms_enabled()"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/pretend_gpu"), "PRETEND_GPUS": "1"}
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100, env=environment)
    assert hardware(Run("run")) == ("cuda", 1)
