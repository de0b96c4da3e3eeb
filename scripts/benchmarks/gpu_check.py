"""Check parity, resume and every strategy on the GPUs at hand, and time them beside Lightning."""

import argparse
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rows import DIGITS, HERE, write_digits
from safetensors.torch import load_file

MOST_SECONDS = 570  # for all of it
COMMAND_SECONDS = 150  # past this, a command has hung
# Each share of each batch has samples, so that batch norm on several GPUs sees what it sees on the CPU.
PARITY = (
    f"data=arrays data.path=points.npz run.code={HERE} model._target_=wrapped_nets.ResidualMlp model.width=30 "
    "model.depth=3 model.norm=true data.val_fraction=0.1 data.test_fraction=0.1 data.batch_size=100 optim=sgd "
    "optim.lr=0.05 optim.momentum=0.9 train.clip_norm=1 train.ema=0.9 train.steps=8 runner.precision=fp32"
)
# These take 16 bits and dropout, and between them the kernels of attention, embeddings and convolutions.
RESUMED = {
    "transformer": "config=text data.path=text.txt data.context=64 model.width=64 model.depth=2 model.dropout=0.1",
    "convolutions": f"data=arrays data.path=pictures.npz run.code={HERE} model._target_=nets.cnn",
}


class Skipped(Exception):
    pass


class Machine:
    def __init__(self):
        self.cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        self.is_pretend = "Pretend GPU" in self.cards
        self.deadline = time.monotonic() + MOST_SECONDS
        self.environment = os.environ | {"TRAINER_CACHE": str(Path("cache").resolve())}

    def python(self, command, **variables):
        """Run a command to its end, and return the seconds that it took."""
        started = time.monotonic()
        if started > self.deadline - 20:
            raise Skipped("out of time")
        words, environment = [sys.executable, *command.split()], self.environment | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(words, env=environment, process_group=0, **pipes) as process:
            try:
                printed, _ = process.communicate(timeout=min(COMMAND_SECONDS, self.deadline - started))
            except subprocess.TimeoutExpired:
                if time.monotonic() >= self.deadline:
                    raise Skipped("out of time") from None
                raise AssertionError(f"hung: {command}") from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0, f"exit status {process.returncode}: {command}\n{printed[-1500:]}"
        return time.monotonic() - started

    def trainer(self, command):
        return self.python(f"-m trainer {command}")

    def placed(self, strategy):
        """The keys for one GPU or, with a strategy, for all."""
        if not strategy:
            return "runner.device=cuda runner.replicas=1"
        if len(self.cards) < 2:
            raise Skipped("needs two GPUs")
        if strategy == "fsdp" and self.is_pretend:
            raise Skipped("pretend GPUs cannot shard")
        return f"runner.device=cuda runner.replicas={len(self.cards)} runner.strategy={strategy}"


def write_inputs():
    generator = np.random.default_rng(0)
    points = generator.normal(size=(500, 8)).astype(np.float32)
    np.savez("points.npz", x=points, y=points[:, :3].argmax(1))
    np.savez("pictures.npz", x=generator.integers(0, 256, (200, 1, 28, 28), np.uint8), y=np.arange(200) % 10)
    Path("text.txt").write_text("".join(generator.choice(list("abcdefgh \n"), 20_000)))


def difference(first, second):
    """The largest between two runs' last weights."""
    ours, theirs = (
        load_file(max(Path(run).glob("checkpoints/step-*")) / "model.safetensors") for run in (first, second)
    )
    return float(torch.stack([(ours[name].double() - theirs[name].double()).abs().max() for name in ours]).max())


def close_to_cpu(run):
    found = difference("cpu", run)
    assert found < 1e-4, f"the weights differ from the CPU's by {found:.1e}"
    return f"within {found:.0e}"


def check_parity(machine, strategy):
    machine.trainer(f"fit {PARITY} {machine.placed(strategy)} runner.recompute=auto run.dir=parity-{strategy}")
    return close_to_cpu(f"parity-{strategy}")


def check_resume(machine, model, strategy):
    fit, name = (
        f"fit {RESUMED[model]} data.batch_size=16 train.steps=8 {machine.placed(strategy)}",
        f"{model}-{strategy}",
    )
    machine.trainer(f"{fit} run.dir={name}")
    machine.trainer(f"{fit} run.dir={name}-paused train.stop_at=3")
    machine.trainer(f"resume {name}-paused")
    found = difference(name, f"{name}-paused")
    assert found == 0, f"the resumed run differs by {found:.1e}"
    return f"equal, in {json.loads(Path(name, 'result.json').read_text())['hardware']['precision']}"


