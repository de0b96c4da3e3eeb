"""Submit a command to Slurm as a batch job, and follow it. All that is kept is `slurm.json` and the job's log."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import platformdirs

from trainer import disk, urls
from trainer.config.project import Project
from trainer.config.settings import LauncherConfig
from trainer.errors import Failed, Refused
from trainer.launch import sbatch
from trainer.store import trust

RECORD_FILE = "slurm.json"
_SUBMISSION_VARIABLE = "TRAINER_SUBMISSION"
_MOST_SECONDS_BETWEEN_POLLS = 15
_ENDED = "COMPLETED FAILED CANCELLED TIMEOUT OUT_OF_MEMORY NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE".split()


@dataclass(frozen=True)
class Submission:
    """What a job is told besides its command line."""

    project: Project | None = None  # the config files as they were, whatever is edited while the job waits
    workers: int = 0  # how many jobs share a sweep; 0 for a single job that has the folder to itself

    def to_environment(self) -> dict[str, str]:
        project = self.project and self.project.to_json(lambda text: text)
        return {_SUBMISSION_VARIABLE: json.dumps({"project": project, "workers": self.workers})}

    @classmethod
    def received(cls) -> "Submission | None":
        """None outside a job of ours. It can be read once, so that a command which the user's code runs gets none."""
        if _SUBMISSION_VARIABLE not in os.environ:
            return None
        given = json.loads(os.environ.pop(_SUBMISSION_VARIABLE))
        return cls(given["project"] and Project.from_json(given["project"]), given["workers"])


@dataclass(frozen=True)
class State:
    """One line of `squeue`."""

    job: str
    name: str
    reason: str
    wait_status: int

    @property
    def whole_job(self) -> str:
        """The id without the index, for a member of an array."""
        return self.job.partition("_")[0]

    @property
    def has_ended(self) -> bool:
        return self.name in _ENDED

    @property
    def exit_status(self) -> int:
        """As the command would have ended here, or 1 if Slurm ended it."""
        if self.name == "COMPLETED":
            return 0
        return 2 if self.name == "FAILED" and self.wait_status >> 8 == 2 else 1


class Jobs:
    """The Slurm jobs of one run or sweep. They are found by a name that follows from its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder if urls.copy_of(folder) else folder.resolve()
        digest = hashlib.sha256(os.fsencode(urls.shown(self.folder))).hexdigest()[:8]
        self.name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', self.folder.name)[:40]}-{digest}"
        # Slurm can write a log only to a disk.
        in_home = platformdirs.user_state_path("trainer") / "slurm" / self.name
        self.files = in_home if urls.copy_of(folder) else self.folder
        self._record_file = self.files / RECORD_FILE

    def last_launcher(self) -> dict[str, Any] | None:
        """The keys under `launcher` with which this user last submitted the folder, if Slurm is here.

        A stranger's record is ignored, since its options for `sbatch` could run anything.
        """
        if not (self._record_file.is_file() and shutil.which("sbatch")):
            return None
        saved = disk.read_json(self._record_file)
        return saved["launcher"] if trust.has_own_signature(saved) else None

    def states(self) -> list[State]:
        """Slurm remembers a job for some minutes after it has ended."""
        columns = "--Format=JobArrayID:|,State:|,Reason:|,exit_code:"
        lines = _call("squeue", "--noheader", "--array", "--states=all", f"--name={self.name}", columns).splitlines()
        rows = (line.split("|") for line in lines)
        return [State(job, name, "|".join(reason), int(status)) for job, name, *reason, status in rows]

    def queued_job(self) -> str | None:
        """The id of the job that is waiting or running, if there is one."""
        return next((state.whole_job for state in self.states() if not state.has_ended), None)

    def submit(self, words: Sequence[str], launcher: LauncherConfig, submission: Submission, replicas: int = 0) -> str:
        """Queue `trainer WORDS`, which must go on from where it stopped when it is given again. Returns the job's id.

        `replicas` is their number over all nodes, or 0 for one on each GPU.
        """
        if self.queued_job():
            raise Refused(f"{self.folder} is in use by a Slurm job. Follow it with `trainer resume`.")
        # The script may hold a secret from the command line, so it goes to Slurm and to no file.
        script = sbatch.script(words, self.folder, launcher, replicas)
        options = sbatch.options(launcher, self.name, self.files, submission.workers)
        earlier = self.last_launcher()
        self._record(asdict(launcher))  # first, so that `resume` looks for the job even if this process is killed
        try:
            answer = _call("sbatch", *options, stdin=script, environment=submission.to_environment())
        except Failed as error:
            self._record(earlier)
            raise Refused(str(error)) from None
        return answer.split()[-1].partition(";")[0]

    def follow(self, job: str, show: Callable[[str], None]) -> int:
        """Show the logs and each change of state until the job, or all its array, has ended. Returns the status."""
        logs, began = _Logs(self.files, job), time.monotonic()
        summary = ""
        while True:
            try:
                states = [state for state in self.states() if state.whole_job == job]
            except Failed as error:  # the controller may be restarting, which harms no job
                news = str(error)
            else:
                news = _summarise(job, states)
                if all(state.has_ended for state in states):
                    logs.show_new_lines(show)
                    show(news)
                    return max((state.exit_status for state in states), default=1)
            if news != summary:
                summary = news
                show(news)
            # The controller serves the whole cluster, so it is asked ever less often.
            next_poll = time.monotonic() + min((time.monotonic() - began) / 20, _MOST_SECONDS_BETWEEN_POLLS)
            while time.monotonic() < next_poll:
                time.sleep(0.25)
                logs.show_new_lines(show)

    def _record(self, launcher: dict[str, Any] | None) -> None:
        if launcher:
            disk.write_json(self._record_file, trust.with_signature({"launcher": launcher}))
        else:
            self._record_file.unlink()


class _Logs:
    """Reads a job's logs as they grow. The workers of a sweep repeat each other's headings, which are shown once."""

    def __init__(self, folder: Path, job: str) -> None:
        self.folder, self.pattern = folder, f"slurm-{job}[._]*"
        self.positions: dict[Path, int] = {}
        self.first_log_of: dict[str, Path] = {}

    def show_new_lines(self, show: Callable[[str], None]) -> None:
        for path in sorted(self.folder.glob(self.pattern)):
            with path.open("rb") as file:
                file.seek(self.positions.get(path, 0))
                whole_lines, newline, _ = file.read().rpartition(b"\n")
            self.positions[path] = self.positions.get(path, 0) + len(whole_lines + newline)
            for line in (whole_lines + newline).decode(errors="replace").splitlines():
                if "_" not in path.name or self.first_log_of.setdefault(line, path) == path:
                    show(line)


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise Refused("launcher=slurm needs Slurm's `sbatch`, which is not on this machine's PATH.")


def _summarise(job: str, states: list[State]) -> str:
    if not states:
        return f"Slurm no longer knows job {job}. Its log has the last word."
    names = [state.name.lower().replace("_", " ") for state in states]
    if len(states) > 1:
        return f"Slurm job {job}: " + ", ".join(f"{names.count(name)} {name}" for name in sorted(set(names)))
    reason = f" ({states[0].reason})" if names == ["pending"] and states[0].reason != "None" else ""
    return f"Slurm job {job}: {names[0]}{reason}"


def _call(*command: str, stdin: str = "", environment: dict[str, str] | None = None) -> str:
    variables = os.environ | (environment or {})
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=variables, check=False)
    if done.returncode:
        raise Failed(done.stderr.strip() or f"{command[0]} exited with status {done.returncode}.")
    return done.stdout
