"""Convolutions of any rank, grouping and direction, as TOSA's 2-D ones."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.errors import Unsupported
from arm.graph.ir import Value
from arm.ops.rules import Lowering, aten, data_of, rule
from arm.rewrite.builder import Builder

Sizes = Sequence[int]
_MIN_SEPARATE_GROUP = 8  # The MAC array is this wide: a narrower group costs as much as a dense kernel with zeros.


def per_axis(sizes: int | Sizes, count: int) -> tuple[int, ...]:
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return tuple(sizes * count if len(sizes) == 1 else sizes)


def both_sides(padding: Sizes) -> tuple[int, ...]:
    return tuple(amount for amount in padding for _ in range(2))


def _dense(weight: Tensor, groups: int) -> Tensor:
    """Grouped O...I weights with zeros between the groups."""
    inputs = weight.shape[-1]
    parts = weight.chunk(groups)
    return torch.cat([F.pad(part, (i * inputs, (groups - 1 - i) * inputs)) for i, part in enumerate(parts)])


def grouped_conv2d(
    b: Builder, x: Value, weight: Value, bias: Value, groups: int, stride: Sizes, pad: Sizes, dilation: Sizes
) -> Value:
    """NHWC by OHWI."""
    outputs, height, width, inputs = weight.shape
    window = (stride, pad, dilation)
    if groups > 1 and inputs == 1:
        by_channel = b.transpose(b.reshape(weight, (groups, outputs // groups, height, width)), (2, 3, 0, 1))
        return b.conv2d(x, by_channel, bias, *window, depthwise=True)
    separate = math.gcd(groups, max(1, groups * inputs // _MIN_SEPARATE_GROUP)) if weight.data is not None else groups
    parts = []
    for i in range(separate):
        x_part, w, bias_part = (
            b.slice(v, axis, i * v.shape[axis] // separate, (i + 1) * v.shape[axis] // separate)
            for v, axis in ((x, 3), (weight, 0), (bias, 0))
        )
        dense = w if separate == groups else _dense(data_of(w, "weights"), groups // separate)
        parts.append(b.conv2d(x_part, dense, bias_part, *window))
    return b.concat(parts, 3)


def _forward(
    b: Builder, x: Value, weight: Value, bias: Value, groups: int, stride: Sizes, pad: Sizes, dilation: Sizes
) -> Value:
    """Channels-last, with one to three spatial axes."""
    if x.rank == 4:
        return grouped_conv2d(b, x, weight, bias, groups, stride, pad, dilation)
    if x.rank == 3:
        x, weight = (b.reshape(v, (v.shape[0], 1, *v.shape[1:])) for v in (x, weight))
        y = grouped_conv2d(b, x, weight, bias, groups, (1, *stride), (0, 0, *pad), (1, *dilation))
        return b.reshape(y, (y.shape[0], *y.shape[2:]))
    if x.rank != 5:
        raise Unsupported("a convolution may have at most three spatial dimensions")
    # Depth becomes the batch, and the planes that one window covers become channels.
    x, taps = b.pad_axis(x, 1, *pad[:2]), weight.shape[1]
    reach = (taps - 1) * dilation[0]
    planes = [
        b.slice(x, 1, tap * dilation[0], x.shape[1] - reach + tap * dilation[0], stride[0]) for tap in range(taps)
    ]
    depth = planes[0].shape[1]
    stacked = b.concat([b.reshape(plane, (-1, *x.shape[2:4], groups, x.shape[4] // groups)) for plane in planes], 4)
    stacked = b.reshape(stacked, (*stacked.shape[:3], -1))
    weight = b.reshape(b.move_axis(weight, 1, 3), (weight.shape[0], *weight.shape[2:4], -1))
    y = grouped_conv2d(b, stacked, weight, bias, groups, stride[1:], pad[2:], dilation[1:])
    return b.reshape(y, (x.shape[0], depth, *y.shape[1:]))


def _transposed(
    b: Lowering, x: Value, weight: Tensor, bias: Tensor, groups: int, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Value:
    """Each phase of the stride is an ordinary convolution with some of the taps, so no zeros are multiplied."""
    rank, outputs = len(stride), weight.shape[1] * groups
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)  # O, I, taps
    pad, skipped, counts = [], [], []
    for axis, (step, cut, gap, size) in enumerate(zip(stride, padding, dilation, b.shape[2:]), 2):
        taps = -(-((weight.shape[axis] - 1) * gap + 1) // step)
        spread = weight.new_zeros(*weight.shape[:axis], taps * step, *weight.shape[axis + 1 :])
        spread.index_copy_(axis, torch.arange(weight.shape[axis]) * gap, weight)
        weight = spread.unflatten(axis, (taps, step)).flip(axis).movedim(axis + 1, -1)
        first, last = cut // step, (cut + size - 1) // step
        pad += [taps - 1 - first, last + 1 - x.shape[axis - 1]]
        skipped.append(cut % step)
        counts.append(last + 1 - first)
    # O, I, taps, phases -> (O, phases), taps, I
    weight = weight.permute(0, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank), 1).flatten(0, rank)
    offsets = bias.repeat_interleave(math.prod(stride))
    y = _forward(b, x, b.constant(weight), b.constant(offsets), groups, (1,) * rank, pad, (1,) * rank)
    y = b.reshape(y, (x.shape[0], *counts, outputs, *stride))
    interleaved = [axis for i in range(rank) for axis in (1 + i, 2 + rank + i)]
    y = b.transpose(y, (0, *interleaved, 1 + rank))
    y = b.reshape(y, (x.shape[0], *(count * step for count, step in zip(counts, stride)), outputs))
    return b.crop(y, (0, *skipped, 0), (x.shape[0], *b.shape[2:], outputs))


@rule(aten.convolution.default)
def convolution(
    b: Lowering,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    if not x.dtype.is_floating_point:
        raise Unsupported("only convolutions of floats are supported")
    stride, padding, dilation = (per_axis(sizes, x.rank - 2) for sizes in (stride, padding, dilation))
    x = b.move_axis(x, 1, -1)
    offsets = bias.data if bias is not None and bias.data is not None else torch.zeros(b.shape[1], dtype=x.dtype)
    if transposed:
        y = _transposed(b, x, data_of(weight, "weights"), offsets, groups, stride, padding, dilation)
    else:
        y = _forward(
            b, x, b.move_axis(weight, 1, -1), b.constant(offsets), groups, stride, both_sides(padding), dilation
        )
    return b.move_axis(y if bias is None or bias.data is not None else b.add(y, bias), -1, 1)
