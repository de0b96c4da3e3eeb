"""A run or sweep at a URL is written to a local folder, which another process uploads as it changes.

So the loop never waits for the network, and the store's library shares neither its interpreter nor its forks.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from trainer import urls
from trainer.config.coerce import Mismatch, Seconds, coerce, complaint
from trainer.errors import Failed, NotUploaded, Refused, TrainerError
from trainer.remote.copies import LocalCopy
from trainer.signals import Interrupted, signals_held
from trainer.store.result import Result

_SECONDS_AFTER_A_SIGNAL = 10


class Mirror:
    """Keeps the URL that `folder` stands for up to date, for as long as its `with` block lasts.

    It does nothing for an ordinary folder, or on torchrun's other ranks.
    With `pauses`, this process is sent SIGTERM if another job takes the URL over.
    """

    def __init__(self, folder: Path | None, resumes: bool, pauses: bool = False) -> None:
        self.folder = folder
        self._timeout = 0.0
        self._is_ready = False
        self._uploader: subprocess.Popen[str] | None = None
        if folder is None or not urls.copy_of(folder) or os.environ.get("RANK", "0") != "0":
            return
        if urls.shown(folder).startswith("memory://"):
            raise Refused(f"run.dir: {urls.shown(folder)} would be gone with the process. Choose a lasting store.")
        self._timeout = _upload_timeout()
        command = [sys.executable, "-P", "-m", "trainer.remote.uploader", str(folder)]
        if resumes:
            command.append("--resumes")
        if pauses:
            command.append(f"--job-to-pause={os.getpid()}")
        with signals_held():
            self._uploader = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self) -> Self:
        return self

    def wait_until_ready(self) -> None:
        """Until this job holds the URL, and the folder has what was there. Do slow imports before asking."""
        if self._uploader and not self._is_ready:
            if error := self._answer():
                raise error
            self._is_ready = True
            assert self.folder
            LocalCopy(self.folder).keep_in_cache()

    def end(self, result: Result) -> Result:
        """Take note of whether a signal ended the run, and return its result."""
        if result.signal:
            self._hurry()
        return result

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._uploader is None:
            return
        if isinstance(error, Interrupted | KeyboardInterrupt):
            self._hurry()
        try:
            failure = self._finish() if self._is_ready else None
        finally:
            self._uploader.kill()
            with suppress(OSError):
                self._uploader.communicate()
        if failure:
            assert self.folder
            advice = f"The local copy is in {self.folder}. On this machine, `trainer resume` with the URL uploads it."
            earlier = f"{error}\n" if isinstance(error, Exception) else ""
            raise NotUploaded(f"{earlier}{failure}\n{advice}")
        if self._is_ready:
            from trainer.data import cache

            cache.evict(cache.limit())

    def _hurry(self) -> None:
        """After a signal, do not wait long for a store that is out of reach."""
        self._timeout = min(self._timeout, _SECONDS_AFTER_A_SIGNAL)

    def _finish(self) -> TrainerError | None:
        assert self._uploader and self._uploader.stdin
        with suppress(OSError):
            print(self._timeout, file=self._uploader.stdin, flush=True)
        return self._answer()

    def _answer(self) -> TrainerError | None:
        assert self._uploader and self._uploader.stdout
        if not (line := self._uploader.stdout.readline()):
            return Failed("The process that uploads the run has died.")
        error = json.loads(line)
        return error and (Refused if error["refused"] else Failed)(error["message"])


def _upload_timeout() -> float:
    given = os.environ.get("TRAINER_UPLOAD_TIMEOUT", "2m")
    try:
        return coerce(given, Seconds)
    except Mismatch:
        raise Refused(f"TRAINER_UPLOAD_TIMEOUT: {complaint(given, Seconds)}") from None