def check_moving(machine):
    machine.trainer(f"fit {PARITY} runner.device=cuda run.dir=moved train.stop_at=3")
    machine.trainer("resume moved runner.device=cpu runner.replicas=1")
    return close_to_cpu("moved")


def check_predictions(machine):
    for device in ("cpu", "cuda"):
        machine.trainer(f"predict cpu points.npz runner.device={device} out={device}.csv")
    on_cpu, on_gpu = (np.loadtxt(f"{device}.csv", delimiter=",", skiprows=1) for device in ("cpu", "cuda"))
    found = np.abs(on_cpu - on_gpu).max()
    assert found < 1e-4, f"they differ by {found:.1e}"
    return f"within {found:.0e}"


def lightning_path(machine):
    """Where to find Lightning. If it is not installed, it goes in the scratch folder and leaves no trace."""
    if not importlib.util.find_spec("lightning") and not Path("peers").exists():
        pinned = next(line for line in (HERE / "peers.txt").read_text().split() if line.startswith("lightning"))
        try:
            machine.python(f"-m pip install -q --no-deps --target peers {pinned} lightning-utilities torchmetrics tqdm")
        except AssertionError:
            raise Skipped("Lightning could not be installed") from None
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path("peers").resolve())]))


def time_beside_lightning(machine, model, replicas, epochs, is_wanted):
    """Whole processes on MNIST, once each, in fp32."""
    if not is_wanted:
        raise Skipped("no timings")
    if replicas > len(machine.cards):
        raise Skipped("needs two GPUs")
    path = lightning_path(machine)
    if not Path("train.npz").exists():
        write_digits(Path())
    work = f"{DIGITS} model._target_=nets.{model} train.epochs={epochs} runner.precision=fp32"
    ours = machine.trainer(f"fit {work} runner.device=cuda runner.replicas={replicas}")
    peer = f"{HERE}/peer_lightning.py {model} {epochs} 2 {replicas} {'ddp' if replicas > 1 else 'auto'}"
    theirs = machine.python(peer, PYTHONPATH=path, PEER_ACCELERATOR="cuda")
    return f"{ours:.1f} s against Lightning's {theirs:.1f} s: {theirs / ours:.2f}x"


def checks(machine, options):
    """Each one's name, and a function that returns what it found."""
    yield "fp32 on one GPU, against the CPU", partial(check_parity, machine, None)
    yield "predictions, against the CPU", partial(check_predictions, machine)
    yield "a checkpoint goes on on the CPU", partial(check_moving, machine)
    for model in RESUMED:
        yield f"resume, {model}, one GPU", partial(check_resume, machine, model, None)
    for strategy in ("allreduce", "ddp", "fsdp"):
        yield f"{strategy}, against the CPU", partial(check_parity, machine, strategy)
        yield f"resume, transformer, {strategy}", partial(check_resume, machine, "transformer", strategy)
    is_wanted = not machine.is_pretend if options.timings is None else options.timings
    for model, replicas in (("mlp", 1), ("cnn", 1), ("cnn", 2)):
        name = f"time, {model}, {'two GPUs' if replicas > 1 else 'one GPU'}"
        yield name, partial(time_beside_lightning, machine, model, replicas, 2, is_wanted)


def report(options):
    """Print the report as it grows, in Markdown, and return the exit status."""
    import trainer

    machine, failures = Machine(), []
    print(f"trainer {trainer.__version__}, torch {torch.__version__}, CUDA {torch.version.cuda}, {platform.platform()}")
    print(f"GPUs: {', '.join(machine.cards)}\n\n| Check | Result | Found |\n|---|---|---|", flush=True)
    write_inputs()
    machine.trainer(f"fit {PARITY} runner.device=cpu run.dir=cpu")
    for name, check in checks(machine, options):
        if options.only not in name:
            continue
        try:
            result, found = "passed", check()
        except Skipped as reason:
            result, found = "skipped", reason
        except AssertionError as failure:
            result, found = "FAILED", "see below"
            failures.append(f"\n**{name}**\n\n```text\n{failure}\n```")
        print(f"| {name} | {result} | {found} |", flush=True)
    print(*failures, f"\n{len(failures)} failed." if failures else "\nNo check failed.", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks whose name has this in it")
    parser.add_argument("--timings", action=argparse.BooleanOptionalAction, help="by default, on real cards")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} in {sys.executable} finds no CUDA GPU. Set PYTHON to one that does.")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        sys.exit(report(arguments))
