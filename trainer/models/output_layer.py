"""Apply a language model's output layer and its loss to a few tokens at a time, so that their memory is bounded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

TokenLoss = Callable[[Tensor, Tensor], Tensor]  # logits [tokens, vocabulary] and labels [tokens] -> the summed loss

# On a CPU this stays under the size from which each allocation is fetched from the kernel anew.
_LOGITS_AT_ONCE_ON_CPU, _LOGITS_AT_ONCE = 8_000_000, 64_000_000
_FEWEST_TOKENS_AT_ONCE = 128  # below this, reading the layer's weights takes longer than the product


def logits_of(model: Any, states: Tensor) -> Tensor:
    """The output layer of a `transformers` model, with what the known families do after it."""
    config = model.config.get_text_config()
    logits = model.get_output_embeddings()(states)
    if hasattr(model, "final_logits_bias"):
        logits = logits + model.final_logits_bias[0]
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def final_states(model: Any, arguments: dict[str, Any]) -> Tensor:
    """Run the model, and return what its output layer would have been given. The layer itself gets one token."""
    captured: list[Tensor] = []

    def capture(states: Tensor) -> Tensor:
        captured.append(states)
        return states[:1, :1].detach()

    with _input_replaced(model.get_output_embeddings(), capture):
        model(**arguments)
    return captured[0]


@torch.no_grad()
def is_separable(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether `logits_of` gives what the model gives, tried on states large enough to meet any cap."""
    layer = model.get_output_embeddings()
    if not isinstance(layer, nn.Linear):
        return False
    states = 100 * torch.linspace(-1, 1, layer.in_features).view(1, 1, -1)
    with _input_replaced(layer, lambda _: states):
        expected = model(**arguments).logits
    logits = logits_of(model, states)
    return logits.shape == expected.shape and torch.allclose(logits, expected, rtol=1e-5, atol=1e-5)


def chunked_loss(model: Any, states: Tensor, labels: Tensor, token_loss: TokenLoss) -> Tensor:
    """The summed loss of states [tokens, width] against labels [tokens]."""
    layer = model.get_output_embeddings()
    most_logits = _LOGITS_AT_ONCE_ON_CPU if states.device.type == "cpu" else _LOGITS_AT_ONCE
    size = max(_FEWEST_TOKENS_AT_ONCE, most_logits // layer.out_features)
    parameters = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    chunks = zip(states.split(size), labels.split(size), strict=True)
    if not (torch.is_grad_enabled() and (states.requires_grad or parameters)):
        return torch.stack([token_loss(logits_of(model, chunk), wanted) for chunk, wanted in chunks]).sum()

    losses, state_gradients = [], []
    parameter_gradients: list[Tensor] = []
    for chunk, wanted in chunks:
        chunk = chunk.detach().requires_grad_()
        loss = token_loss(logits_of(model, chunk), wanted)
        state_gradient, *gradients = torch.autograd.grad(loss, [chunk, *parameters])
        losses.append(loss.detach())
        state_gradients.append(state_gradient)
        for total, gradient in zip(parameter_gradients, gradients, strict=False):
            total += gradient
        parameter_gradients = parameter_gradients or gradients
    gradients = [torch.cat(state_gradients), *parameter_gradients]
    return _KnownGradients.apply(torch.stack(losses).sum(), gradients, states, *parameters)


class _KnownGradients(torch.autograd.Function):
    """Joins a loss to the tensors that it came from, when its gradients have been worked out already."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        context.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in context.saved_tensors)


@contextmanager
def _input_replaced(layer: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    with layer.register_forward_pre_hook(lambda _, inputs: (replace(inputs[0]),)):
        yield
