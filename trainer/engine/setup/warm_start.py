"""`model.weights`: start from an earlier run, or from a safetensors, torch or Lightning file."""

import pickle
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from trainer import urls
from trainer.config.options import option_name
from trainer.config.settings import Config, DataConfig
from trainer.data import seen_rows
from trainer.data.encoders.encoder import Encoder
from trainer.data.source import Data
from trainer.engine.setup.fine_tuning import is_base_pinned, pin_of, set_base_is_pinned
from trainer.errors import Refused, abridge
from trainer.models.adapters import base_weights
from trainer.remote.copies import fetch
from trainer.schema import Schema
from trainer.store.checkpoints import Checkpoints
from trainer.store.folder import RunFolder

Notice = Callable[[str], None]
Tensors = dict[str, Tensor]

_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
_STATE_KEYS = ("state_dict", "model_state_dict", "model")  # where checkpoints commonly keep the weights
_SPLIT_KEYS = ("val_fraction", "test_fraction", "fold", "split_seed", "split_by_class_names")


def earlier_encoder(config: Config) -> Encoder | None:
    """The encoder of the run that this one starts or learns from, which its model's inputs depend on."""
    run = _run_of_same_source(config.model.weights or config.task.component.args.get("teacher"), config.data)
    return run.encoder() if run else None


def earlier_rows(config: Config) -> Path | None:
    """The record of the rows that `model.weights` have seen. A run that has begun has its own copy."""
    if not config.model.weights:
        return None
    if config.run.dir and RunFolder(config.run.dir).holds_run():
        file = config.run.dir / seen_rows.EARLIER_FILE
    elif run := _run_of_same_source(config.model.weights, config.data):
        file = run.path / seen_rows.OWN_FILE
    else:
        return None
    return file if file.is_file() else None


def start_from_weights(model: nn.Module, config: Config, data: Data, notice: Notice) -> None:
    """Load `model.weights`, and say so if they may have been trained on the rows that will score them."""
    source = config.model.weights
    assert source
    _check_same_adapters(RunFolder(fetch(source)), config, model)
    notice(load_weights(model, source, data.schema))
    is_followed = data.seen and data.seen.earlier_file
    if len(data.splits) > 1 and not is_followed and not _has_same_splits(RunFolder(source), config.data, data):
        notice(f"Which samples {source} was trained on is not known. If any are held out here, the scores flatter it.")


def _run_of_same_source(path: Path | str | None, data: DataConfig) -> RunFolder | None:
    if not path or not (run := RunFolder(fetch(urls.to_path(path), missing_ok=True))).holds_run():
        return None
    return run if run.stored_config().option("data") == option_name(data.component.target) else None


def _has_same_splits(run: RunFolder, config: DataConfig, data: Data) -> bool:
    """Whether that run began from nothing, and divided the same data in the same way."""
    if not run.holds_run():
        return False
    earlier = run.saved_config()

    def identity(config: DataConfig, fingerprints: dict[str, dict[str, str]]) -> list[Any]:
        digests = {key: fingerprint["digest"] for key, fingerprint in fingerprints.items()}
        arguments = [config.component.args.get(key) for key in ("split", "split_rows")]
        return [digests, *arguments, *(getattr(config, key) for key in _SPLIT_KEYS)]

    is_same = identity(earlier.data, run.record().fingerprints) == identity(config, data.fingerprints)
    return is_same and not earlier.model.weights


def _check_same_adapters(run: RunFolder, config: Config, model: nn.Module) -> None:
    """Adapters mean something only in the same layers, at the same scale, and on the same base."""
    if not run.holds_run() or not (earlier := run.saved_config().lora).rank:
        return
    if (earlier.rank, earlier.scale, earlier.match) != (config.lora.rank, config.lora.scale, config.lora.match):
        keys = f"lora.rank={earlier.rank} lora.alpha={earlier.scale * earlier.rank:g}"
        keys += f" 'lora.match=[{','.join(earlier.match)}]'" if earlier.match else ""
        raise Refused(f"model.weights: {run.path} holds adapters. Set {keys}, or export it and start from that.")
    checkpoints = Checkpoints(run.path)
    pin = checkpoints.open(checkpoints.best_step(), only=["pin"]).plain_part("pin")
    if pin and pin["needs_weights"] and pin["digest"] != (pin_of(model) or {}).get("digest"):
        raise Refused(f"model.weights: {run.path} holds adapters for {pin['name']} as it then was, not for this model.")


