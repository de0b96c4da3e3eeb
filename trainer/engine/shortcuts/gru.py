"""`nn.GRU` with a backward pass of its own. cpu_kernels.py registers it.

On a CPU, torch leaves a GRU's gradient to autograd, which takes some twenty small operations for each step and adds
to the weight's gradient every time. Here all that does not depend on the next step is done once, for all steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.torch_internals import is_transforming

_FEWEST_STEPS = 8

Kernel = Callable[..., Any]


def gru(plain: Kernel, keys: Any, inputs: Tensor, start: Tensor, weights: list[Tensor], *rest: Any) -> Any:
    """The last layer's state at each step, and the final state of each layer and direction."""
    has_biases, depth, dropout, training, bidirectional, batch_first = rest
    states = inputs.transpose(0, 1) if batch_first else inputs
    is_trained = torch.is_grad_enabled() and not is_transforming()
    if not (is_trained and has_biases and inputs.is_floating_point() and len(states) >= _FEWEST_STEPS):
        return plain(keys, inputs, start, weights, *rest)
    finals: list[Tensor] = []
    for layer in range(depth):
        if layer:
            states = functional.dropout(states, dropout, training)
        directions = []
        for is_reversed in (False, True) if bidirectional else (False,):
            number = len(finals)
            input_weight, weight, input_bias, bias = weights[4 * number : 4 * number + 4]
            given = functional.linear(states.flip(0) if is_reversed else states, input_weight, input_bias)
            weight, bias = weight.to(given.dtype), bias.to(given.dtype)
            read = _Recurrence.apply(given, start[number], weight, bias, partial(plain, keys))
            finals.append(read[-1])
            directions.append(read.flip(0) if is_reversed else read)
        states = torch.cat(directions, dim=2) if bidirectional else directions[0]
    return states.transpose(0, 1) if batch_first else states, torch.stack(finals)


class _Recurrence(torch.autograd.Function):
    """One layer in one direction. The gates have the names that `nn.GRU` gives them: reset, update and new.

    `given` is the input's part in them, as [steps, batch, 3 * width]. Under autocast it has 16 bits, as do the weight
    and the bias, while the state may have more.
    """

    @staticmethod
    def forward(context: Any, given: Tensor, start: Tensor, weight: Tensor, bias: Tensor, plain: Kernel) -> Tensor:
        steps, (batch, width) = len(given), start.shape
        gates = given.new_empty(steps, batch, 3, width)
        previous, recalled = given.new_empty(2, steps, batch, width)  # `recalled` is the state's part in `new`
        states = given.new_empty(steps, batch, width, dtype=torch.result_type(given, start))
        state = start.to(states.dtype)
        for step, from_input in enumerate(given.unflatten(2, (3, width))):
            from_state = functional.linear(previous[step].copy_(state), weight, bias).view(batch, 3, width)
            reset, update, new = gates[step].unbind(1)
            torch.add(from_input[:, :2], from_state[:, :2], out=gates[step, :, :2]).sigmoid_()
            torch.addcmul(from_input[:, 2], reset, recalled[step].copy_(from_state[:, 2]), out=new).tanh_()
            state = torch.lerp(new.to(state.dtype), state, update.to(state.dtype), out=states[step])
        context.save_for_backward(given, start, weight, bias, gates, previous, recalled)
        context.plain = plain
        return states

    @staticmethod
    def backward(context: Any, state_gradients: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, gates, previous, recalled = context.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiable_gradients(context.plain, inputs, state_gradients), None
        weight = inputs[2]
        reset, update, new = gates.unbind(2)

        # How each step's state changes with the three parts of the product by the weight.
        slopes = torch.empty_like(gates)
        new_slope = torch.ops.aten.tanh_backward(1 - update, new)
        torch.ops.aten.sigmoid_backward(new_slope * recalled, reset, grad_input=slopes[:, :, 0])
        torch.ops.aten.sigmoid_backward(previous - new, update, grad_input=slopes[:, :, 1])
        torch.mul(new_slope, reset, out=slopes[:, :, 2])

        # Times the state's whole gradient, the slopes become gradients.
        totals, carried = torch.empty_like(previous), torch.zeros_like(state_gradients[0])
        for step in reversed(range(len(gates))):
            total = carried + state_gradients[step]
            product_gradient = slopes[step].mul_(totals[step].copy_(total)[:, None]).flatten(1)
            carried = torch.addcmul(product_gradient.mm(weight), total, update[step])

        product_gradients = slopes.view(-1, len(weight))
        weight_gradient, bias_gradient = product_gradients.t().mm(previous.flatten(0, 1)), product_gradients.sum(0)
        torch.mul(new_slope, totals, out=slopes[:, :, 2])  # the input's part in `new` does not pass the reset gate
        return slopes.flatten(2), carried, weight_gradient, bias_gradient, None


def _differentiable_gradients(plain: Kernel, inputs: list[Tensor], state_gradients: Tensor) -> list[Tensor | None]:
    """For a second derivative: from torch's own GRU, whose input weight hands `given` on as it is."""
    given, start, weight, bias = inputs
    weights = [torch.eye(len(weight), dtype=given.dtype), weight, torch.zeros_like(bias), bias]
    states, _ = plain(given, start.to(given.dtype)[None], weights, True, 1, 0.0, True, False, False)
    trained = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = iter(torch.autograd.grad(states, trained, state_gradients, create_graph=True))
    return [next(gradients) if tensor.requires_grad else None for tensor in inputs]
