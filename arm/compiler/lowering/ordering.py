"""Operators that say where the largest or smallest elements are. Of equal elements, the first comes first."""

from typing import Any

import torch
from torch import Tensor

from arm.base.errors import Unsupported
from arm.compiler.lowering.arithmetic import promoted
from arm.compiler.lowering.rules import Lowering, aten, expansion, rule
from arm.ir.graph import Value

_MAX_ROUNDS = 16  # Past this many, comparing all pairs takes fewer operators than finding one extreme after another.
_MAX_PAIRS = 1 << 20


def _comparable(b: Lowering, x: Value) -> Value:
    return promoted(b, b.with_rank(x, max(1, x.rank)), dtype=x.dtype)[0]


def _extreme(b: Lowering, x: Value, axis: int, largest: bool) -> Value:
    return b.reduce("reduce_max" if largest else "reduce_min", x, [axis])


def first_of(b: Lowering, flags: Value, axis: int, places: Tensor | None = None) -> Value:
    """The smallest of `places`, by default the positions along the axis, that has its flag set. The axis is kept."""
    if places is None:
        places = torch.arange(flags.shape[axis]).view(-1, *(1,) * (flags.rank - 1 - axis % flags.rank))
    end = int(places.max()) + 1
    countdown = b.mul(b.convert(flags, torch.int32), end - places)
    if end < 1 << 15:  # An NPU pools no int32.
        countdown = b.emit("cast", countdown, dtype=torch.int16, fits=True)
    return b.sub(end, b.cast(_extreme(b, countdown, axis, True), torch.int32))


def _place_of_extreme(b: Lowering, x: Value, axis: int, largest: bool) -> Value:
    if not x.dtype.is_floating_point:
        return first_of(b, b.elementwise("equal", x, _extreme(b, x, axis, largest)), axis)
    x, axis = b.with_rank(x if largest else b.mul(x, -1), x.rank + (x.rank == 1)), axis % x.rank + (x.rank == 1)
    return b.emit("argmax", x, shape=x.shape[:axis] + x.shape[axis + 1 :], dtype=torch.int32, axis=axis)


def _arg(b: Lowering, x: Value, dim: int | None, largest: bool) -> Value:
    return _place_of_extreme(b, _comparable(b, b.reshape(x, (-1,)) if dim is None else x), dim or 0, largest)


rule(aten.argmax.default)(lambda b, x, dim, keepdim: _arg(b, x, dim, True))
rule(aten.argmin.default)(lambda b, x, dim, keepdim: _arg(b, x, dim, False))
rule(aten.max.dim)(lambda b, x, dim, keepdim: (_extreme(b, _comparable(b, x), dim, True), _arg(b, x, dim, True)))
rule(aten.min.dim)(lambda b, x, dim, keepdim: (_extreme(b, _comparable(b, x), dim, False), _arg(b, x, dim, False)))


def _one_by_one(b: Lowering, x: Value, count: int, largest: bool) -> tuple[Value, Value]:
    worst, values, places = _extreme(b, x, -1, not largest), [], []
    free = b.constant(torch.ones(x.shape, dtype=torch.bool))
    for done in range(count):
        values.append(_extreme(b, b.select(free, x, worst) if done else x, -1, largest))
        places.append(first_of(b, b.elementwise("logical_and", free, b.elementwise("equal", x, values[-1])), -1))
        is_other = b.elementwise("logical_not", b.elementwise("equal", places[-1], torch.arange(x.shape[-1])))
        free = b.elementwise("logical_and", free, is_other)
    return b.concat(values, -1), b.concat(places, -1)


def _by_rank(b: Lowering, x: Value, count: int, largest: bool) -> tuple[Value, Value]:
    """An element's rank is the number of those that come before it."""
    size = x.shape[-1]
    if x.numel * size > _MAX_PAIRS:
        raise Unsupported(f"it has more than {_MAX_PAIRS:,} pairs of elements to compare")
    column, row = b.reshape(x, (-1, size, 1)), b.reshape(x, (-1, 1, size))
    better, tied = (b.elementwise(op, *(row, column)[:: 1 if largest else -1]) for op in ("greater", "greater_equal"))
    precedes = b.select(b.constant(torch.ones(1, size, size, dtype=torch.bool).tril(-1)), tied, better)
    ranks = b.sum(b.convert(precedes, torch.int32), [2])
    hits = b.elementwise("equal", ranks, torch.arange(count))
    values = _extreme(b, b.select(hits, column, _extreme(b, column, 1, False)), 1, True)
    shape = (*x.shape[:-1], count)
    return b.reshape(values, shape), b.reshape(first_of(b, hits, 1), shape)


@rule(aten.topk.default)
def topk(b: Lowering, x: Value, count: int, dim: int, largest: bool, *_: Any) -> tuple[Value, ...]:
    x = b.move_axis(_comparable(b, x), dim, -1)
    few = count <= _MAX_ROUNDS and 8 * count <= x.shape[-1]
    return tuple(b.move_axis(y, -1, dim) for y in (_one_by_one if few else _by_rank)(b, x, count, largest))


@rule(aten.sort.default)
def sort(b: Lowering, x: Value, dim: int, descending: bool) -> tuple[Value, ...]:
    return topk(b, x, x.shape[dim] if x.rank else 1, dim, descending)


rule(aten.sort.stable)(lambda b, x, stable, dim, descending: sort(b, x, dim, descending))
expansion(aten.sort.default)(lambda x, dim=-1, descending=False: x.topk(x.shape[dim], dim, descending))


@expansion(aten.sort.stable)
def _sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """The CPU's topk keeps no order among equals."""
    return NotImplemented if stable else x.topk(x.shape[dim], dim, descending)


@expansion(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    kth = (part.narrow(dim, k - 1, 1) for part in torch.atleast_1d(x).topk(k, dim, largest=False))
    return tuple((part if keepdim and x.dim() else part.squeeze(dim)).clone() for part in kth)


expansion(aten.median.dim)(lambda x, dim, keepdim=False: _kthvalue(x, ((x.shape or [1])[dim] + 1) // 2, dim, keepdim))
expansion(aten.median.default)(lambda x: x.flatten().median(0)[0])


@expansion(aten.bucketize.Tensor)
def _bucketize(x: Tensor, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    passed = x[..., None] >= boundaries if right else x[..., None] > boundaries
    return passed.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@expansion(aten.searchsorted.Tensor)
def _searchsorted(line: Tensor, x: Tensor, *, out_int32: bool = False, right: bool = False, **options: Any) -> Any:
    """A count does not depend on the order, so a `sorter` changes nothing."""
    boundaries = line[..., None, :] if line.dim() > 1 else line
    return _bucketize(x, boundaries, out_int32=out_int32, right=right or options.get("side") == "right")
