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
from trainer.sweep.plan import Plan, read_sweep
from trainer.sweep.preflight import Findings, rehearse
from trainer.sweep.scheduler import Scheduler
from trainer.sweep.slots import seats
from trainer.sweep.storage import open_database, open_journal, scrubbed
from trainer.sweep.study import Ledger


def run(plan: Plan) -> Result:
    if under_torchrun():
        raise Refused("A sweep starts its own processes. To use several machines, give each the same sweep.storage.")
    began = time.monotonic()
    with Display(plan) as display, ExitStack() as held:
        for text in plan.notices:
            display.notice(text)
        findings = rehearse(plan, display)
        identity, places = plan.identity(findings.fingerprints), seats(plan, findings)
        shared = open_database(plan.options.storage) if plan.options.storage else None
        folder = _claim_folder(plan, identity, held)
        study = read_sweep(folder)["study"] if is_sweep(folder) else identity
        try:
            with disk.writing(folder):
                name = f"{plan.options.name or plan.first.run.name}-{study}"
                ledger = Ledger(plan, shared or open_journal(folder), name, findings.higher_is_better)
                _begin(plan, folder, identity, study, ledger)
                display.begin(folder, findings.higher_is_better, len(places))
                with stop_requests() as stop:
                    Scheduler(plan, folder, ledger, places, display).run(stop)
                    result = Result(folder, seconds=time.monotonic() - began, signal=stop.signal)
                    return _conclude(plan, result, ledger, findings, display)
        except TrainerError:
            raise
        except Exception as error:  # from the database, most likely
            raise Failed(scrubbed(explain(error), plan.options.storage)) from None


def _claim_folder(plan: Plan, identity: str, held: ExitStack) -> Path:
    folder, is_shared = plan.first.run.dir or new_folder(plan.first.run.name), plan.options.storage is not None
    if not is_shared:  # machines that share a database may share the folder too
        held.enter_context(locked(folder))
    if not (is_sweep(folder) and (plan.first.run.resume or is_shared)):
        refuse_if_taken(folder)
    elif read_sweep(folder)["config_format"] != plan.config_format:
        raise Refused(f"The sweep in {folder} began in an earlier release. Continue it with `trainer resume {folder}`.")
    elif read_sweep(folder)["identity"] not in (None, identity):
        raise Refused(f"The sweep in {folder} began with another config or other data, so it cannot go on with this.")
    return folder


def _begin(plan: Plan, folder: Path, identity: str, study: str, ledger: Ledger) -> None:
    if (tried := len(ledger.entries())) > plan.settings and not ledger.is_shared:
        raise Refused(f"sweep.trials cannot become {plan.settings}: this sweep has begun {tried} already.")
    plan.save(folder, identity, study)
    Result(folder).write()


def _conclude(plan: Plan, result: Result, ledger: Ledger, findings: Findings, display: Display) -> Result:
    ranking = results.ranked(ledger.entries(), plan, findings.higher_is_better)
    best = results.winner(ranking, plan)
    results.write_table(result.dir, plan, ranking)
    if best:
        results.write_best(result.dir, plan, best)
        result.metrics = {plan.metric: best.score(plan.metric)[0]}
    ended = sum(entry.status(len(plan.repeats)) != "paused" for entry in ranking)
    is_over = ended >= plan.settings or (plan.is_open_ended and not result.signal)
    result.status = "paused" if not is_over else "finished" if best else "failed"
    result.write()
    display.conclude(result, ranking, best)
    return result
