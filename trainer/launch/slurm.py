"""Submit a command to Slurm as a batch job, and follow it. All that is kept of a job is `slurm.json` and its log."""

import hashlib
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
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
from trainer.store import trust

RECORD_FILE = "slurm.json"
_SUBMISSION_VARIABLE = "TRAINER_SUBMISSION"
_MOST_SECONDS_TO_SAVE = 120
_MOST_SECONDS_BETWEEN_POLLS = 15
_ENDED = "COMPLETED FAILED CANCELLED TIMEOUT OUT_OF_MEMORY NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE".split()

# Follows the lines that set `folder` and `command`.
_SCRIPT = """
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
began=$(date +%s)

# Slurm sends USR1 ahead of the time limit. With TERM it signals the step too, which then needs time to save.
trap 'out_of_time=true; scancel --signal=TERM "$job"' USR1
trap : TERM
"${command[@]}" &
step=$!
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

# A job that was cancelled, or that Slurm has requeued itself, is no longer RUNNING.
if [[ $status == 143 && $(squeue --noheader --jobs="$job" --format='%T %r') =~ ^RUNNING|TimeLimit$ ]]; then
    if [[ $out_of_time && -z $(find "$folder" -name manifest.json -newermt "@$began" -print -quit) ]]; then
        echo "The time was up before a checkpoint was saved. Raise launcher.time."
        exit 1
    fi
    scontrol requeue "$job"
fi
exit $status
"""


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
    def has_ended(self) -> bool:
        return self.name in _ENDED

    @property
    def exit_status(self) -> int:
        """As the command would have ended here, or 1 if Slurm ended it."""
        if self.name == "COMPLETED":
            return 0
        return 2 if self.name == "FAILED" and self.wait_status >> 8 == 2 else 1


@dataclass
class Record:
    """`slurm.json`: the last submission for a folder."""

    jobs: list[str]
    launcher: dict[str, Any]