def load_weights(model: nn.Module, source: Path, schema: Schema) -> str:
    """Load every tensor whose name and shape fit, and say which did. The head stays new if the classes differ."""
    source = fetch(source)
    saved, earlier = read_weights(source)
    base = base_weights(model)
    # Adapters move a layer's own weights one level down. Weights from before that lack the level.
    own_names = {_without_adapter_level(name): name for name in [*model.state_dict(), *base]}
    own = {_without_adapter_level(name): value for name, value in (model.state_dict() | base).items()}
    saved = {_without_adapter_level(name): tensor for name, tensor in saved.items()}
    prefix = "" if earlier else _prefix(saved, own, source)
    saved = {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}
    fitting = {name for name, tensor in saved.items() if _fits(own.get(name), tensor)}
    if not fitting:
        raise Refused(
            f"model.weights: nothing in {source} fits the model. It has {abridge(saved, 5)}; the model has "
            f"{abridge(own, 5)}."
        )
    if earlier and earlier.target and schema.target and earlier.target.classes != schema.target.classes:
        fitting -= _head(model)
    model.load_state_dict({own_names[name]: saved[name] for name in fitting}, strict=False)
    if any(own_names[name] in base for name in fitting):
        set_base_is_pinned(model, False)

    message = f"Loaded {len(fitting)} of the model's {len(own)} tensors from {source}"
    message += f", where their names begin with {prefix!r}." if prefix else "."
    if new := [name for name in own if name not in fitting and not (is_base_pinned(model) and own_names[name] in base)]:
        message += f" New: {abridge(new, 6)}."
    if unused := [name for name in saved if name not in own]:
        message += f" Not in the model: {abridge(unused, 6)}."
    return message


def _without_adapter_level(name: str) -> str:
    return name.replace(".base_layer.", ".")


def _fits(own: Any, saved: Tensor) -> bool:
    return isinstance(own, Tensor) and own.shape == saved.shape


def _prefix(saved: Tensors, own: Mapping[str, Any], source: Path) -> str:
    """What a LightningModule, DDP or `torch.compile` put before the model's own names, such as `net.`."""
    fitting: Counter[str] = Counter()
    for name, tensor in saved.items():
        starts = [0, *(index + 1 for index, character in enumerate(name) if character == ".")]
        fitting.update(name[:start] for start in starts if _fits(own.get(name[start:]), tensor))
    best = [prefix for prefix, count in fitting.items() if count == max(fitting.values())]
    if "" in best or not best:
        return ""
    if len(best) > 1:
        raise Refused(
            f"model.weights: {source} holds several modules that fit the model equally: {abridge(best)} "
            "Save the state_dict of the one you mean."
        )
    return best[0]


def read_weights(source: Path) -> tuple[Tensors, Schema | None]:
    """The tensors and, if they are a run's, the schema that they were trained for."""
    if (run := RunFolder(source)).holds_run():
        checkpoints = Checkpoints(source)
        return _tensors_in(checkpoints.scored_weights(checkpoints.best_step())), Schema.from_json(run.record().schema)
    if source.suffix.lower() in _TORCH_SUFFIXES and source.is_file():
        return _read_torch_file(source), None
    try:
        return safetensors.torch.load_file(source / "model.safetensors" if source.is_dir() else source), None
    except (OSError, safetensors.SafetensorError) as error:
        raise Refused(f"model.weights: {source} is not a run, a safetensors file or a .pt file: {error}") from None


def _read_torch_file(source: Path) -> Tensors:
    """A state_dict, alone or within a checkpoint. No code in the file is run."""
    try:
        saved = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise Refused(
            f"model.weights: {source} is damaged, or holds objects other than tensors, which could run code if they "
            "were loaded. If you trust it, open it in Python and save its state_dict alone with torch.save."
        ) from None
    except Exception as error:  # a damaged file fails in many ways
        raise Refused(f"model.weights: torch cannot read {source}: {error}") from None
    if isinstance(saved, Mapping):
        state = next((saved[key] for key in _STATE_KEYS if isinstance(saved.get(key), Mapping)), saved)
        if tensors := _tensors_in(state):
            return tensors
    raise Refused(f"model.weights: {source} holds no state_dict, alone or under {', '.join(_STATE_KEYS)}.")


def _tensors_in(state: Mapping[Any, Any]) -> Tensors:
    return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}


def _head(model: nn.Module) -> set[str]:
    """The parameters of the last module that has any, looking first among those named `head`."""
    names = [name for name, _ in model.named_parameters()]
    names = [name for name in names if name.startswith("head")] or names
    last_module = names[-1].rpartition(".")[0]
    return {name for name in names if name.rpartition(".")[0] == last_module}
