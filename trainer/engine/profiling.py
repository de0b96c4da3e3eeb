"""`train.profile=true`: where the time of a few steps goes."""

import os
from collections.abc import Callable

import torch

from trainer.engine.callbacks import Callback, Run

_WARM_UP_STEPS = 2
_PROFILED_STEPS = 5
_SHOWN = 10
_LOG_LEVEL = "KINETO_LOG_LEVEL"


class Profiler(Callback):
    def __init__(self, total_steps: int | None, notice: Callable[[str], None]) -> None:
        self.total_steps = total_steps
        self.notice = notice
        self.first_step = 0
        self.profile: torch.profiler.profile | None = None

    def on_start(self, run: Run) -> None:
        self.first_step = run.step + _WARM_UP_STEPS
        if self.total_steps:  # a short run has no steps to spare
            self.first_step = max(run.step, min(self.first_step, self.total_steps - _PROFILED_STEPS))
        self.after_step(run)

    def after_step(self, run: Run) -> None:
        if run.step == self.first_step:
            self.profile = _started_profile()
        elif run.step == self.first_step + _PROFILED_STEPS:
            self.on_end(run)

    def on_end(self, run: Run) -> None:
        profile, self.profile = self.profile, None
        if profile is None:
            return
        profile.stop()
        if steps := run.step - self.first_step:
            trace = run.dir / "profile.json"
            profile.export_chrome_trace(str(trace))
            self.notice(f"Profile of {steps} steps. Its trace is the run's {trace.name}.\n{_costliest(profile, steps)}")


def _started_profile() -> torch.profiler.profile:
    """torch's profiler prints notes to itself, unless its level says otherwise when it first starts."""
    is_level_chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    profile = torch.profiler.profile()
    profile.start()
    if not is_level_chosen:
        del os.environ[_LOG_LEVEL]
    return profile


def _costliest(profile: torch.profiler.profile, steps: int) -> str:
    """A line for each of the operations that took longest, on the GPU if there is one."""
    events = profile.key_averages()
    on_gpu = any(event.self_device_time_total for event in events)
    times = {event.key: event.self_device_time_total if on_gpu else event.self_cpu_time_total for event in events}
    lines = [f"{'share':>7} {'ms a step':>10}  operation"]
    for name in sorted(times, key=times.__getitem__, reverse=True)[:_SHOWN]:
        lines.append(f"{times[name] / sum(times.values()):7.1%} {times[name] / 1000 / steps:10.3f}  {name}")
    return "\n".join(lines)
