"""`trainer fit`, `trainer sweep` and `trainer resume`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from trainer.cli import submit
from trainer.cli.arguments import Arguments
from trainer.cli.importing import importing
from trainer.config.project import Project
from trainer.config.settings import Config
from trainer.errors import Refused
from trainer.launch.mirror import Mirror
from trainer.launch.slurm import RECORD_FILE, Jobs, Submission
from trainer.output import survive_closed_output
from trainer.report.loggers import WithLoggers
from trainer.report.terminal import Terminal
from trainer.store.folder import RUNS, RunFolder, find_runs, is_sweep
from trainer.store.result import UNFINISHED, Result
from trainer.sweep.plan import Plan
from trainer.sweep.record import load_plan


def run_fit(arguments: Arguments) -> int:
    submission = Submission.received()
    project = submission.project if submission and submission.project else Project.of(arguments.overrides)
    config, notices = arguments.config(project)
    if not submission and submit.wants_slurm(config.launcher):
        return submit.submit_fit(arguments, config, project)
    with Mirror(config.run.dir, config.run.resume, pauses=True) as mirror:
        return _fit(lambda: config, mirror, notices)


def run_resume(arguments: Arguments) -> int:
    arguments.at_most(1)
    if any(override.key in ("config", "run.dir", "run.resume") for override in arguments.overrides):
        raise Refused("`trainer resume DIR` takes its config and folder from DIR: config= and run.dir= do not apply.")
    folder = arguments.paths[0] if arguments.paths else _newest_unfinished()
    submission = Submission.received()
    if not submission and (status := submit.resume_on_slurm(arguments, folder)) is not None:
        return status
    with Mirror(folder, resumes=True, pauses=True) as mirror:
        with importing():
            from trainer.runner.distributed import under_torchrun

        if not under_torchrun():  # where the ranks meet first, so that all of them hear of a refusal
            mirror.wait_until_ready()
        if is_sweep(folder) and not under_torchrun():
            return _sweep(load_plan(folder, arguments.overrides), mirror, submission)
        return _fit(lambda: RunFolder(folder).open_config(arguments.overrides), mirror)


def run_sweep(arguments: Arguments) -> int:
    arguments.at_most(0)
    submission = Submission.received()
    plan = Plan.of(arguments.overrides, submission.project if submission else None)
    if not submission and submit.wants_slurm(plan.first.launcher):
        return submit.submit_sweep(arguments, plan)
    with Mirror(plan.first.run.dir, plan.first.run.resume or bool(plan.options.storage), pauses=True) as mirror:
        return _sweep(plan, mirror, submission)


def _fit(read_config: Callable[[], Config], mirror: Mirror, notices: Sequence[str] = ()) -> int:
    survive_closed_output()
    with importing():
        from trainer.launch.fit import fit

    def read_config_when_ready() -> Config:
        mirror.wait_until_ready()
        return read_config()

    with Terminal() as terminal, WithLoggers(terminal) as observer:
        if os.environ.get("RANK", "0") == "0":
            for text in notices:
                terminal.notice(text)
        result = mirror.end(fit(read_config_when_ready, observer))
    return 128 + result.signal if result.signal else 0


def _sweep(plan: Plan, mirror: Mirror, submission: Submission | None) -> int:
    plan.is_array_job = bool(submission and submission.workers)
    survive_closed_output()
    with importing():
        from trainer.sweep.run import run

    mirror.wait_until_ready()
    result = mirror.end(run(plan))
    return 128 + result.signal if result.signal else int(result.status == "failed")


def _newest_unfinished() -> Path:
    unfinished = [path for path in find_runs(RUNS) if Result.read(path).status in UNFINISHED]
    submitted = [file.parent for file in RUNS.rglob(RECORD_FILE) if not file.with_name("result.json").exists()]
    unfinished += [folder for folder in submitted if Jobs(folder).last_launcher() and Jobs(folder).queued_job()]
    if not unfinished:
        raise Refused(f"There is no unfinished run under {RUNS}/. Name a folder: trainer resume DIR.")
    return max(unfinished, key=lambda path: path.stat().st_mtime_ns)
