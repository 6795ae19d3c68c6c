"""Maximum and average pooling, of any rank."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch.nn import functional as F

from arm.graph.ir import Value
from arm.ops.convolution import both_sides, per_axis
from arm.ops.resampling import resample
from arm.ops.rules import Lowering, aten, rule

Sizes = Sequence[int]
Plane = Callable[[Value, slice], Value]


def over_planes(b: Lowering, x: Value, rank: int, pool: Plane) -> Value:
    """Calls `pool(NHWC value, which of the rank spatial axes)`. Three axes take two rounds."""
    x = b.move_axis(b.reshape(x, (-1, *x.shape[-rank - 1 :])), 1, -1)
    batch, channels = x.shape[0], x.shape[-1]
    y = pool(b.reshape(x, (-1, *x.shape[-3:])), slice(rank - 2, rank))
    if rank == 3:
        plane = y.shape[1:3]
        y = pool(b.reshape(y, (batch, x.shape[1], -1, channels)), slice(0, 1))
        y = b.reshape(y, (batch, -1, *plane, channels))
    return b.move_axis(y, -1, 1)


def _window(b: Lowering, x: Value, extent: Sizes, stride: Sizes, padding: Sizes) -> list[int]:
    """The padding that gives the call's own output size, which covers `ceil_mode`."""
    rank, pad = len(extent), list(both_sides(padding))
    for i, (size, count) in enumerate(zip(x.shape[-rank:], b.shape[-rank:])):
        pad[2 * i + 1] = (count - 1) * stride[i] + extent[i] - size - padding[i]
    return pad


def _part(axes: slice, kernel: Sizes, stride: Sizes, pad: Sizes) -> tuple[Sizes, Sizes, Sizes]:
    """The window along `axes`, filled up to two of them."""
    return (*kernel[axes], 1)[:2], (*stride[axes], 1)[:2], (*pad[2 * axes.start : 2 * axes.stop], 0, 0)[:4]


def _max_pool(rank: int) -> Callable[..., Value]:
    def lower(b: Lowering, x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, _: bool) -> Value:
        kernel, stride, padding, dilation = (per_axis(s, rank) for s in (kernel, stride or kernel, padding, dilation))
        pad = _window(b, x, [(k - 1) * d + 1 for k, d in zip(kernel, dilation)], stride, padding)
        if max(dilation) == 1:
            return over_planes(b, x, rank, lambda v, axes: b.pool("max_pool2d", v, *_part(axes, kernel, stride, pad)))
        for i, axis in enumerate(range(-rank, 0)):
            padded = b.pad_axis(x, axis, *pad[2 * i : 2 * i + 2], value=-math.inf)
            stop = (b.shape[axis] - 1) * stride[i] + 1
            x, *taps = (
                b.slice(padded, axis, k * dilation[i], k * dilation[i] + stop, stride[i]) for k in range(kernel[i])
            )
            for tap in taps:
                x = b.elementwise("maximum", x, tap)
        return x

    return lower


rule(aten.max_pool2d_with_indices.default)(_max_pool(2))
rule(aten.max_pool3d_with_indices.default)(_max_pool(3))


def _avg_pool(rank: int) -> Callable[..., Value]:
    def lower(
        b: Lowering,
        x: Value,
        kernel: Sizes,
        stride: Sizes,
        padding: Sizes,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor: int | None,
    ) -> Value:
        kernel, stride, padding = (per_axis(sizes, rank) for sizes in (kernel, stride or kernel, padding))
        if kernel == x.shape[-rank:] and not any(padding):
            return b.sum(x, range(-rank, 0), 1 / (divisor or math.prod(kernel)))
        pad = _window(b, x, kernel, stride, padding)

        def average(v: Value, axes: slice) -> Value:
            """As a convolution: unlike TOSA's pooling, it can choose its output's scale, and it pads with zeros."""
            size, *window = _part(axes, kernel, stride, pad)
            weight = torch.full((*size, v.shape[3], 1), 1 / math.prod(size))
            return b.conv2d(v, weight, None, *window, depthwise=True)

        y = over_planes(b, x, rank, average)
        ones, pool = torch.ones(1, 1, *x.shape[-rank:]), getattr(F, f"avg_pool{rank}d")
        wanted = pool(ones, kernel, stride, padding, ceil_mode, count_include_pad, divisor)
        correction = wanted / pool(ones, kernel, stride, padding, ceil_mode, True, math.prod(kernel))
        return y if bool((correction == 1).all()) else b.mul(y, correction)

    return lower


rule(aten.avg_pool2d.default)(_avg_pool(2))
rule(aten.avg_pool3d.default)(_avg_pool(3))


def _adaptive_windows(size: int, count: int) -> list[tuple[int, int]]:
    return [(start // count, -(-stop // count)) for start, stop in pairwise(range(0, size * count + 1, size))]


@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(b: Lowering, x: Value, sizes: Sizes) -> Value:
    rank = len(sizes)
    if all(size % count == 0 for size, count in zip(x.shape[-rank:], sizes)):
        kernel = [size // count for size, count in zip(x.shape[-rank:], sizes)]
        return _avg_pool(rank)(b, x, kernel, kernel, [0], False, True, None)
    for axis, count in enumerate(sizes, -rank):
        x = resample(b, x, axis, F.adaptive_avg_pool1d(torch.eye(x.shape[axis]), count).T)
    return x


@rule(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(b: Lowering, x: Value, sizes: Sizes) -> Value:
    rank = len(sizes)
    if all(size % count == 0 for size, count in zip(x.shape[-rank:], sizes)):
        kernel = [size // count for size, count in zip(x.shape[-rank:], sizes)]
        return _max_pool(rank)(b, x, kernel, kernel, [0], [1], False)
    for axis, count in enumerate(sizes, x.rank - rank):
        windows = _adaptive_windows(x.shape[axis], count)
        x = b.concat([b.reduce("reduce_max", b.slice(x, axis, *window), [axis]) for window in windows], axis)
    return x
