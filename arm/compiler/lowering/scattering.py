"""Operators that write elements by index. Of two writes to one place the later wins, which SCATTER leaves undefined."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from arm.base.errors import Unsupported
from arm.compiler.lowering.arithmetic import Term
from arm.compiler.lowering.indexing import flat_index, gather, index_select, indexed_axes_merged
from arm.compiler.lowering.linear import matmul
from arm.compiler.lowering.rules import Lowering, aten, expansion, rule
from arm.ir.builder import inverse, with_axis
from arm.ir.graph import Value

_MAX_PAIRS = 1 << 20


def _hits(b: Lowering, index: Value, size: int) -> Value:
    """[..., write, place]: whether that write goes to that place."""
    if index.numel * size > _MAX_PAIRS:
        raise Unsupported(f"it has more than {_MAX_PAIRS:,} pairs of an index and a place")
    return b.elementwise("equal", b.reshape(index, (*index.shape, 1)), torch.arange(size))


def _sources(b: Lowering, index: Value, size: int) -> Value:
    """For each place, where its element is among the old ones followed by the new."""
    writes = size + torch.arange(index.shape[-1])
    if index.data is not None:
        places = torch.arange(size).expand(*index.shape[:-1], size)
        return b.constant(places.scatter_reduce(-1, index.data.long(), writes.expand(index.shape), "amax").int())
    chosen = b.select(_hits(b, index, size), b.constant(writes.view(-1, 1).int()), torch.arange(size))
    if writes[-1] < 1 << 15:  # An NPU takes the maximum of narrow integers in one step.
        chosen = b.emit("cast", chosen, dtype=torch.int16, fits=True)
    return b.cast(b.reshape(b.reduce("reduce_max", chosen, [-2]), (*index.shape[:-1], size)), torch.int32)


def _put_by_mask(b: Lowering, x: Value, axis: int, mask: Value, new: Value) -> Value:
    after = x.rank - axis - mask.rank
    if math.prod(new.shape[: max(0, new.rank - after)]) > 1:
        raise Unsupported("a mask that takes a different element for each place must be constant")
    new = b.reshape(new, new.shape[max(0, new.rank - after) :])
    return b.select(b.reshape(b.convert(mask, torch.bool), mask.shape + (1,) * after), new, x)


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(b: Lowering, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool) -> Value:
    new, given = b.convert(new, x.dtype), [(axis, index) for axis, index in enumerate(indices) if index is not None]
    is_mask = len(given) == 1 and given[0][1].dtype in (torch.bool, torch.uint8)
    if is_mask and not accumulate and (given[0][1].data is None or new.numel == 1):
        return _put_by_mask(b, x, *given[0], new)
    axes, flat = flat_index(b, x, indices)
    if not flat.numel:
        return x
    rows, axis, order = indexed_axes_merged(b, x, axes)
    spread = (*rows.shape[:axis], *flat.shape, *rows.shape[axis + 1 :])
    new = b.broadcast(b.reshape(new, new.shape[max(0, new.rank - len(spread)) :]), spread)
    new, flat, size = b.reshape(new, with_axis(rows.shape, axis, -1)), b.reshape(flat, (-1,)), rows.shape[axis]
    if accumulate:
        sums = matmul(b, b.move_axis(new, axis, -1), b.convert(_hits(b, flat, size), x.dtype))
        rows = b.add(b.convert(rows, sums.dtype), b.move_axis(b.reshape(sums, sums.shape[-rows.rank :]), -1, axis))
    elif flat.numel == 1 and flat.data is None:  # One step into a cache.
        rows = b.select(b.reshape(_hits(b, flat, size), with_axis((1,) * rows.rank, axis, size)), new, rows)
    else:
        rows = index_select(b, b.concat([rows, new], axis), axis, _sources(b, flat, size))
    return b.transpose(b.reshape(rows, [x.shape[i] for i in order]), inverse(order))


def _along_last(write: Callable[[Lowering, Value, Value, Value], Value]) -> Callable[..., Value]:
    def lower(b: Lowering, x: Value, dim: int, index: Value, source: Term) -> Value:
        if not index.numel:
            return x
        x, index = b.with_rank(x, max(1, x.rank)), b.with_rank(index, max(1, x.rank))
        dim, new, origin = dim % x.rank, b.convert(source, x.dtype), (0,) * x.rank
        new = b.crop(new, origin, index.shape) if new.rank else b.broadcast(new, index.shape)

        def written(part: Value) -> Value:
            """The index may cover only the start of the other axes."""
            for axis in (axis for axis in range(x.rank) if axis != dim and index.shape[axis] < part.shape[axis]):
                cut, end = index.shape[axis], part.shape[axis]
                return b.concat([written(b.slice(part, axis, 0, cut)), b.slice(part, axis, cut, end)], axis)
            moved = (b.move_axis(value, dim, -1) for value in (part, index, new))
            return b.convert(b.move_axis(write(b, *moved), -1, dim), x.dtype)

        return written(x)

    return lower


@rule(aten.scatter.src, aten.scatter.value)
@_along_last
def scatter(b: Lowering, x: Value, index: Value, new: Value) -> Value:
    return gather(b, b.concat([x, new], -1), -1, _sources(b, index, x.shape[-1]))


@rule(aten.scatter_add.default)
@_along_last
def scatter_add(b: Lowering, x: Value, index: Value, new: Value) -> Value:
    hits = b.convert(_hits(b, index, x.shape[-1]), x.dtype)
    sums = matmul(b, b.reshape(new, (*new.shape[:-1], 1, -1)), hits)
    return b.add(b.convert(x, sums.dtype), b.reshape(sums, x.shape))


def _through_view(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def expand(x: Tensor, new: Tensor, *args: Any) -> Tensor:
        places = view(torch.arange(x.numel()).view(x.shape), *args).flatten()
        return x.flatten().index_put((places,), new.flatten()).view(x.shape)

    return expand


expansion(aten.diagonal_scatter.default)(_through_view(torch.diagonal))
expansion(aten.as_strided_scatter.default)(_through_view(torch.as_strided))


@expansion(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, new: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, new.flatten().index_select(0, places).view(x.shape), x)


@expansion(aten.col2im.default)
def _col2im(x: Tensor, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    """A transposed convolution, in which each channel has one tap."""
    spans = [n + 2 * p - d * (k - 1) - 1 for n, p, d, k in zip(size, padding, dilation, kernel)]
    taps = math.prod(kernel)
    channels = x.shape[-2] // taps
    weight = torch.eye(taps, dtype=x.dtype).view(taps, 1, *kernel).repeat(channels, 1, 1, 1)
    counts, rests = zip(*map(divmod, spans, stride))
    blocks = x.unflatten(-1, [count + 1 for count in counts])
    return torch.nn.functional.conv_transpose2d(blocks, weight, None, stride, padding, rests, channels, dilation)
