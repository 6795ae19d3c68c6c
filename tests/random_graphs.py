"""Seeded random models: any shapes, ranks and layouts, shared values, and repeated or unused inputs and outputs."""

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Step = Callable[..., Tensor]
_MAX_ELEMENTS = 6000
_SIZES = (1, 1, 2, 3, 4, 4, 5, 6, 8, 8, 12, 16, 17, 32)
_FUNCTIONS = (
    torch.relu, F.relu6, torch.sigmoid, torch.tanh, F.silu, F.gelu, F.hardswish, F.leaky_relu, torch.abs, torch.neg,
    lambda x: x * 0.4, lambda x: 1 - x, lambda x: x.clamp(-0.7, 0.9), lambda x: x * torch.sigmoid(x), torch.clone,
    lambda x: torch.where(x > 0, x, 0.1 * x), lambda x: x.clone().relu_(),
)  # fmt: skip


def _factors(rng, count):
    shape = []
    while count > 1 and len(shape) < 4:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return [*shape, count]


def _broadcastable(rng, shape):
    return [n if rng.random() < 0.5 else 1 for n in shape[rng.randrange(len(shape)) :]]


def _function(rng, x):
    return rng.choice(_FUNCTIONS)


def _with_constant(rng, x):
    constant = torch.rand(_broadcastable(rng, x.shape)) + 0.5
    return rng.choice([lambda x: x + constant, lambda x: x * constant, lambda x: constant - x, lambda x: x / constant])


def _permute(rng, x):
    dims = rng.sample(range(x.dim()), x.dim())
    return lambda x: x.permute(dims)


def _reshape(rng, x):
    axis = rng.randrange(x.dim())
    split = _factors(rng, x.shape[axis])[:1]
    shape = _factors(rng, x.numel())
    return rng.choice(
        [
            lambda x: x.reshape(shape),
            lambda x: x.unflatten(axis, (*split, -1)),
            lambda x: x.flatten(axis, min(axis + 1, x.dim() - 1)),
            lambda x: x.unsqueeze(axis),
        ]
    )


def _along_an_axis(rng, x):
    axis, keep = rng.randrange(x.dim()), rng.random() < 0.6 or x.dim() == 1
    start = rng.randrange(x.shape[axis])
    index = (slice(None),) * axis + (slice(start, rng.randint(start + 1, x.shape[axis]), rng.choice([1, 1, 2, 3])),)
    axes = rng.sample(range(x.dim()), rng.randint(1, x.dim()))

    def written(x):
        y = x.clone()
        y[index] = torch.tanh(x[index])
        return y

    return rng.choice(
        [
            lambda x: x[index],
            lambda x: x.flip(axis),
            lambda x: x.roll(start, axis),
            lambda x: x.abs().mean(axes, keepdim=True),
            lambda x: x.abs().sum(axis, keepdim=keep),
            lambda x: x.amax(axis, keepdim=keep),
            lambda x: x.softmax(axis) * math.sqrt(x.shape[axis]),
            lambda x: x.log_softmax(axis),
            lambda x: x.repeat_interleave(2, axis),
            lambda x: torch.cat(x.chunk(2, axis)[::-1], axis),
            lambda x: F.pad(x, (0, 0) * (x.dim() - 1 - axis) + (start % 3, 1), value=0.5 * keep),
            written,
        ]
    )


