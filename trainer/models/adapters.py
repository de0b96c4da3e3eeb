"""`lora.*`: freeze a model and train low-rank adapters, which peft puts into its layers."""

import functools
import re
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from trainer.config.settings import LoraConfig
from trainer.errors import Refused, abridge, require

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def add_adapters(model: nn.Module, config: LoraConfig, trains_output_layer: bool) -> None:
    """Change the model in place. From here on its `state_dict` leaves out the base: the parameters that are frozen."""
    require("lora.rank", "peft")
    import peft

    output = _output_layer(model)
    adapted = _matching_layers(model, config.match) if config.match else _default_layers(model, output)
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,  # type: ignore[arg-type]
        lora_dropout=config.dropout,
        target_modules="|".join(map(re.escape, adapted)),
    )
    with warnings.catch_warnings(action="ignore"):  # of GPT-2's transposed layers, which peft then handles
        peft.inject_adapter_in_model(settings, model)
    if trains_output_layer and output is not None and output not in adapted:
        model.get_submodule(output).requires_grad_(True)
    for module in model.modules():
        _keep_off_fused_paths(module)
        if hasattr(module, "cast_input_dtype_enabled"):
            # Under autocast, peft would widen each input to fp32 only for the next product to narrow it again.
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]

    parameters = model.named_parameters(remove_duplicate=False)
    base = [name for name, parameter in parameters if not parameter.requires_grad]
    vars(model)["base_names"] = base
    model.register_state_dict_post_hook(functools.partial(_leave_out, base))
    model.register_load_state_dict_pre_hook(functools.partial(_keep_own, base))


def base_weights(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that the model's `state_dict` leaves out; none if it has no adapters."""
    return {name: model.get_parameter(name) for name in getattr(model, "base_names", ())}


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def merge_adapters(model: nn.Module) -> None:
    """Fold the adapters into their layers, which leaves the model as its class builds it, with a whole `state_dict`."""
    if not hasattr(model, "base_names"):
        return
    for name, layer in adapted_layers(model).items():
        layer.merge()
        model.set_submodule(name, layer.get_base_layer())
    vars(model).pop("base_names").clear()  # the hooks share this list
    del model.peft_config


def _output_layer(model: nn.Module) -> str | None:
    """The name of a language model's own output layer, or else of the last linear layer, preferring a `head`."""
    names = {module: name for name, module in model.named_modules()}
    for module in names:
        if hasattr(module, "get_output_embeddings") and (layer := module.get_output_embeddings()) in names:
            return names[layer]
    linear = [name for module, name in names.items() if is_linear(module)]
    candidates = [name for name in linear if name.startswith("head")] or linear
    return candidates[-1] if candidates else None


def _default_layers(model: nn.Module, output: str | None) -> list[str]:
    """Every linear layer but the output's or, in a model that has no other, the convolutions."""
    layers = {name: module for name, module in _adaptable(model).items() if name != output}
    linear = [name for name, module in layers.items() if is_linear(module)]
    if chosen := linear or [name for name, module in layers.items() if isinstance(module, _CONVOLUTIONS)]:
        return chosen
    raise Refused("lora.rank: the model has no linear or convolutional layer to adapt, apart from its output's.")


def _matching_layers(model: nn.Module, patterns: tuple[str, ...]) -> list[str]:
    """The layers whose name, or whose name's last parts, fit a pattern, and the layers within such modules."""
    layers, chosen = list(_adaptable(model)), set()
    for pattern in patterns:
        forms = (pattern, f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*")
        found = [name for name in layers if any(fnmatchcase(name, form) for form in forms)]
        if not found:
            raise Refused(f"lora.match: {pattern!r} matches no layer that takes an adapter: {abridge(layers, 20)}.")
        chosen.update(found)
    return [name for name in layers if name in chosen]


def _adaptable(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that can take an adapter. One that shares its weight cannot, since merging would change the other."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    # torch's attention reads the weight of this layer, and never calls it.
    uncalled = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return {
        name: module
        for name, module in model.named_modules()
        if is_linear(module) or (isinstance(module, _CONVOLUTIONS) and module.groups == 1)
        if name and module not in uncalled and uses[module.weight] == 1
    }


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's name for a linear layer


def _keep_off_fused_paths(module: nn.Module) -> None:
    """In evaluation torch's encoder would read its layers' weights directly, and so pass the adapters by."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def _leave_out(base: list[str], model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in base:
        state.pop(prefix + name, None)


def _keep_own(base: list[str], model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in base:
        state.setdefault(prefix + name, model.get_parameter(name))
