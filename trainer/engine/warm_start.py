"""`model.weights`: start from an earlier run or a safetensors file."""

from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn

from trainer.config.options import option_name
from trainer.config.settings import Config
from trainer.data.encoders.encoder import Encoder
from trainer.errors import Refused, abridge
from trainer.schema import Schema
from trainer.store.checkpoints import Checkpoints
from trainer.store.folder import RunFolder


def earlier_encoder(config: Config) -> Encoder | None:
    """The encoder of the run that this one starts or learns from, which its model's inputs depend on."""
    earlier = config.model.weights or config.task.component.args.get("teacher")
    if not earlier or not (run := RunFolder(Path(earlier))).holds_run():
        return None
    same_source = run.stored_config().option("data") == option_name(config.data.component.target)
    return run.encoder() if same_source else None


def load_weights(model: nn.Module, source: Path, schema: Schema, notice: Callable[[str], None]) -> None:
    """Load every tensor whose name and shape fit. The head stays new if the classes are not the same."""
    saved, earlier = _read(source)
    own = model.state_dict()
    fitting = {name for name, tensor in saved.items() if getattr(own.get(name), "shape", None) == tensor.shape}
    if not fitting:
        raise Refused(
            f"model.weights: nothing in {source} fits the model. It has {abridge(saved, 5)}; the model has "
            f"{abridge(own, 5)}."
        )
    if earlier and earlier.target and schema.target and earlier.target.classes != schema.target.classes:
        fitting -= _head(model)
    model.load_state_dict({name: saved[name] for name in fitting}, strict=False)
    new, unused = [name for name in own if name not in fitting], [name for name in saved if name not in own]
    notice(
        f"Loaded {len(fitting)} of the model's {len(own)} tensors from {source}."
        + f" New: {abridge(new, 6)}." * bool(new)
        + f" Not in the model: {abridge(unused, 6)}." * bool(unused)
    )


def _read(source: Path) -> tuple[dict[str, Tensor], Schema | None]:
    if (run := RunFolder(source)).holds_run():
        checkpoints = Checkpoints(source)
        saved = checkpoints.scored_weights(checkpoints.best_step())
        tensors = {name: each for name, each in saved.items() if isinstance(each, Tensor)}
        return tensors, Schema.from_json(run.record().schema)
    try:
        return safetensors.torch.load_file(source / "model.safetensors" if source.is_dir() else source), None
    except (OSError, safetensors.SafetensorError) as error:
        raise Refused(f"model.weights: {source} is neither a run nor a safetensors file: {error}") from None


def _head(model: nn.Module) -> set[str]:
    """The parameters of the last module that has any, looking first among those named `head`."""
    names = [name for name, _ in model.named_parameters()]
    names = [name for name in names if name.startswith("head")] or names
    return {name for name in names if name.rpartition(".")[0] == names[-1].rpartition(".")[0]}