class Jobs:
    """The Slurm jobs of one run or sweep. They are found by a name that follows from its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder if urls.copy_of(folder) else folder.resolve()
        digest = hashlib.sha256(os.fsencode(urls.shown(self.folder))).hexdigest()[:8]
        self.name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', self.folder.name)[:40]}-{digest}"
        # Slurm can write a log only to a disk.
        in_home = platformdirs.user_state_path("trainer") / "slurm" / self.name
        self.files = in_home if urls.copy_of(folder) else self.folder

    def record(self) -> Record | None:
        """None unless this user made it and Slurm is here: a stranger's options for `sbatch` could run anything."""
        if not ((self.files / RECORD_FILE).is_file() and shutil.which("sbatch")):
            return None
        saved = disk.read_json(self.files / RECORD_FILE)
        signature = saved.pop("signature", None)
        return Record(**saved) if signature and signature == trust.sign(json.dumps(saved)) else None

    def states(self) -> list[State]:
        """Slurm remembers a job for some minutes after it has ended."""
        columns = "--Format=JobArrayID:|,State:|,Reason:|,exit_code:"
        lines = _call("squeue", "--noheader", "--array", "--states=all", f"--name={self.name}", columns).splitlines()
        rows = (line.split("|") for line in lines)
        return [State(job, name, "|".join(reason), int(status)) for job, name, *reason, status in rows]

    def are_queued(self) -> bool:
        return not all(state.has_ended for state in self.states())

    def latest(self) -> str:
        return disk.read_json(self.files / RECORD_FILE)["jobs"][0]

    def submit(self, words: Sequence[str], launcher: LauncherConfig, submission: Submission, replicas: int = 0) -> None:
        """Queue `trainer WORDS`, which must go on from where it stopped when it is given again.

        `replicas` is their number over all nodes, or 0 for one on each GPU.
        """
        if self.are_queued():
            raise Refused(f"{self.folder} is in use by a Slurm job. Follow it with `trainer resume`.")
        command = shlex.join([*_step_command(launcher, replicas), *words])
        script = f"#!/bin/bash\nfolder={shlex.quote(str(self.folder))}\ncommand=({command})\n{_SCRIPT}"
        # The script may hold a secret from the command line, so it goes to Slurm and to no file.
        options = [*_resources(launcher), *self._own_options(launcher, submission.workers)]
        with disk.writing(self.files):
            self.files.mkdir(parents=True, exist_ok=True)
        try:
            answer = _call("sbatch", *options, stdin=script, environment=submission.to_environment())
        except Failed as error:
            raise Refused(str(error)) from None
        job = answer.split()[-1].partition(";")[0]
        saved = asdict(Record([job], asdict(launcher)))
        disk.write_json(self.files / RECORD_FILE, saved | {"signature": trust.sign(json.dumps(saved))})

    def follow(self, show: Callable[[str], None]) -> int:
        """Show the logs and each change of state until every job has ended. Returns the exit status."""
        job = self.latest()
        logs, summary, began = _Logs(self.files, job), "", time.monotonic()
        while True:
            try:
                states = [state for state in self.states() if state.job.partition("_")[0] == job]
            except Failed as error:  # the controller may be restarting, which harms no job
                news = str(error)
            else:
                news = _summarise(job, states)
                if all(state.has_ended for state in states):
                    logs.show_new_lines(show)
                    show(news)
                    return max((state.exit_status for state in states), default=1)
            if news != summary:
                show(summary := news)
            # The controller serves the whole cluster, so it is asked ever less often.
            for _ in range(1 + int(4 * min((time.monotonic() - began) / 20, _MOST_SECONDS_BETWEEN_POLLS))):
                time.sleep(0.25)
                logs.show_new_lines(show)

    def _own_options(self, launcher: LauncherConfig, workers: int) -> list[str]:
        """Those that following and requeueing depend on. They come last, so they count."""
        warning = seconds_to_save(launcher)
        log = f"{str(self.files).replace('%', '%%')}/slurm-{'%A_%a' if workers else '%j'}.log"
        options = [f"--job-name={self.name}", f"--output={log}", f"--error={log}", f"--signal=B:USR1@{warning}"]
        options += [f"--array=0-{workers - 1}"] if workers else []
        return [*options, "--open-mode=append", "--requeue", "--export=ALL", "--ntasks-per-node=1", "--parsable"]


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


def seconds_to_save(launcher: LauncherConfig) -> int:
    """How long before its time is up a job is asked to pause."""
    return math.ceil(min(_MOST_SECONDS_TO_SAVE, (launcher.time or math.inf) / 4))


def _resources(launcher: LauncherConfig) -> list[str]:
    asked = {
        "nodes": launcher.nodes,
        "gres": launcher.gpus and f"gpu:{launcher.gpus}",
        "cpus-per-task": launcher.cpus,
        "mem": launcher.memory and f"{math.ceil(launcher.memory / 2**20)}M",
        "time": launcher.time and math.ceil(launcher.time / 60),
        "partition": launcher.partition,
    }
    options = [f"--{name}={value}" for name, value in asked.items() if value]
    if not isinstance(launcher.options, dict):
        return options + [word for text in launcher.options for word in shlex.split(text)]
    for name, value in launcher.options.items():
        if value is not None and value is not False:
            options.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return options


def _step_command(launcher: LauncherConfig, replicas: int) -> list[str]:
    """What comes before the verb."""
    # A node that ends first must not cut the leader's save short, nor leave the others waiting for it for hours.
    srun = ["srun", "--quiet", "--kill-on-bad-exit=0", "--wait=900"]
    srun += [f"--cpus-per-task={launcher.cpus}"] if launcher.cpus else []  # not every version takes it from the job
    if launcher.nodes == 1:
        return [*srun, sys.executable, "-m", "trainer"]
    if replicas % launcher.nodes:
        raise Refused(f"runner.replicas={replicas} cannot be shared evenly among launcher.nodes={launcher.nodes}.")
    return [*srun, sys.executable, "-P", "-m", "trainer.launch.slurm_node", str(replicas // launcher.nodes)]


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
