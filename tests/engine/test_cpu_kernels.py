"""The faster CPU kernels, beside torch's own."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from trainer.engine.shortcuts.cpu_kernels import fast_cpu_kernels
from trainer.runner.choices import Choices
from trainer.runner.group import Group
from trainer.runner.runner import Runner


def kernels(precision, model=None):
    return fast_cpu_kernels(Runner(Choices("cpu", 1, 1, precision, compile=False), Group()), model or nn.Identity())


def derivatives(layer, *inputs):
    """The outputs, the gradients of a function of them, and the gradients of a penalty on those."""
    torch.manual_seed(0)
    outputs = layer(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum((output * torch.randn(output.shape)).sin().sum() for output in outputs)
    sources = [*inputs, *layer.parameters()]
    first = torch.autograd.grad(loss, sources, retain_graph=True)
    penalty = sum(slope.square().sum() for slope in torch.autograd.grad(loss, inputs, create_graph=True))
    return [*outputs, *first, *torch.autograd.grad(penalty, sources)]


def assert_near(found, expected, share):
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape and (one - other).norm() <= share * other.norm()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: nn.Conv2d(32, 32, 7, padding=3, groups=32),
        lambda: nn.Conv2d(32, 32, (3, 5), stride=2, padding=(0, 2), groups=32, bias=False),
        lambda: nn.Conv2d(32, 32, 4, stride=(1, 3), groups=32),
        lambda: nn.Conv2d(32, 32, 5, dilation=2, groups=32),
        lambda: nn.Conv2d(32, 64, 5, groups=32),
        lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(32, 32, 31, stride=2, padding=15, groups=32)),
        lambda: nn.ConvTranspose2d(32, 1, 4, stride=2, padding=1),
        lambda: nn.ConvTranspose2d(32, 3, (3, 5), (2, 3), padding=(1, 0), output_padding=(1, 2), bias=False),
        lambda: nn.ConvTranspose2d(32, 3, 3, stride=2, dilation=3, output_padding=2),
        lambda: nn.Sequential(nn.Conv2d(32, 3, 1), nn.Conv2d(3, 160, (4, 3), stride=2, padding=1, dilation=(1, 2))),
    ],
)
def test_convolutions_and_their_second_gradients_are_torchs(make_layer, layout):
    torch.manual_seed(0)
    layer, images = make_layer(), torch.randn(5, 32, 15, 18).to(memory_format=layout).requires_grad_()
    with kernels("fp32", layer):
        fast = derivatives(layer, images)
    plain = derivatives(layer, images)
    assert_near(fast, plain, 1e-4)
    assert fast[0].is_contiguous() == plain[0].is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_max_pooling_picks_the_same_places_among_ties(dtype):
    torch.manual_seed(0)
    images = torch.randint(3, (5, 33, 15, 18)).to(dtype)
    images[0, 0, 0, :2], images[1] = torch.nan, -torch.inf

    def results():
        return (
            F.max_pool2d(images, 3, stride=2, padding=1, ceil_mode=True, return_indices=True),
            F.max_pool1d(images.flatten(2), 2, dilation=2, return_indices=True),
        )

    with kernels("bf16", nn.Conv1d(1, 33, 3)):
        fast = results()
    torch.testing.assert_close(fast, results(), rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 3, "dropout": 0.3, "bidirectional": True, "batch_first": True}, {"bias": False}]
)
def test_a_gru_and_its_second_gradients_are_torchs(options):
    torch.manual_seed(0)
    layer = nn.GRU(5, 7, **options)
    inputs = torch.randn(9, 9, 5, requires_grad=True)
    start = torch.randn(layer.num_layers * (1 + layer.bidirectional), 9, 7, requires_grad=True)
    with kernels("fp32"):
        fast = derivatives(layer, inputs, start)
    assert_near(fast, derivatives(layer, inputs, start), 1e-4)


def test_a_gru_works_in_bf16_and_under_transforms():
    torch.manual_seed(0)
    layer, inputs = nn.GRU(16, 32), torch.randn(20, 6, 16)

    def last_state(inputs):
        states, final = layer(inputs)
        return states.relu_().sum() + final.square().sum()

    def results(in_bf16):
        with torch.autocast("cpu", enabled=in_bf16):
            loss = last_state(inputs)
        transformed = torch.func.grad(last_state)(inputs)
        return [loss, *torch.autograd.grad(loss, list(layer.parameters())), transformed]

    with kernels("bf16"):
        fast = results(in_bf16=True)
    assert_near(fast, results(in_bf16=False), 0.03)


@pytest.mark.parametrize("seed", range(6))
def test_matrix_products_and_their_second_gradients_are_torchs(seed):
    draw = np.random.default_rng(seed)
    rows, inner, columns = (int(size) for size in draw.integers(130, 260, 3))
    torch.manual_seed(seed)
    x, weight = torch.randn(rows, inner, requires_grad=True), torch.randn(columns, 2 * inner, requires_grad=True)
    bias = torch.randn(2 * columns, requires_grad=True)
    weights = [weight[:, :inner].contiguous(), weight[:, ::2], weight[:, :inner].t().contiguous().t()]

    def results():
        outputs = [F.linear(x, weights[seed % 3], bias[::2] if seed % 2 else None)]
        outputs += [
            torch.addmm(bias[:columns], x[:1].expand_as(x), weights[0].t(), beta=0.5),
            x.double() @ x.double().T,
        ]
        (slopes,) = torch.autograd.grad((outputs[0] / 16).tanh().sum(), x, create_graph=True)
        return outputs, slopes, torch.autograd.grad(slopes.square().sum(), (x, weight), retain_graph=True)

    with kernels("fp32"):
        fast = results()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.mm(x, torch.ones(inner + 1, 999))
    torch.testing.assert_close(fast, results(), rtol=1e-3, atol=1e-3)


def test_dropout_keeps_its_rate_follows_the_seed_and_is_torchs_again_afterwards():
    def draw(seed):
        torch.manual_seed(seed)
        return nn.Dropout(0.3)(torch.ones(301, 333).t())

    before = draw(0)
    with kernels("bf16"):
        first, again, other = draw(0), draw(0), draw(1)
    assert torch.equal(first, again) and torch.equal(before, draw(0)) and not torch.equal(first, before)
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(0.09, abs=0.005)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_in_bf16_has_the_gradient_of_fp32(masked):
    torch.manual_seed(0)
    x, mask = torch.randn(2, 3, 20, 16).bfloat16(), torch.rand(2, 1, 20, 20) < 0.7

    def gradient(dtype):
        given = x.to(dtype).detach().requires_grad_()
        attended = F.scaled_dot_product_attention(given, given, given, mask if masked else None, is_causal=not masked)
        return torch.autograd.grad(attended.float().square().sum(), given)[0].float()

    with kernels("bf16"):
        rounded = gradient(torch.bfloat16)
    assert (rounded - gradient(torch.float32)).norm() < 0.01 * rounded.norm()


@pytest.mark.parametrize("rate", [0.001, 0.5, 0.999])
def test_dropout_keeps_a_rate_that_a_byte_cannot_hold(rate):
    torch.manual_seed(0)
    with kernels("bf16"):
        dropped = F.dropout(torch.ones(1_000_000), rate) == 0
    assert dropped.float().mean() == pytest.approx(rate, abs=4e-3 * (rate * (1 - rate)) ** 0.5)
