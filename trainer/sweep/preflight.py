"""Before any trial starts, take one step in a child: to refuse what none could do, fill the cache, and size a trial."""

import importlib
import random
import resource
import sys
import sysconfig
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import wait

import psutil
import torch

from trainer.config.component import located
from trainer.config.saved import with_values
from trainer.engine.events import Observer
from trainer.engine.recipes.rules import apply_recipe
from trainer.engine.setup.build import build
from trainer.engine.setup.monitor import monitor_direction
from trainer.engine.setup.prepare import load_data, wants_range_test, with_every_default
from trainer.engine.step import Stepper
from trainer.errors import Refused, Unwritable
from trainer.launch.subprocess import Child
from trainer.runner.choices import choose
from trainer.runner.group import Group
from trainer.runner.runner import Runner
from trainer.signals import Interrupted
from trainer.sweep.identity import Identity
from trainer.sweep.plan import Plan
from trainer.sweep.space import Setting
from trainer.sweep.variants import identify

_ATTEMPTS = 16


@dataclass
class Findings:
    higher_is_better: bool
    identity: Identity
    memory: int  # bytes that one trial adds
    fit_on_gpu: int | None  # how many trials one GPU has room for
    libraries: list[str]  # the installed modules that a trial imports


def preflight(plan: Plan, observer: Observer) -> Findings:
    """Settings are tried until one works, since the fault of one setting must fail only its own trials."""
    failures = []
    for setting in _settings_to_try(plan):
        with closing(Child("The first check", partial(_take_one_step, plan, setting), observer)) as child:
            while not child.done:
                wait([child.connection], timeout=1)
                child.receive()
        if isinstance(child.outcome, Findings):
            for name in child.outcome.libraries:  # imported once here, they are inherited by every trial
                with suppress(Exception):
                    importlib.import_module(name)
            return child.outcome
        if isinstance(child.outcome, Interrupted | Unwritable):
            raise child.outcome
        failures.append(child.outcome)
    raise Refused(str(failures[0]))


def _settings_to_try(plan: Plan) -> list[Setting]:
    """The first setting, and then others drawn at random."""
    generator, settings = random.Random(0), [plan.first_setting]
    for _ in range(_ATTEMPTS - 1):
        setting = {dimension.key: dimension.at(generator.random()) for dimension in plan.space}
        if setting not in settings:
            settings.append(setting)
    return settings


def _take_one_step(plan: Plan, setting: Setting, observer: Observer) -> Findings:
    modules, resident = set(sys.modules), psutil.Process().memory_info().rss
    planned = plan.trial_config(setting | plan.repeats[0])
    config = with_every_default(planned)
    config = with_values(config, {"optim.lr": 1e-3}) if wants_range_test(config) else config
    runner = Runner(choose(replace(config.runner, replicas=1, compile=False)), Group())
    with runner.tuned():
        data = load_data(config, observer)
        state = build(apply_recipe(config, data)[0], data, runner, observer)
        if not (splits := state.loader.validation_splits):
            raise Refused("A sweep ranks its trials on a validation split, and this data has none.")
        mode = config.train.monitor_mode if plan.metric == config.train.monitor else "auto"
        where = located("sweep.metric", config.origins)
        higher_is_better = monitor_direction(plan.metric, mode, where, state.task, state.dry_run, splits)
        state.modes.train()
        with closing(state.loader.steps("train", workers=0)) as steps:
            Stepper(state)(next(steps))
    fit_on_gpu = None
    if runner.device.type == "cuda":
        # A process holds about a gigabyte of CUDA's own, besides its tensors.
        fit_on_gpu = 1 + torch.cuda.mem_get_info()[0] // (torch.cuda.max_memory_reserved() + 2**30)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    files = {name: getattr(module, "__dict__", {}).get("__file__") or "" for name, module in list(sys.modules.items())}
    libraries = [name for name, file in files.items() if name not in modules and file.startswith(installed)]
    fingerprints = data.fingerprints
    del data, state  # to make room for any other data that is swept
    identity = identify(plan, planned, fingerprints, observer)
    return Findings(higher_is_better, identity, max(1, peak - resident), fit_on_gpu, libraries)
