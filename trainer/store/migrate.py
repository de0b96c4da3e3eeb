"""Turn what an earlier release stored into today's format. Nothing behind this file asks for a format's number.

There is one step for each format and file, and `_config_from_2` turns format 2 into format 3. A step says the old
behaviour as values, in the config or in the encoder's record. Steps work on plain JSON, since a stored run may be a
stranger's: they import and build nothing that it names. Opening a run leaves its files as they are.
"""

import copy
import os
from dataclasses import dataclass, field
from typing import Any

from trainer.config.options import option_name
from trainer.store.result import higher_is_better

Json = dict[str, Any]


@dataclass
class StoredConfig:
    """A config's plain values, by dotted key. Those of a sweep's trial hold only the keys that the user set."""

    values: Json
    changed: Json = field(default_factory=dict)  # the keys that the steps set
    notices: list[str] = field(default_factory=list)  # fixes that a resumed run goes on with, and must announce

    def get(self, key: str, default: Any = None) -> Any:
        node: Any = self.values
        for name in key.split("."):
            node = node.get(name) if isinstance(node, dict) else None
        return default if node is None else node

    def option(self, slot: str) -> str:
        """What fills a slot: one of our options, such as `data/table`, or the dotted name of another class."""
        return option_name(str(self.get(f"{slot}._target_")))

    def set(self, key: str, value: Any) -> None:
        *sections, name = key.split(".")
        node = self.values
        for section in sections:
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[name] = self.changed[key] = value

    def set_default(self, key: str, value: Any) -> None:
        """Set the key unless it has a value."""
        if self.get(key) is None:
            self.set(key, value)

    def pop(self, key: str) -> Any:
        section, _, name = key.rpartition(".")
        parent = self.get(section) if section else self.values
        return parent.pop(name, None) if isinstance(parent, dict) else None


def config(values: Json, version: int) -> StoredConfig:
    """`config.yaml`, or the values that a sweep composed for a trial."""
    stored = StoredConfig(copy.deepcopy(values))
    if version <= 1:
        _config_from_1(stored)
    if version <= 2:
        _config_from_2(stored)
    return stored


def preprocessing(fitted: Any, version: int, config: StoredConfig, record: Json) -> Any:
    """`preprocessing.json`, as an encoder's record. `config` and `record` are in today's format."""
    return _preprocessing_from_2(fitted, config, record) if version <= 2 else fitted


def checkpoint(parts: Json, version: int) -> Json:
    """The parts of a checkpoint, or some of them."""
    return _checkpoint_from_2(parts) if version <= 2 and "progress" in parts else parts


def sweep(saved: Json, version: int) -> Json:
    """`sweep.json`."""
    return _sweep_from_2(saved, version) if version <= 2 else saved


def _config_from_1(config: StoredConfig) -> None:
    schedule = config.option("schedule")
    if not schedule.startswith("schedule/"):
        config.set_default("schedule.interval", "step")  # a torch scheduler moved at every step, unasked
    if "Plateau" in schedule and config.get("schedule.mode"):
        _drop_mode_against_monitor(config)


def _drop_mode_against_monitor(config: StoredConfig) -> None:
    """Without its `mode`, ReduceLROnPlateau is given the direction of `train.monitor`."""
    monitor, direction = str(config.get("train.monitor", "val/loss")), config.get("train.monitor_mode", "auto")
    if direction == "auto":
        direction = {True: "max", False: "min", None: None}[higher_is_better(monitor)]
    if config.get("schedule.mode") != direction:
        config.pop("schedule.mode")
        config.notices.append(f"schedule.mode is dropped: from here on the plateau follows the direction of {monitor}.")


