"""Writes each sum as the target does it best: as a convolution with equal weights, or with TOSA's REDUCE_SUM."""

import math
from collections.abc import Sequence

import torch

from arm.compiler.passes.layout import grid
from arm.ir.attributes import Sum
from arm.ir.builder import Builder, is_square, with_axis
from arm.ir.graph import Node, Value
from arm.ir.passes import rewrites

_MAX_KERNEL = (64, 1024)  # Height and width.
_MAX_CHANNELS = 4096  # In one step, so that the accumulator holds 16-bit terms.


def _reduce_sum(b: Builder, x: Value, axis: int, factor: float) -> Value:
    shape = with_axis(x.shape, axis, 1)
    if b.quantized:
        return b.emit("reduce_sum", x, shape=shape, axis=axis, factor=factor)
    return b.mul(b.emit("reduce_sum", x, shape=shape, axis=axis), factor)


def _window(b: Builder, x: Value, kernel: Sequence[int], factor: float) -> Value:
    return b.conv2d(x, torch.full((*kernel, x.shape[3], 1), factor), depthwise=True)


def _in_two_steps(b: Builder, x: Value, before: int, count: int, after: int, part: int, factor: float) -> Value:
    padded = b.pad_axis(b.reshape(x, (before, count, after)), 1, 0, -count % part)
    partial = _along(b, b.reshape(padded, (1, -1, part, after)), 2, 2, 1 / part, may_fold=False)
    with b.wide():
        return _along(b, b.reshape(partial, (1, before, -1, after)), 2, 2, factor * part, may_fold=False)


def _along(b: Builder, x: Value, first: int, last: int, factor: float, may_fold: bool = True) -> Value:
    """Over the neighbouring axes from `first` to `last`. The result has the right elements, in any shape."""
    before, count, after = map(math.prod, (x.shape[:first], x.shape[first : last + 1], x.shape[last + 1 :]))
    is_slow = before == 1 and count > (b.target.max_lone_window or count)
    if after > 1 and x.rank == 4 and 0 < first <= last < 3:
        kernel = [x.shape[axis] if first <= axis <= last else 1 for axis in (1, 2)]
        if min(kernel) > 1 and (is_slow or count > _MAX_KERNEL[1]) and kernel[1] <= _MAX_KERNEL[1]:
            rows = _window(b, x, (1, kernel[1]), 1 / kernel[1])
            with b.wide():
                return _along(b, rows, 1, 1, factor * kernel[1], may_fold=False)
        if kernel[0] <= _MAX_KERNEL[0] and count <= _MAX_KERNEL[1] and not (is_slow and may_fold):
            return _window(b, x, kernel, factor)
    limit = _MAX_CHANNELS if after == 1 else _MAX_KERNEL[1]
    if count > limit:
        part = next((n for n in range(limit, limit // 16, -1) if count % n == 0), limit)
        return _in_two_steps(b, x, before, count, after, part, factor)
    if after == 1:
        fits = x.shape[-1] == count and math.prod(x.shape[:-3]) == 1
        if is_square(x) and x.shape[-1] == count:  # Quantization may want this one in 32 bits.
            return _reduce_sum(b, x, x.rank - 1, factor)
        if b.target.sums_channels:
            rows = x if fits else b.reshape(x, (1, *grid(before), count))
            return _reduce_sum(b, rows, rows.rank - 1, factor)
        return b.linear(b.reshape(x, (before, count)), torch.full((1, count), factor))
    if is_slow and may_fold and (part := max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)) > 2:
        return _in_two_steps(b, x, before, count, after, part, factor)
    return _window(b, b.reshape(x, (1, before, count, after)), (1, count), factor)


def _as_convolutions(b: Builder, x: Value, axes: Sequence[int], factor: float) -> Value:
    """The first stretch of neighbouring axes, then the rest. Channels go last and alone: that is another kernel."""
    count = 1
    while count < len(axes) and axes[count] == axes[0] + count and axes[count] < x.rank - 1:
        count += 1
    shape = [1 if axis in axes[:count] else n for axis, n in enumerate(x.shape)]
    if count == len(axes):
        return b.reshape(_along(b, x, axes[0], axes[-1], factor), shape)
    terms = x.numel // math.prod(shape)
    partial = b.reshape(_along(b, x, axes[0], axes[count - 1], 1 / terms), shape)
    with b.wide():
        return _as_convolutions(b, partial, axes[count:], factor * terms)


@rewrites("sum")
def lower_sums(b: Builder, node: Node[Sum], x: Value) -> Value:
    axes, factor = node.attrs.axes, node.attrs.factor
    with b.wide(node.wide):
        if b.quantized and b.target.int16:
            return _as_convolutions(b, x, axes, factor)
        for axis in axes:
            x = _reduce_sum(b, x, axis, factor if axis == axes[0] else 1.0)
        return x
