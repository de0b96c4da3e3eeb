"""A user's module that leaves things for the end of the process to finish, and a dataset that can hang."""

import atexit
import ctypes
import gzip
import os
import signal
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import nets
import sets
import torch

import trainer

PID = os.getpid()


class Journal:
    """Writes only when it is deleted, as some libraries' files do."""

    def __del__(self):
        Path(f"deleted-{PID}").touch()


def write_late():
    time.sleep(0.3)
    Path(f"thread-{PID}").touch()


class Untidy(nets.Mlp):
    def forward(self, x):
        global journal
        if not hasattr(Untidy, "text"):
            Untidy.text = open(f"text-{PID}", "w")  # noqa: SIM115
            Untidy.packed = gzip.open(f"packed-{PID}", "wt")  # noqa: SIM115
            Untidy.archive = zipfile.ZipFile(f"archive-{PID}", "w")
            Untidy.scratch = tempfile.TemporaryDirectory(prefix="scratch-", dir=".")
            Untidy.text.write("once")
            Untidy.packed.write("once")
            Untidy.archive.writestr("member", "once")
            journal = Journal()
            atexit.register(lambda: Untidy.text.write(" and at exit"))
            threading.Thread(target=write_late).start()
        return super().forward(x)


class FailsOnSecondReplica(Untidy):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 8 and os.environ["RANK"] == "1":
            raise ValueError("only here")
        return super().forward(x)


class Chatty(nets.Mlp):
    def forward(self, x):
        print("a line of the user's own", flush=True)
        return super().forward(x)


class Hanging(sets.Points):
    """Once there is a file `hang`, the replica that it names blocks in its next read."""

    def __getitem__(self, index):
        if os.path.exists("hang") and Path("hang").read_text() == os.environ.get("RANK", "0"):
            Path("hung").touch()
            if "IN_C" in os.environ:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                ctypes.CDLL(None).sleep(600)
            time.sleep(600)
        return super().__getitem__(index)


def signal_this_job():
    if not Path("signalled").exists():
        Path("signalled").touch()
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.05)  # for the handler to run here


class SignalsWhenDeleted:
    def __del__(self):
        signal_this_job()


def signal_in(moment):
    """Get SIGTERM at a moment where the handler's error cannot get out."""
    if moment == "destructor":
        SignalsWhenDeleted()
        time.sleep(600)
    try:
        signal_this_job()
    except BaseException as error:
        if moment == "replaced":
            raise ImportError("initialisation failed") from error


def wait_while_held(step):
    """Wait for as long as the file `hold` names this step. The test's side is holding.py."""
    with suppress(FileNotFoundError):
        while Path("hold").read_text() == str(step):
            Path(f"held-{step}").touch()
            stop_request = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
            if stop_request and stop_request.signal:
                Path(f"signalled-{step}").touch()
            time.sleep(0.02)


class Held(nets.Mlp):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.register_buffer("step", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.step += 1
            wait_while_held(int(self.step))
        return super().forward(x)


class HeldRecorder(nets.Recorder):
    def forward(self, x):
        if self.training:
            wait_while_held(int(self.step) + 1)
        return super().forward(x)


class Summing(trainer.Callback):
    """Keeps a sum over the whole run, and logs it only at the end."""

    total = 0.0

    def after_step(self, run):
        self.total += run.model.head.bias[0].item()

    def on_end(self, run):
        run.log("total", self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Endless(sets.Points):
    """With $ENDLESS, going through it takes minutes, once a run is under way."""

    def __getitem__(self, index):
        if "ENDLESS" in os.environ and os.path.exists("run/result.json"):
            Path("crawling").touch()
            time.sleep(0.03)
        return super().__getitem__(index)


class Logger:
    def open(self, *_):
        Logger.file = open("logged.txt", "a")  # noqa: SIM115

    def log(self, step, metrics):
        self.file.write(str(step))

    def close(self, result):
        pass