def _config_from_2(config: StoredConfig) -> None:
    """Module paths need no line here, since `config/options.py` knows the former ones wherever they are written."""
    config.set_default("data.split_seed", config.get("seed", 0))
    config.set_default("data.split_by_class_names", True)
    config.set_default("data.ignore_index", -100)  # any other ignored label was a class, and has a row in the head
    if config.option("data") in ("data/arrays", "data/mnist", "data/custom"):
        config.set_default("data.most_classes", 20)
    if config.option("data") == "data/series":
        _series_from_2(config)
    if config.option("data") in ("data/images", "data/text"):
        config.set("data.follow_links", False)
    if fixes := _fixes_since_2(config):
        config.notices.append(f"This run began under an earlier release. From here on, {'; '.join(fixes)}.")


def _fixes_since_2(config: StoredConfig) -> list[str]:
    """The faults in training that this run may have had. Whether it did lies in code, which the config only names."""
    is_own = {slot: "/" not in config.option(slot) and config.get(f"{slot}._target_") for slot in ("model", "task")}
    fixes = {
        "any generator that the dataset owns is seeded for each sample": config.option("data") == "data/custom",
        "padding is left out of the layers": config.option("model") == "model/sequential",
        "a layer that the constructor put in eval mode stays there": is_own["model"],
        "a loss that is a sum or couples samples is computed over the whole step": is_own["task"]
        or config.get("task.loss"),
        "any parameters of the task are trained": is_own["task"],
    }
    return [fix for fix, may_apply in fixes.items() if may_apply]


def _series_from_2(config: StoredConfig) -> None:
    """The rows were one evenly spaced series, with no season and no MASE."""
    time = config.get("data.time")
    config.set("data.time", [] if time is None else [time])
    for key, value in {"data.id": [], "data.frequency": "rows", "data.season": 1}.items():
        config.set(key, value)
    if config.get("task._target_") is None or config.option("task") in ("task/auto", "task/forecasting"):
        config.set_default("task.metrics", ["mse", "rmse", "mae"])


def _preprocessing_from_2(fitted: Json, config: StoredConfig, record: Json) -> Json:
    """The record now names its kind and holds its target.

    Classes that format 1 took for different, though only their spelling is, stay apart because the target lists them.
    """
    schema = record["schema"]
    encoder = {name: value for name, value in fitted.items() if name not in ("joins_spellings", "inputs", "targets")}
    if "features" in fitted:
        encoder |= {"kind": "table", "target_columns": fitted["targets"], "missing": config.get("data.missing", [])}
    elif "times" in fitted:
        kinds = {column["name"]: column["kind"] for column in fitted["columns"]}
        roles = ["date" if kinds[name] == "date" else "number" for name in fitted["times"][:1]] + ["clock"]
        layout = {"times": dict(zip(encoder.pop("times"), roles, strict=False)), "numbers": fitted["inputs"]}
        encoder |= {"kind": "series", "input": schema["inputs"]["input"], "layout": layout}
    elif "channels" in fitted:
        encoder["kind"] = "images"
    elif schema["target"]["vocab_size"]:
        encoder["kind"] = "text"
        encoder.pop("column", None)  # left by a classifier that this run started from
    else:
        encoder["kind"] = "documents"
    return encoder | {"version": 1, "target": schema["target"]}


def _checkpoint_from_2(parts: Json) -> Json:
    progress = parts["progress"] | parts.pop("stepper")
    unlogged = [progress.pop("unlogged_loss"), progress.pop("unlogged_count")]
    return parts | {"progress": progress, "means": {"loss": unlogged}}


def _sweep_from_2(saved: Json, version: int) -> Json:
    # What the config file composed to was stored, and no files.
    start, cwd = dict(saved["start"]), saved["cwd"] if os.path.isdir(saved["cwd"]) else os.getcwd()
    folders = [*filter(None, [start.pop("folder")]), os.path.join(cwd, "configs"), "."]
    project: Json = {"folders": folders, "primary": None, "cwd": cwd, "began": 0, "files": {}}
    # A swept key may choose the class, so each trial's values go through `config` once they are composed.
    # The old identity was a digest of the old keys, which cannot be taken again. It lives on as the study's name.
    identity = {"study": saved["identity"], "identity": None}
    return saved | {"start": start, "project": project, "config_format": version} | identity
