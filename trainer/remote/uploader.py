"""The process that keeps a URL up to date with the local folder of a run or sweep. `mirror.py` starts it.

It answers twice on its standard output, with a line of JSON that is null or an error: when the folder is ready to be
written, and after the last upload. A line on its standard input asks for that, with the seconds to keep trying.
"""

import argparse
import itertools
import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from filelock import Timeout

from trainer import disk
from trainer.errors import Failed, Refused, explain
from trainer.remote import lease
from trainer.remote.copies import CHECKPOINT_FILE, MANIFEST, LocalCopy
from trainer.remote.filesystem import StoreError
from trainer.remote.lease import Lease, TakenOver
from trainer.remote.snapshot import File, Snapshot, Stamp, stamps
from trainer.signals import ignore_signals

_SECONDS_TO_CONNECT = 15
_SECONDS_BETWEEN_REPORTS = 300
_SIGNS_OF_A_RUN = ("config.yaml", "metrics.jsonl", "result.json", "sweep.json")


class Uploader:
    def __init__(self, path: Path, resumes: bool) -> None:
        """Take the URL for this job, and fill the local folder with the run that it holds."""
        self.copy = LocalCopy(path)
        self.outbox = self.copy.folder.with_suffix(".outbox")
        self.progressed_at = time.monotonic()
        self.remote = self.copy.connect()
        self._lock_copy()
        self._first_contact()
        if self.copy.is_ahead(self.remote):
            notes = self.copy.notes()
            self.lease = Lease(self.remote, notes["lease"])
            self.uploaded: dict[str, Stamp] = notes["uploaded"]
            self._keep_lease()
            self.remote_names = set(self.remote.files())
            self._note_whole_checkpoints()
            return
        self.lease = Lease.acquire(self.remote, self.copy.identity())
        self._keep_lease()
        try:
            self._start_from_store(resumes)
        except Exception:
            self.lease.release()
            raise

    def upload_changes(self) -> None:
        with disk.writing(self.outbox):
            files = Snapshot(self.copy.path, self.outbox, self.uploaded).files
        changed = [file for file in files if file.copy]
        try:
            # Trials do not depend on each other, so they go up side by side.
            for _, batch in itertools.groupby(changed, lambda file: bool(_trial_of(file))):
                sequences = [list(sequence) for _, sequence in itertools.groupby(batch, _trial_of)]
                self.remote.transfer_all(self._upload_in_order, sequences)
        finally:
            shutil.rmtree(self.outbox, ignore_errors=True)
            if changed:
                self._write_notes()
        self._remove_dropped_checkpoints({file.name for file in files})

    def upload_until(self, finishing: threading.Event) -> None:
        """Keep up with the run. An outage is reported and waited out."""
        pause, reported_at = 1.0, None
        while not finishing.wait(pause):
            began = time.monotonic()
            try:
                self.lease.confirm()
                self.upload_changes()
            except StoreError as error:
                if reported_at is None or began - reported_at > _SECONDS_BETWEEN_REPORTS:
                    _report(f"{error} Training goes on, and the upload will be tried again.")
                    reported_at = began
                pause = min(2 * pause, 10)
                continue
            if reported_at is not None:
                _report(f"{self.remote.name} is in reach again, and up to date.")
            # Idle for most of the time, so that training keeps the processor.
            pause, reported_at = min(max(2, 5 * (time.monotonic() - began)), 30), None

    def finish(self, timeout: float) -> None:
        """The last upload. It is given up once nothing has gone through for `timeout` seconds."""
        self.progressed_at = time.monotonic()
        for attempt in itertools.count():
            try:
                self.upload_changes()
                self.copy.note_all_uploaded(self.remote)
                break
            except StoreError as error:
                if time.monotonic() - self.progressed_at >= timeout:
                    raise Failed(f"{error} Gave up after {timeout:g} seconds (TRAINER_UPLOAD_TIMEOUT).") from None
                if attempt == 0:
                    _report(f"{error} The last upload will be tried for {timeout:g} seconds.")
                time.sleep(1)
        with suppress(StoreError):  # it would expire anyway
            self.lease.release()

    def _lock_copy(self) -> None:
        with disk.writing(self.copy.folder, "TRAINER_CACHE moves the cache."):
            self.copy.keep_in_cache()
            try:
                self.copy.lock.acquire(timeout=2)
            except Timeout:
                raise Refused(f"{self.remote.name} is in use by another job, on this machine.") from None

    def _first_contact(self) -> None:
        """A store's library might wait for minutes on an address that is silent."""
        silence = Refused(f"Cannot read {self.remote.name}: no answer in {_SECONDS_TO_CONNECT} seconds.")
        timer = threading.Timer(_SECONDS_TO_CONNECT, _exit_with, [silence])
        timer.start()
        try:
            lease.holders(self.remote)
        finally:
            timer.cancel()

    def _start_from_store(self, resumes: bool) -> None:
        self.remote_names = set(self.remote.files())
        holds_run = bool(self.remote_names.intersection(_SIGNS_OF_A_RUN))
        if "" in self.remote_names:
            raise Refused(f"run.dir: {self.remote.name} is a file. Choose a folder.")
        if holds_run and not resumes:
            advice = f"Continue it with `trainer resume {self.remote.name}`, or choose another URL."
            raise Refused(f"run.dir: {self.remote.name} already holds a run. {advice}")
        with disk.writing(self.copy.folder, "TRAINER_CACHE moves the cache."):
            self.copy.pull(self.remote, lambda name: holds_run)
        self.uploaded = stamps(self.copy.path)
        self._write_notes()  # from here on, the copy is what counts

    def _note_whole_checkpoints(self) -> None:
        """Find those that went up just before a kill. If they were sent again, they would not count meanwhile."""
        local = stamps(self.copy.path)
        for name in self.remote_names & local.keys():
            is_unnoted = name.endswith(f"/{MANIFEST}") and self.uploaded.get(name) != local[name]
            if is_unnoted and CHECKPOINT_FILE.fullmatch(name) and self._has_same_content(name):
                checkpoint = name.removesuffix(MANIFEST)
                self.uploaded |= {file: stamp for file, stamp in local.items() if file.startswith(checkpoint)}

    def _has_same_content(self, name: str) -> bool:
        return self.remote.read(name) == (self.copy.path / name).read_bytes()

    def _keep_lease(self) -> None:
        def renew() -> None:
            with suppress(TakenOver):
                while True:
                    with suppress(StoreError):
                        self.lease.confirm()
                    time.sleep(0.25)

        threading.Thread(target=renew, daemon=True).start()

    def _upload_in_order(self, files: list[File]) -> None:
        for file in files:
            assert file.copy
            self.lease.confirm()
            if match := CHECKPOINT_FILE.fullmatch(file.name):  # one saved anew must not count while it is mixed
                self._remove(f"{match[1]}{match[2]}/{MANIFEST}")
            self.remote_names.add(file.name)
            self.remote.upload(file.copy, file.name)
            self.uploaded[file.name], self.progressed_at = file.stamp, time.monotonic()

    def _remove_dropped_checkpoints(self, local_names: set[str]) -> None:
        """Only those older than one that is uploaded, so that no accident on the local disk can empty the store."""
        checkpoint_files = filter(None, map(CHECKPOINT_FILE.fullmatch, sorted(local_names)))
        newest = {match[1]: match[2] for match in checkpoint_files}
        dropped = filter(None, map(CHECKPOINT_FILE.fullmatch, self.remote_names - local_names))
        names = [match[0] for match in dropped if match[2] < newest.get(match[1], "")]
        for name in sorted(names, key=lambda name: not name.endswith(MANIFEST)):
            self._remove(name)

    def _remove(self, name: str) -> None:
        if name in self.remote_names:
            self.lease.confirm()
            self.remote.remove(name)
            self.remote_names.remove(name)
            self.uploaded.pop(name, None)

    def _write_notes(self) -> None:
        self.copy.write_notes(lease=self.lease.name, uploaded=self.uploaded)


