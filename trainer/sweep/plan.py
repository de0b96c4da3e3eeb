"""What a sweep is: a config to start from, the keys that it varies, and its own settings."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.config.build import with_defaults
from trainer.config.compose import compose
from trainer.config.draft import Draft
from trainer.config.files import map_text
from trainer.config.overrides import Override, Swept, escape
from trainer.config.project import Project
from trainer.config.settings import DEFAULT_OPTIONS, MAX_TRIALS, Config
from trainer.config.validate import validate
from trainer.errors import Refused
from trainer.store import migrate
from trainer.store.folder import FORMAT
from trainer.sweep.space import Dimension, Setting, conceal_choices, dimensions, grid_size

_SEARCH_TRIALS = 20
_VALUES_CHECKED = 50  # of each key, before the sweep starts


@dataclass
class Plan:
    project: Project
    fixed: list[Override]
    space: list[Dimension]  # without the seeds, which repeat a setting and do not make a new one
    seeds: list[int]
    urls: dict[str, str] = field(default_factory=dict, repr=False)  # the swept URLs that `space` has without secrets
    start: Draft | None = None  # stands for the config file, where only what that composed to was stored
    config_format: int = FORMAT  # of the release that began the sweep, whose behaviour later trials keep
    is_stored: bool = False  # read from the sweep's folder, and not given by a command
    is_array_job: bool = False  # one of the Slurm jobs that share the sweep's folder and the study in it

    def __post_init__(self) -> None:
        self.first_setting = {dimension.key: dimension.at(0) for dimension in self.space}
        self.first, self.notices = self._composed(self.first_setting)
        self.options = options = self.first.sweep
        folds = [{"data.fold": [fold + 1, options.folds]} for fold in range(options.folds or 0)]
        seeds = [{"seed": seed} for seed in self.seeds]
        self.repeats: list[Setting] = [seed | fold for seed in seeds or [{}] for fold in folds or [{}]]
        metric = options.metric or self.first.train.monitor
        self.metric = metric if "/" in metric else f"val/{metric}"
        usual_sampler = "tpe" if grid_size(self.space) is None else "grid"
        self.sampler = usual_sampler if options.sampler == "auto" else options.sampler
        self.prunes = self.sampler != "grid" if options.prune == "auto" else options.prune
        self.is_open_ended = self.sampler != "grid" and not options.trials and options.time_limit is not None
        self.settings = self._count_settings()
        if self.settings * len(self.repeats) > MAX_TRIALS:
            raise Refused(f"This sweep has {self.settings * len(self.repeats):,} trials; the limit is {MAX_TRIALS:,}.")

    @classmethod
    def of(cls, overrides: Sequence[Override], project: Project | None = None) -> "Plan":
        single = [override for override in overrides if not isinstance(override.value, Swept)]
        project = replace(project or Project.of(single), is_sweep=True)
        space, urls = conceal_choices(dimensions(overrides, project))
        swept = {dimension.key: dimension for dimension in space}
        fixed = [override for override in single if override.key != "config" and override.key not in swept]
        seeds = swept.pop("seed", Dimension("seed", [])).choices
        if seeds is None:
            raise Refused("seed takes a list, such as 0,1,2, over which each setting is repeated.")
        plan = cls(project, fixed, list(swept.values()), seeds, urls)
        if not space and not plan.options.folds:
            raise Refused("There is nothing to sweep. Give a key several values, as in optim.lr=1e-3,1e-2.")
        for dimension in space:
            plan._check_values(dimension)
        return plan

    @property
    def is_shared(self) -> bool:
        """Whether other processes may be running this sweep's trials too."""
        return self.options.storage is not None or self.is_array_job

    def config(self, setting: Setting, folder: Path | None = None) -> Config:
        """The config of a trial. Its `folder` is what `${hydra:runtime.output_dir}` stands for."""
        return self._composed(setting | ({"run.dir": escape(str(folder))} if folder else {}))[0]

    def trial_config(self, setting: Setting, folder: Path | None = None) -> Config:
        """The same with the paths that our classes take made absolute, for which it must import them."""
        config = self.config(setting, folder)
        slots = {name: getattr(config, name) for name in DEFAULT_OPTIONS}
        ours = {name: slot for name, slot in slots.items() if slot.component.is_ours}
        with self._where_it_began():
            filled: Any = {name: replace(slot, component=with_defaults(slot.component)) for name, slot in ours.items()}
        return replace(config, **filled)

    def _composed(self, setting: Setting) -> tuple[Config, list[str]]:
        added = {dimension.key for dimension in self.space if dimension.add}
        values = map_text(setting, lambda text: self.urls.get(text, text))
        swept = [Override(key, value, origin="swept", add=key in added) for key, value in values.items()]
        with self._where_it_began():
            draft = compose([*self.fixed, *swept], self.start, self.project)
            stored = migrate.config(draft.resolved(), self.config_format)
            origins = draft.origins | dict.fromkeys(stored.changed, "as when the sweep began")
            return validate(stored.values, origins), draft.notices + stored.notices

    def _where_it_began(self) -> contextlib.AbstractContextManager[None]:
        """Relative paths start there or, if the sweep has moved along with its data, here."""
        return contextlib.chdir(self.project.cwd if self.project.cwd.is_dir() else Path.cwd())

    def _count_settings(self) -> int:
        if self.sampler != "grid":
            return self.options.trials or (MAX_TRIALS // len(self.repeats) if self.is_open_ended else _SEARCH_TRIALS)
        size = grid_size(self.space)
        if size is None:
            raise Refused("sweep.sampler=grid cannot cover an interval. List the values, or use tpe or random.")
        return min(size, self.options.trials or size)

    def _check_values(self, dimension: Dimension) -> None:
        count = len(dimension.choices) if dimension.choices else 3
        if not self.project.search.options(dimension.key.partition("@")[0]):  # every option's file is to be stored
            count = min(count, _VALUES_CHECKED)
        # Off the round shares, so that an interval of floats does not pass for whole numbers by chance.
        for share in ((index + 0.382) / count for index in range(count)):
            try:
                self.config(self.first_setting | {dimension.key: dimension.at(share)})
            except Refused as refusal:
                whole = dimension.interval and "whole number" in str(refusal)
                raise Refused(f"{refusal}{' Write int(interval(low,high)).' if whole else ''}") from None
