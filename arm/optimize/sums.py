"""Writes each sum as the target does it best: as a convolution with equal weights, or with TOSA's REDUCE_SUM."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from arm.graph.ir import Graph, Node, Value
from arm.optimize.layout import grid
from arm.rewrite.builder import Builder, with_axis
from arm.rewrite.rebuild import rebuild

_MAX_KERNEL_SIDE = 64
_MAX_TERMS = 4096  # In one step, so that the NPU's accumulator and kernel limits hold.


def _along(b: Builder, x: Value, first: int, last: int, factor: float) -> Value:
    """Over the neighbouring axes from `first` to `last`."""
    before, count, after = (
        math.prod(part) for part in (x.shape[:first], x.shape[first : last + 1], x.shape[last + 1 :])
    )
    shape = (*x.shape[:first], *(1,) * (last + 1 - first), *x.shape[last + 1 :])
    limit = _MAX_TERMS if after == 1 else _MAX_KERNEL_SIDE
    if x.rank == 4 and 0 < first <= last < 3 and max(x.shape[first : last + 1]) <= _MAX_KERNEL_SIDE:
        kernel = [x.shape[axis] if first <= axis <= last else 1 for axis in (1, 2)]
        return b.conv2d(x, torch.full((*kernel, x.shape[3], 1), factor), depthwise=True)
    if count > limit:
        parts = next((n for n in range(limit, limit // 8, -1) if count % n == 0), limit)
        padded = b.pad_axis(b.reshape(x, (before, count, after)), 1, 0, -count % parts)
        partial = _along(b, b.reshape(padded, (1, -1, parts, after)), 2, 2, 1 / parts)
        with b.wide():
            return b.reshape(_along(b, b.reshape(partial, (1, before, -1, after)), 2, 2, factor * parts), shape)
    if after == 1:
        rows = x if x.rank == 4 and x.shape[0] == 1 and x.shape[3] == count else b.reshape(x, (1, *grid(before), count))
        return b.reshape(b.conv2d(rows, torch.full((1, 1, 1, count), factor)), shape)
    return b.reshape(_along(b, b.reshape(x, (1, before, count, after)), 2, 2, factor), shape)


def _as_convolutions(b: Builder, x: Value, axes: Sequence[int], factor: float) -> Value:
    """The first stretch of neighbouring axes, then the rest. Channels go last and alone: that is another kernel."""
    count = 1
    while count < len(axes) and axes[count] == axes[0] + count and axes[count] < x.rank - 1:
        count += 1
    if count == len(axes):
        return _along(b, x, axes[0], axes[-1], factor)
    terms = math.prod(x.shape[axis] for axis in axes[:count])
    partial = _along(b, x, axes[0], axes[count - 1], 1 / terms)
    with b.wide():
        return _as_convolutions(b, partial, axes[count:], factor * terms)


def lower_sums(graph: Graph, b: Builder) -> Graph:
    def rewrite(b: Builder, node: Node, *inputs: Value) -> Value | None:
        if node.op != "sum":
            return None
        (x,), axes, factor = inputs, node.attrs["axes"], node.attrs["factor"]
        with b.wide() if node.attrs.get("wide") else nullcontext():
            if b.quantized and b.target.int16:
                return _as_convolutions(b, x, axes, factor)
            for axis in axes:
                x = b.emit("reduce_sum", x, shape=with_axis(x.shape, axis, 1), axis=axis)
            return b.mul(x, factor)

    return rebuild(graph, b, rewrite)
