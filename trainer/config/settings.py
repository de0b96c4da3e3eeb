"""Every key of a config, with its type and default. Keys that a slot does not list are arguments of its `_target_`.

The comment on each key, here and in the classes that slots name, is its entry in docs/reference.md. `Changeable`
and the other traits around a type are explained in fields.py. The data's paths may change since its content is checked.
"""

from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from trainer.config.coerce import Bytes, Seconds, Within
from trainer.config.component import Component
from trainer.config.fields import (
    Changeable,
    FollowsTarget,
    Incidental,
    Loading,
    NameOrPath,
    Trait,
    Transient,
    annotations,
    bare,
    keys_with,
    setting_names,
)
from trainer.config.secret import Secret

Auto = Literal["auto"]
Count = Annotated[int, Within(at_least=1, below=2**62)]
Index = Annotated[int, Within(at_least=0, below=2**63)]
Parallelism = Annotated[int, Within(at_least=1, below=1025)]
Fraction = Annotated[float, Within(at_least=0, below=1)]
Positive = Annotated[float, Within(above=0)]
NonNegative = Annotated[float, Within(at_least=0)]
Repeats = Annotated[int, Within(at_least=2, below=1001)]

MAX_TRIALS = 10_000
PATH_KEYS = {"train": "path", "val": "val_path", "test": "test_path"}  # under `data`, for each split
# The option each slot starts from.
DEFAULT_OPTIONS = {"data": "arrays", "model": "mlp", "task": "auto", "optim": "adamw", "schedule": "constant"}


@dataclass(frozen=True)
class Slot:
    component: Component


@dataclass(frozen=True)
class DataConfig(Slot):
    path: Changeable[tuple[Path, ...] | None] = None  # The file, folder, glob or list of those to train on.
    # Files to validate on, or a mapping of several sets by name.
    val_path: Changeable[tuple[Path, ...] | dict[str, tuple[Path, ...]] | None] = None
    test_path: Changeable[tuple[Path, ...] | None] = None  # Files to test on.
    # The share of `data.path` that validates if there is no `data.val_path`. Each kind of data has its own default.
    val_fraction: Fraction | None = None
    test_fraction: Fraction | None = None  # The share that tests if there is no `data.test_path`. 0 means none.
    fold: tuple[Count, Count] | None = None  # `[2, 5]` validates on the second of five folds.
    split_seed: Index = 0  # Fixes which rows are held out. `seed` does not move them.
    split_by_class_names: bool = False  # Holds out the rows that release 0.2.0 did, which depend on class names.
    # A count or, below 1, a share of each split to use, for a quick try.
    limit: Count | Annotated[float, Within(above=0, below=1)] | None = None
    # What each training sample counts for in the loss: `balanced` evens out the classes; or name a column or array.
    weights: NameOrPath[str | None] = None
    ignore_index: int | None = None  # The label that is no class. By default the loss's `ignore_index`, or -100.
    batch_size: Loading[Count] = 64  # Samples for each step, over all replicas. Evaluation takes four times as many.
    drop_last: Loading[bool] = False  # Leave out an epoch's last batch if it is short. In training only.
    # Processes that read a slow `Dataset` or decode images. Their number never changes a result.
    workers: Loading[Incidental[Literal["auto", 0] | Parallelism]] = "auto"
    # Data larger than this stays on disk. By default half of the free memory.
    memory_limit: Loading[Incidental[Bytes | None]] = None


@dataclass(frozen=True)
class ModelConfig(Slot):
    weights: Path | None = None  # A run, or a safetensors, `.pt` or Lightning file, to start from.


@dataclass(frozen=True)
class TaskConfig(Slot):
    # A `torch.nn` loss, or your own. Each task has a default.
    loss: FollowsTarget[str | Component | None] = None
    # Names of built-in metrics, or your own. Each task has defaults.
    metrics: FollowsTarget[tuple[str | Component, ...] | None] = None
    output: int | str | None = None  # The key, attribute or position to take from a model that returns several things.
    # Whether the loss couples samples, and so must get the whole step's outputs. `auto` tests that.
    whole_batch: bool | Auto = "auto"


@dataclass(frozen=True)
class GroupConfig:
    match: str
    lr: NonNegative | None = None
    weight_decay: NonNegative | None = None


