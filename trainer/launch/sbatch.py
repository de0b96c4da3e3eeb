"""What `sbatch` is given: the batch script, which requeues itself, and the options."""

import math
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from trainer.config.settings import LauncherConfig
from trainer.errors import Refused

_MOST_SECONDS_TO_SAVE = 120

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


def script(words: Sequence[str], folder: Path, launcher: LauncherConfig, replicas: int) -> str:
    """The script that runs `trainer WORDS` with so many replicas over all nodes, or with one on each GPU if 0."""
    command = shlex.join([*_step_command(launcher, replicas), *words])
    return f"#!/bin/bash\nfolder={shlex.quote(str(folder))}\ncommand=({command})\n{_SCRIPT}"


def options(launcher: LauncherConfig, job_name: str, log_folder: Path, workers: int) -> list[str]:
    """The user's options, and then those that following and requeueing depend on, since the last ones count."""
    log = f"{str(log_folder).replace('%', '%%')}/slurm-{'%A_%a' if workers else '%j'}.log"
    return [
        *_resources(launcher),
        *([f"--array=0-{workers - 1}"] if workers else []),
        f"--job-name={job_name}",
        f"--output={log}",
        f"--error={log}",
        "--open-mode=append",
        f"--signal=B:USR1@{seconds_to_save(launcher)}",
        "--requeue",
        "--export=ALL",
        "--ntasks-per-node=1",
        "--parsable",
    ]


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
    chosen = [f"--{name}={value}" for name, value in asked.items() if value]
    if not isinstance(launcher.options, dict):
        return chosen + [word for text in launcher.options for word in shlex.split(text)]
    for name, value in launcher.options.items():
        if value is not None and value is not False:
            chosen.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return chosen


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