def _layer(rng, x):
    channels, width, outputs = x.shape[min(1, x.dim() - 1)], x.shape[-1], rng.choice(_SIZES)
    kernel, stride, rank = rng.choice([1, 1, 2, 3, 5]), rng.choice([1, 1, 2, 3, 4]), x.dim() - 2
    makers = [lambda: nn.Linear(width, outputs), lambda: nn.Sequential(nn.Linear(width, 2 * outputs), nn.GLU())]
    if width > 7:
        makers += [lambda: nn.LayerNorm(width, eps=0.05), lambda: nn.RMSNorm(width, eps=0.05)]
    if 1 <= rank <= 3:
        groups, pad = rng.choice([1, 1, channels, math.gcd(channels, 2)]), rng.randint(0, kernel // 2)

        def kind(name):
            return getattr(nn, f"{name}{rank}d")

        def norm(count):
            layer = kind("BatchNorm")(count)
            layer.running_mean.normal_(0, 0.3), layer.running_var.uniform_(0.3, 2)
            return layer

        def conv(count):
            return kind("Conv")(channels, count, kernel, stride, pad, rng.choice([1, 1, 1, 2, 3]), groups)

        count = groups * rng.choice([1, 2]) if groups > 2 else groups * outputs
        makers += [
            *[lambda: conv(count)] * 3,
            lambda: nn.Sequential(conv(count), norm(count)),
            lambda: norm(channels),
            lambda: kind("ConvTranspose")(channels, count, kernel, min(stride, 3), pad, groups=groups),
            lambda: kind("MaxPool")(kernel, stride, pad, ceil_mode=rng.random() < 0.3),
            lambda: kind("AvgPool")(kernel, stride, pad, count_include_pad=rng.random() < 0.5),
            lambda: kind("AdaptiveAvgPool")(rng.randint(1, 3)),
            lambda: nn.Upsample(
                scale_factor=2, mode=rng.choice(["nearest", ("linear", "bilinear", "trilinear")[rank - 1]])
            ),
        ]
        if rank == 2:
            makers += [lambda: nn.Sequential(conv(4 * count), nn.PixelShuffle(2)), lambda: nn.PixelUnshuffle(2)]
    return rng.choice(makers)().eval()


def _pair(rng, x, y):
    axis = rng.randrange(x.dim())
    return rng.choice(
        [
            torch.add,
            torch.add,
            torch.maximum,
            lambda x, y: x - 0.3 * y,
            lambda x, y: x * torch.sigmoid(y),
            lambda x, y: torch.cat([x, y], axis),
            lambda x, y: torch.stack([x, y], axis),
            lambda x, y: x @ y.transpose(-1, -2) / x.shape[-1],
            lambda x, y: F.scaled_dot_product_attention(x, y, y, is_causal=axis == 0),
        ]
    )


class _Tied(nn.Linear):
    def forward(self, x):
        return torch.stack([F.linear(x, self.weight, self.bias), F.linear(x.flip(-1), self.weight, -self.bias)])


class _Outputs(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x):
        return self.recurrent(x)[0]


def _shared_weights(rng, x):
    if x.dim() in (2, 3) and x.shape[0] <= 6:
        return _Outputs(rng.choice([nn.RNN, nn.GRU, nn.LSTM])(x.shape[-1], rng.choice(_SIZES)))
    return _Tied(x.shape[-1], rng.choice(_SIZES))


def _tables_and_choices(rng, x):
    axis, mask = rng.randrange(x.dim()), torch.rand(_broadcastable(rng, x.shape)) < 0.5
    first, second = rng.sample([torch.sigmoid, torch.tanh, F.gelu, F.softplus, torch.sin, F.elu], 2)
    index = torch.randint(x.shape[axis], (rng.randint(1, 5),))

    def pairwise(x):
        rows, columns = x.unsqueeze(axis), x.unsqueeze(axis + 1)
        return torch.where(rows > columns, rows, 0.9 * columns)

    return rng.choice(
        [
            lambda x: second(first(x) * x),
            lambda x: second(first(x) * 1.5 + x),
            lambda x: (x.abs() + 0.5) ** torch.tanh(x),
            lambda x: x.masked_fill(mask, 0.5),
            lambda x: x.index_select(axis, index),
            lambda x: x.cumsum(axis),
            pairwise,
        ]
    )


STEPS = (_function, _with_constant, _permute, _reshape, _along_an_axis, *[_layer, _pair] * 2)
MORE_STEPS = (*STEPS, _shared_weights, _tables_and_choices)


class RandomModel(nn.Module):
    def __init__(self, seed: int, makers=STEPS) -> None:
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.layers, self.steps = nn.ModuleList(), []
        self.inputs = tuple(self._input(rng) for _ in range(rng.choice([1, 1, 2, 3])))
        values, wanted = list(self.inputs), rng.randint(2, 12)
        while len(self.steps) < wanted:
            self._try_step(rng, values, makers)
        self.results = [len(values) - 1, *(rng.randrange(len(values)) for _ in range(rng.choice([0, 0, 1, 2])))]

    @staticmethod
    def _input(rng):
        shape = [_MAX_ELEMENTS]
        while not 8 <= math.prod(shape) < _MAX_ELEMENTS:
            shape = [rng.choice(_SIZES) for _ in range(rng.choice([1, 2, 3, 3, 4, 4, 4, 5]))]
            shape[0] = 1 if len(shape) > 2 and rng.random() < 0.7 else shape[0]
        x = torch.randn(shape) if rng.random() < 0.7 else torch.rand(shape)
        return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 and rng.random() < 0.3 else x

    @torch.no_grad()
    def _try_step(self, rng, values, makers):
        """PyTorch says whether the shapes fit. A result that has all but vanished would only measure rounding."""
        reads = [len(values) - 1 if rng.random() < 0.75 else rng.randrange(len(values))]
        make = rng.choice(makers)
        if make is _pair:
            alike = [i for i, value in enumerate(values) if value.dim() == values[reads[0]].dim()]
            reads.append(rng.choice(alike))
        operands = [values[i] for i in reads]
        try:
            step = make(rng, *operands)
            result = step(*operands)
        except (RuntimeError, ValueError, IndexError):
            return
        peak = max(x.abs().max() for x in operands)
        if (
            4 <= result.numel() <= _MAX_ELEMENTS
            and result.dim() <= 6
            and 0.08 * peak < result.square().mean().sqrt() < 8
        ):
            self.layers.extend([step] if isinstance(step, nn.Module) else [])
            self.steps.append((step, reads))
            values.append(result)

    def forward(self, *inputs):
        values = list(inputs)
        for step, reads in self.steps:
            values.append(step(*(values[i] for i in reads)))
        return tuple(values[i] for i in self.results)

    def __deepcopy__(self, memo):
        return self  # It has no state, and a copy's steps would still hold the original's layers.
