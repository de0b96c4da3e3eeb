"""Every key of a config, with its type and default. Keys that a slot does not list are arguments of its `_target_`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from trainer.config.coerce import Bytes, Seconds, Within
from trainer.config.component import Component

Auto = Literal["auto"]
Count = Annotated[int, Within(at_least=1, below=2**62)]
Index = Annotated[int, Within(at_least=0, below=2**63)]
Parallelism = Annotated[int, Within(at_least=1, below=1025)]
Fraction = Annotated[float, Within(at_least=0, below=1)]
Positive = Annotated[float, Within(above=0)]
NonNegative = Annotated[float, Within(at_least=0)]
Repeats = Annotated[int, Within(at_least=2, below=1001)]

MAX_TRIALS = 10_000
# The option each slot starts from.
DEFAULT_OPTIONS = {"data": "arrays", "model": "mlp", "task": "auto", "optim": "adamw", "schedule": "constant"}
# These describe one invocation, not the run, so its config.yaml leaves them out.
TRANSIENT_KEYS = ("train.stop_at", "train.time_limit", "run.dir", "run.resume", "trust")


@dataclass(frozen=True)
class Slot:
    component: Component


@dataclass(frozen=True)
class DataConfig(Slot):
    path: tuple[Path, ...] | None = None
    val_path: tuple[Path, ...] | None = None
    test_path: tuple[Path, ...] | None = None
    val_fraction: Fraction | None = None
    test_fraction: Fraction | None = None
    fold: tuple[Count, Count] | None = None  # [2, 5] validates on the second of five folds
    batch_size: Count = 64
    workers: Literal["auto", 0] | Parallelism = "auto"
    memory_limit: Bytes | None = None


@dataclass(frozen=True)
class ModelConfig(Slot):
    weights: Path | None = None  # a run or a safetensors file to start from


@dataclass(frozen=True)
class TaskConfig(Slot):
    # A loss and metrics suit one task, so they go when another task is chosen.
    loss: str | Component | None = field(default=None, metadata={"follows_target": True})
    metrics: tuple[str | Component, ...] | None = field(default=None, metadata={"follows_target": True})
    output: int | str | None = None


@dataclass(frozen=True)
class GroupConfig:
    match: str
    lr: NonNegative | None = None
    weight_decay: NonNegative | None = None


@dataclass(frozen=True)
class OptimConfig(Slot):
    groups: tuple[GroupConfig, ...] = ()
    freeze: tuple[str, ...] = ()


@dataclass(frozen=True)
class ScheduleConfig(Slot):
    warmup: NonNegative = 0
    interval: Literal["step", "epoch"] | None = field(default=None, metadata={"follows_target": True})


@dataclass(frozen=True)
class TrainConfig:
    epochs: Count | None = 10
    steps: Count | None = None
    monitor: str = "val/loss"
    monitor_mode: Literal["auto", "min", "max"] = "auto"
    patience: Count | None = None
    stop_at: Index | None = None
    time_limit: Seconds | None = None
    micro_batch_size: Count | Auto | None = None
    clip_norm: Positive | None = None
    ema: Fraction | None = None
    log_every: Count = 50
    eval_every: Count | None = None


@dataclass(frozen=True)
class RunnerConfig:
    device: tuple[Index, ...] | str = "auto"
    replicas: Parallelism | Auto = "auto"
    threads: Parallelism | Auto = "auto"
    precision: Literal["auto", "fp32", "fp64", "bf16", "fp16"] = "auto"
    compile: bool | Auto = "auto"


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: Count | None = None
    every_minutes: Positive | None = 5
    keep: Count = 2


@dataclass(frozen=True)
class RunConfig:
    name: str = "run"
    dir: Path | None = None
    resume: bool = False
    code: tuple[Path, ...] = ()


@dataclass(frozen=True)
class SweepConfig:
    space: dict[str, Any] = field(default_factory=dict)
    trials: Count | None = None
    time_limit: Seconds | None = None
    parallel: Parallelism | Auto = "auto"
    per_gpu: Parallelism = 1
    sampler: Literal["auto", "grid", "random", "tpe"] = "auto"
    prune: bool | Auto = "auto"
    metric: str | None = None
    folds: Repeats | None = None
    storage: str | None = None
    name: str | None = None
    heartbeat: Positive = 15


@dataclass(frozen=True)
class Config:
    data: DataConfig
    model: ModelConfig
    task: TaskConfig
    optim: OptimConfig
    schedule: ScheduleConfig
    seed: Index = 0
    recipe: Literal["table", "images", "text", "series", "pretrained"] | None = None
    train: TrainConfig = TrainConfig()
    runner: RunnerConfig = RunnerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    run: RunConfig = RunConfig()
    sweep: SweepConfig = field(default_factory=SweepConfig)
    loggers: tuple[Literal["tensorboard", "mlflow", "wandb"] | Component, ...] = ()
    trust: bool = False
    origins: dict[str, str] = field(default_factory=dict, compare=False, repr=False, metadata={"internal": True})