@dataclass(frozen=True)
class OptimConfig(Slot):
    # Parameters with their own rate or decay: `[{match: "head.*", lr: 0.1, weight_decay: 0}]`. The first match counts.
    groups: tuple[GroupConfig, ...] = ()
    freeze: tuple[str, ...] = ()  # Patterns or modules not to train. A wholly frozen module runs in eval mode.
    # Updates taken in turn on each batch: `{critic: {match: "critic.*", repeat: 2, lr: 1e-4}, ...}`.
    phases: dict[str, Component | dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class ScheduleConfig(Slot):
    warmup: NonNegative = 0  # The steps over which the rate first rises or, below 1, a share of the run.
    # How often the rate moves. By default each step.
    interval: FollowsTarget[Literal["step", "epoch"] | None] = None


@dataclass(frozen=True)
class LoraConfig:
    rank: Index = 0  # The rank of the adapters that train in place of the model's own weights. 0 means none.
    alpha: Positive | None = None  # An adapter's output is scaled by alpha / rank. By default twice the rank.
    dropout: Fraction = 0  # Dropout on each adapter's input.
    match: tuple[str, ...] = ()  # Patterns of the layers to adapt. By default every linear layer but the output's.

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2


@dataclass(frozen=True)
class TrainConfig:
    epochs: Changeable[Count | None] = 10  # The length of the run and of its schedule. Setting it clears `train.steps`.
    steps: Changeable[Count | None] = None  # The length in steps. Setting it clears `train.epochs`.
    monitor: str = "val/loss"  # The metric that picks the best checkpoint, and drives patience, plateau and sweeps.
    monitor_mode: Literal["auto", "min", "max"] = "auto"  # Which way is better, if the metric's name does not tell.
    patience: Changeable[Count | None] = None  # Stop after this many evaluations without a new best.
    stop_at: Transient[Index | None] = None  # Pause at this step. For one invocation only.
    time_limit: Transient[Seconds | None] = None  # Pause after this long. For one invocation only.
    # Samples in each forward pass. Fewer need less memory and give the same gradient. `auto` halves when out of memory.
    micro_batch_size: Changeable[Count | Auto | None] = None
    clip_norm: Changeable[Positive | None] = None  # Clips the gradient to this norm.
    ema: Fraction | None = None  # The decay of an average of the weights, which is then what gets scored.
    log_every: Changeable[Count] = 50  # Steps between rows of the log.
    eval_every: Changeable[Count | None] = None  # Steps between validations. By default an epoch.
    # With `data=chat`, print the answers to this many validation prompts after each evaluation.
    show_generations: Incidental[Index] = 0
    # Profile a few steps, and write a Chrome trace in the run. For one invocation only.
    profile: Transient[bool] = False


@dataclass(frozen=True)
class RunnerConfig:
    device: tuple[Index, ...] | str = "auto"  # `cpu`, `cuda`, `mps`, `cuda:1` or `[0,2]`. `auto` is the best at hand.
    replicas: Parallelism | Auto = "auto"  # Processes that share each batch. `auto` is one for each GPU, or else one.
    threads: Parallelism | Auto = "auto"  # Threads for each replica. `auto` shares out the cores, 16 at most.
    precision: Literal["auto", "fp32", "fp64", "bf16", "fp16"] = "auto"  # `auto` is 16 bits where that pays.
    compile: bool | Auto = "auto"  # Whether to use `torch.compile`. `auto` does not.
    # How replicas combine gradients. `auto` is `fsdp` if the state would not fit, else `ddp` for large models on GPUs.
    strategy: Literal["auto", "allreduce", "ddp", "fsdp"] = "auto"
    # Patterns of modules whose activations are computed again, not kept. `auto` takes the repeated blocks.
    recompute: Auto | tuple[str, ...] = ()
    # On CUDA, kernels that repeat exactly. `auto` takes them if the model's operations all have one.
    deterministic: bool | Auto = "auto"


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: Count | None = None  # Steps between checkpoints, besides those at each validation and at the end.
    every_minutes: Positive | None = 5  # Minutes between checkpoints.
    keep: Count = 2  # How many of the newest stay. The best stays too.


@dataclass(frozen=True)
class RunConfig:
    name: str = "run"  # Names the default folder. By default the config file's name.
    dir: Transient[Path | None] = None  # The folder of the run or sweep. By default `runs/NAME/TIMESTAMP`.
    resume: Transient[bool] = False  # Continue `run.dir` if it holds a run, and else start it.
    code: tuple[Path, ...] = ()  # Where your modules are. By default the config's folder and the working directory.


@dataclass(frozen=True)
class SweepConfig:
    space: dict[str, Any] = field(default_factory=dict)  # Keys with the values to try, as on the command line.
    # Settings to try: by default the whole grid, or 20. It can be raised on resume.
    trials: Changeable[Count | None] = None
    time_limit: Changeable[Seconds | None] = None  # Pause after this long. A search with no count runs until then.
    # Trials at once. `auto` is one for each core, within free memory.
    parallel: Changeable[Parallelism | Auto] = "auto"
    per_gpu: Changeable[Parallelism] = 1  # Trials on each GPU.
    sampler: Literal["auto", "grid", "random", "tpe"] = "auto"  # `auto` is a grid for lists, and else TPE.
    prune: bool | Auto = "auto"  # End a trial below the median of four or more finished. `auto` is all but grids.
    metric: str | None = None  # The validation metric that ranks, at the best checkpoint. By default `train.monitor`.
    folds: Repeats | None = None  # k-fold cross-validation, with preprocessing fitted in each fold.
    storage: Changeable[str | None] = None  # The URL of a database that several machines share.
    name: str | None = None  # Another name starts another sweep in that database.
    heartbeat: Changeable[Positive] = 15  # Seconds. A machine that misses four has its trials taken up by another.


@dataclass(frozen=True)
class LauncherConfig:
    name: Literal["local", "slurm"] | None = None  # Set by `launcher=slurm`. By default, this machine.
    nodes: Count = 1  # Machines. More than one are joined through torchrun.
    gpus: Count | None = None  # GPUs on each node.
    cpus: Count | None = None  # CPUs on each node. By default the cluster's choice, which is often one.
    memory: Bytes | None = None  # Memory on each node.
    time: Seconds | None = None  # The job's time limit. Before it runs out, the job saves and is requeued.
    partition: str | None = None  # Slurm's partition. By default the cluster's choice.
    options: tuple[str, ...] | dict[str, Any] = ()  # More options for `sbatch`: `{account: lab}` or `["--qos=low"]`.
    wait: bool = True  # Follow the job until it ends.


@dataclass(frozen=True)
class Config:
    data: DataConfig
    model: ModelConfig
    task: TaskConfig
    optim: OptimConfig
    schedule: ScheduleConfig
    seed: Index = 0  # Fixes weights, order, augmentation and dropout.
    # A rule that sets the batch size and the length of the run from the amount of data.
    recipe: Literal["table", "images", "text", "chat", "series", "pretrained"] | None = None
    lora: LoraConfig = LoraConfig()
    train: TrainConfig = TrainConfig()
    runner: Changeable[RunnerConfig] = RunnerConfig()
    checkpoint: Incidental[CheckpointConfig] = CheckpointConfig()
    run: Incidental[RunConfig] = RunConfig()
    sweep: SweepConfig = field(default_factory=SweepConfig)
    launcher: Transient[LauncherConfig] = LauncherConfig()
    # Your own `trainer.Callback`s, each a `_target_`, by name or in a list.
    callbacks: dict[str, Component | None] | tuple[Component, ...] | None = None
    # Outside services, or classes of your own, that get the metrics as they come.
    loggers: Incidental[tuple[Literal["tensorboard", "mlflow", "wandb"] | Component, ...]] = ()
    trust: Transient[bool] = False  # Allows building the classes that someone else's run names.
    origins: dict[str, str] = field(default_factory=dict, compare=False, repr=False, metadata={"internal": True})
    secrets: dict[str, Secret] = field(default_factory=dict, compare=False, repr=False, metadata={"internal": True})


TOP_LEVEL_KEYS = setting_names(Config)
SECTIONS: dict[str, Any] = {name: bare(kind) for name, kind in annotations(Config).items() if is_dataclass(bare(kind))}


def has_trait(key: str, trait: Trait) -> bool:
    """Whether the dotted key declares the trait, or lies within a key or a section that does."""
    return any(f"{key}.".startswith(f"{declared}.") for declared in keys_with(Config, trait))
