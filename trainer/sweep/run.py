"""A sweep from start to finish. This process only imports and forks: were it to compute, its children could hang."""

import time
from contextlib import ExitStack
from pathlib import Path

from trainer import disk
from trainer.errors import Failed, Refused, TrainerError, explain
from trainer.runner.distributed import under_torchrun
from trainer.signals import stop_requests
from trainer.store.folder import is_sweep, locked, new_folder, refuse_if_taken
from trainer.store.result import Result
from trainer.sweep import results
from trainer.sweep.display import Display
from trainer.sweep.identity import Identity
from trainer.sweep.plan import Plan
from trainer.sweep.preflight import preflight
from trainer.sweep.record import read_sweep, save_plan
from trainer.sweep.scheduler import Scheduler
from trainer.sweep.slots import divide_machine
from trainer.sweep.storage import open_database, open_journal
from trainer.sweep.study import Study


def run(plan: Plan) -> Result:
    if under_torchrun():
        raise Refused("A sweep starts its own processes. To use several machines, give each the same sweep.storage.")
    began = time.monotonic()
    with Display(plan) as display, ExitStack() as held:
        for text in plan.notices:
            display.notice(text)
        findings = preflight(plan, display)
        identity, slots = findings.identity, divide_machine(plan, findings)
        database = open_database(plan.options.storage) if plan.options.storage else None
        folder = _claim_folder(plan, held)
        study_id = _rejoin(plan, folder, identity, display) if is_sweep(folder) else identity.digest()
        try:
            with disk.writing(folder):
                name = f"{plan.options.name or plan.first.run.name}-{study_id}"
                study = Study(plan, database or open_journal(folder, plan.is_shared), name, findings.higher_is_better)
                _refuse_fewer_trials(plan, study)
                save_plan(plan, folder, identity.to_json(), study_id)
                Result(folder).write()
                display.begin(folder, findings.higher_is_better, len(slots))
                with stop_requests(patience=None) as stop:
                    Scheduler(plan, folder, study, identity, slots, display).run(stop)
                    result = Result(folder, seconds=time.monotonic() - began, signal=stop.signal)
                    if plan.is_array_job and study.others_are_working():
                        return result  # the last job to end ranks the trials
                    return _conclude(plan, result, study, findings.higher_is_better, display)
        except TrainerError:
            raise
        except Exception as error:  # from the database, most likely
            raise Failed(explain(error)) from None


def _claim_folder(plan: Plan, held: ExitStack) -> Path:
    folder = plan.first.run.dir or new_folder(plan.first.run.name)
    if not plan.is_shared:  # machines that share a study may share the folder too
        held.enter_context(locked(folder))
    try:
        refuse_if_taken(folder)
    except Refused:  # asked in this order, since another machine may be beginning the sweep at this moment
        if not (is_sweep(folder) and (plan.first.run.resume or plan.is_shared)):
            raise
    return folder


def _rejoin(plan: Plan, folder: Path, identity: Identity, display: Display) -> str:
    """The name of the folder's study, if that is this sweep's."""
    saved = read_sweep(folder)
    if saved["config_format"] != plan.config_format:
        raise Refused(f"The sweep in {folder} began in an earlier release. Continue it with `trainer resume {folder}`.")
    for text in identity.check_against(saved["identity"], folder, plan.is_stored):
        display.notice(text)
    return saved["study"]


def _refuse_fewer_trials(plan: Plan, study: Study) -> None:
    if (begun := len(study.candidates())) > plan.settings and not study.is_shared:
        raise Refused(f"sweep.trials cannot become {plan.settings}: this sweep has begun {begun} already.")


def _conclude(plan: Plan, result: Result, study: Study, higher_is_better: bool, display: Display) -> Result:
    ranking = results.ranked(study.candidates(), plan, higher_is_better)
    best = results.winner(ranking, plan)
    results.write_table(result.dir, plan, ranking)
    if best:
        results.write_best(result.dir, plan, best)
        result.metrics = {plan.metric: best.score(plan.metric)[0]}
    ended = sum(candidate.status(len(plan.repeats)) != "paused" for candidate in ranking)
    if ended >= plan.settings or (plan.is_open_ended and not result.signal):
        result.status = "finished" if best else "failed"
    else:
        result.status = "paused"
    result.write()
    display.conclude(result, ranking, best)
    return result