def _trial_of(file: File) -> str:
    return file.name.split("/")[1] if file.name.startswith("trials/") else ""


def _report(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def _answer(error: Exception | None) -> None:
    print(json.dumps(error and {"refused": isinstance(error, Refused), "message": explain(error)}), flush=True)


def _exit_with(error: Exception | None) -> NoReturn:
    with suppress(OSError):  # the job may just have been killed
        _answer(error)
    os._exit(0)


def _serve(path: Path, resumes: bool, job_to_pause: int | None) -> None:
    """`job_to_pause` is the parent's process id, if it is to get SIGTERM when nothing more can be uploaded."""
    finishing, timeouts = threading.Event(), []

    def listen() -> None:
        for line in sys.stdin:
            timeouts.append(float(line))
            finishing.set()
        os._exit(1)  # the job was killed

    threading.Thread(target=listen, daemon=True).start()
    uploader = Uploader(path, resumes)
    _answer(None)
    try:
        uploader.upload_until(finishing)
    except Exception as error:
        _report(f"{explain(error)} Nothing more will be uploaded.")
        if job_to_pause == os.getppid():  # once it is gone, the parent is some other process
            os.kill(job_to_pause, signal.SIGTERM)
        finishing.wait()
        raise
    uploader.finish(timeouts[0])


if __name__ == "__main__":
    ignore_signals()
    os.environ.setdefault("AWS_MAX_ATTEMPTS", "1")  # we retry, and know when to report and when to give up
    parser = argparse.ArgumentParser()
    parser.add_argument("path", type=Path)
    parser.add_argument("--resumes", action="store_true")
    parser.add_argument("--job-to-pause", type=int)
    try:
        _serve(**vars(parser.parse_args()))
    except Exception as failure:
        _exit_with(failure)
    _exit_with(None)
