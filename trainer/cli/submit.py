"""`fit`, `sweep` and `resume` under `launcher=slurm`: hand the same command to a job, and follow that."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainer import urls
from trainer.cli.arguments import Arguments
from trainer.config.compose import compose
from trainer.config.overrides import Override, escape, is_override, parse
from trainer.config.project import Project
from trainer.config.settings import Config, LauncherConfig
from trainer.config.validate import validate
from trainer.errors import Refused
from trainer.launch.sbatch import seconds_to_save
from trainer.launch.slurm import Jobs, Submission, require_slurm
from trainer.output import survive_closed_output
from trainer.remote.copies import fetch, is_not_weights
from trainer.report.text import command, harmless, short
from trainer.signals import Interrupted
from trainer.store.folder import RunFolder, is_sweep, new_folder, refuse_if_taken
from trainer.sweep.plan import Plan
from trainer.sweep.record import load_plan

_USUAL_WORKERS = 16


def wants_slurm(launcher: LauncherConfig) -> bool:
    if launcher.name is None and launcher != LauncherConfig():
        raise Refused(
            "The keys under `launcher` are for a cluster. Add launcher=slurm, or launcher=local to train here."
        )
    return launcher.name == "slurm"


def submit_fit(arguments: Arguments, config: Config, project: Project) -> int:
    folder = _folder_for(config)
    jobs, words = Jobs(folder), ["fit", *arguments.words, *_continuing(folder)]
    job = jobs.submit(words, config.launcher, Submission(project), _replicas(config))
    return _follow(jobs, job, config.launcher.wait)


def submit_sweep(arguments: Arguments, plan: Plan) -> int:
    launcher = plan.first.launcher
    _check_sweep(plan, launcher)
    folder = _folder_for(plan.first)
    jobs, words = Jobs(folder), ["sweep", *arguments.words, *_continuing(folder)]
    job = jobs.submit(words, launcher, Submission(plan.project, _workers(plan, folder)))
    return _follow(jobs, job, launcher.wait)


def resume_on_slurm(arguments: Arguments, folder: Path) -> int | None:
    """Follow the folder's jobs or, if they have ended, submit it as it was last time. None if it is to train here."""
    jobs = Jobs(folder)
    earlier = jobs.last_launcher()
    given = [override for override in arguments.overrides if _is_for_launcher(override)]
    if not (earlier or given):
        return None
    launcher = _launcher(earlier or {}, given)
    others = [override for override in arguments.overrides if not _is_for_launcher(override)]
    if earlier and (job := jobs.queued_job()):
        changes = replace(launcher, wait=True) != replace(_launcher(earlier, []), wait=True)
        if changes or any(override.key != "trust" for override in others):
            raise Refused(f"{folder} is in use by Slurm job {job}. To change it, first: scancel {job}")
        return _follow(jobs, job, launcher.wait)
    arguments.overrides = others
    if not wants_slurm(launcher):
        return None
    require_slurm()
    words = [word for word in arguments.words if is_override(word) and not _is_for_launcher(parse(word))]
    words = ["resume", _location(folder), *words]
    if is_sweep(fetch(folder, is_not_weights)):
        plan = load_plan(folder, others)
        _check_sweep(plan, launcher)
        job = jobs.submit(words, launcher, Submission(workers=_workers(plan, folder)))
    else:
        job = jobs.submit(words, launcher, Submission(), _replicas(RunFolder(folder).open_config(others)))
    return _follow(jobs, job, launcher.wait)


def _is_for_launcher(override: Override) -> bool:
    return override.key.partition(".")[0] == "launcher"


def _launcher(earlier: dict[str, object], given: Sequence[Override]) -> LauncherConfig:
    start = compose([Override(f"launcher.{key}", value) for key, value in earlier.items() if key != "wait"])
    draft = compose(given, start)
    return validate(draft.resolved(), draft.origins).launcher


def _folder_for(config: Config) -> Path:
    """The job continues whatever is in its folder, so what `fit` would refuse is refused here."""
    require_slurm()
    if config.run.dir is None:
        return new_folder(config.run.name)
    if not config.run.resume:
        top_files = fetch(config.run.dir, wanted=lambda name: name.count("/") == 1, missing_ok=True)
        refuse_if_taken(top_files)
    return config.run.dir


def _continuing(folder: Path) -> list[str]:
    return [f"run.dir={escape(_location(folder))}", "run.resume=true"]


def _location(folder: Path) -> str:
    copy = urls.copy_of(folder)
    return copy.url if copy else str(folder.absolute())


def _replicas(config: Config) -> int:
    return 0 if config.runner.replicas == "auto" else config.runner.replicas


def _workers(plan: Plan, folder: Path) -> int:
    """A URL has one writer, so a sweep there is a single job, which runs its trials as one machine would."""
    if urls.copy_of(folder):
        return 0
    return min(plan.settings, _USUAL_WORKERS if plan.options.parallel == "auto" else plan.options.parallel)


def _check_sweep(plan: Plan, launcher: LauncherConfig) -> None:
    if launcher.nodes > 1:
        raise Refused("launcher.nodes: a trial runs on one node. sweep.parallel sets how many jobs run at once.")
    if launcher.time and (plan.options.time_limit or 0) > launcher.time - seconds_to_save(launcher):
        raise Refused("sweep.time_limit would never be reached: it starts again with each job. Raise launcher.time.")


def _follow(jobs: Jobs, job: str, waits: bool) -> int:
    survive_closed_output()
    advice = f"Follow it with: {command('resume', short(jobs.folder))}\nPause it with:  scancel {job}"
    _show(f"Slurm job {job} logs to {short(jobs.files)}/slurm-{job}*.log")
    if not waits:
        _show(advice)
        return 0
    try:
        return jobs.follow(job, _show)
    except Interrupted:
        _show(f"\nSlurm job {job} goes on.\n{advice}")
        raise


def _show(text: str) -> None:
    print(harmless(text), flush=True)
