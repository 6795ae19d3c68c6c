"""Operators that pick elements by index."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from arm.base.errors import Unsupported
from arm.compiler.lowering.rules import Lowering, aten, expansion, rule
from arm.ir.builder import Builder, with_axis
from arm.ir.graph import Value

_MAX_SLICES = 32  # Past this many, one gather or product costs less than a copy for each.
_MAX_ONE_HOT = 1 << 20


def _runs(indices: list[int]) -> list[range]:
    """The indices as few evenly spaced, rising runs."""
    runs = [range(indices[0], indices[0] + 1)]
    for at, index in enumerate(indices[1:], 1):
        last, following = runs[-1], indices[at + 1 : at + 2]
        step = index - last[-1]
        is_stride = step > 1 and following == [index + step] and len(last) == 1
        if step == last.step or is_stride:
            runs[-1] = range(last.start, index + 1, step)
        else:
            runs.append(range(index, index + 1))
    return runs


def take(b: Builder, x: Value, axis: int, indices: Tensor) -> Value:
    """The elements at constant `indices` along an axis."""
    axis %= x.rank
    size = x.shape[axis]
    indices = indices.long() % size
    runs = _runs(indices.tolist())
    is_scattered = len(runs) > _MAX_SLICES and x.data is None
    if is_scattered and b.target.has_gather:
        return _take_varying(b, x, axis, b.constant(indices.int()))
    if is_scattered and x.dtype.is_floating_point and size * len(indices) <= _MAX_ONE_HOT:
        one_hot = torch.nn.functional.one_hot(indices, size).float()
        return b.move_axis(b.linear(b.move_axis(x, axis, -1), one_hot), -1, axis)
    return b.concat([b.slice(x, axis, run.start, run.stop, run.step) for run in runs], axis)


def _take_varying(b: Builder, x: Value, axis: int, indices: Value) -> Value:
    rows = b.move_axis(x, axis, 0)
    picked = b.gather(b.reshape(rows, (1, rows.shape[0], -1)), b.reshape(b.cast(indices, torch.int32), (1, -1)))
    return b.move_axis(b.reshape(picked, with_axis(rows.shape, 0, indices.numel)), 0, axis)


@rule(aten.index_select.default)
def index_select(b: Lowering, x: Value, dim: int, index: Value) -> Value:
    x = b.with_rank(x, max(1, x.rank))
    if index.data is not None:
        return take(b, x, dim, index.data.flatten())
    return _take_varying(b, x, dim % x.rank, index)


@rule(aten.embedding.default)
def embedding(b: Lowering, table: Value, tokens: Value, *_: Any) -> Value:
    return index_select(b, table, 0, tokens)


@rule(aten.gather.default)
def gather(b: Lowering, x: Value, dim: int, index: Value, *_: Any) -> Value:
    x, index = (b.with_rank(value, max(1, x.rank)) for value in (x, index))
    dim %= x.rank
    x = b.move_axis(b.crop(x, (0,) * x.rank, with_axis(index.shape, dim, x.shape[dim])), dim, -1)
    index = b.move_axis(index, dim, -1)
    if index.data is not None:
        starts = torch.arange(0, x.numel, x.shape[-1]).view(*x.shape[:-1], 1)
        picked = take(b, b.reshape(x, (-1,)), 0, (index.data + starts).flatten())
    else:
        picked = b.gather(b.reshape(x, (-1, x.shape[-1], 1)), b.reshape(index, (-1, index.shape[-1])))
    return b.move_axis(b.reshape(picked, index.shape), -1, dim)


def _integer_indices(b: Lowering, indices: Sequence[Value | None]) -> list[Value | None]:
    """Each constant mask as the positions that it selects."""
    result: list[Value | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            if index.data is None:
                raise Unsupported("a mask that selects elements must be constant")
            result += [b.constant(column.int()) for column in index.data.nonzero(as_tuple=True)]
        else:
            result.append(index)
    return result


def flat_index(b: Lowering, x: Value, indices: Sequence[Value | None]) -> tuple[list[int], Value]:
    """The axes that are indexed, and one index into those axes flattened together."""
    given = {axis: index for axis, index in enumerate(_integer_indices(b, indices)) if index is not None}
    flat = None
    for axis, index in given.items():
        index = b.convert(index, torch.int32)
        index = b.add(index, b.mul(b.elementwise("arithmetic_right_shift", index, 31), -x.shape[axis]))  # From the end.
        flat = index if flat is None else b.add(b.mul(flat, x.shape[axis]), index)
    assert flat is not None
    return list(given), flat


def indexed_axes_merged(b: Lowering, x: Value, axes: list[int]) -> tuple[Value, int, list[int]]:
    """x with `axes` as one, where that is, and the order of the old axes. Separated ones come first, as in PyTorch."""
    others = [axis for axis in range(x.rank) if axis not in axes]
    at = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    order, shape = [*others[:at], *axes, *others[at:]], [x.shape[axis] for axis in others]
    shape.insert(at, math.prod(x.shape[axis] for axis in axes))
    return b.reshape(b.transpose(x, order), shape), at, order


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: Lowering, x: Value, indices: Sequence[Value | None]) -> Value:
    axes, flat = flat_index(b, x, indices)
    return index_select(b, *indexed_axes_merged(b, x, axes)[:2], flat)


@expansion(aten.one_hot.default)
def _one_hot(index: Tensor, classes: int = -1) -> Tensor:
    return NotImplemented if classes < 0 else (index[..., None] == torch.arange(classes)).long()


@expansion(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    table: Tensor,
    tokens: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """The modes are sum, mean and max. The further results serve only training."""
    bag = (torch.arange(len(tokens)) >= offsets[:, None]).sum(0) - 1
    members = bag == torch.arange(len(offsets) - include_last_offset)[:, None]
    members = members & (tokens != padding_idx) if padding_idx >= 0 else members
    rows = torch.nn.functional.embedding(tokens, table)
    if mode == 2:
        largest = torch.where(members[..., None], rows, rows.amin(0)).amax(1)
        return largest * members.any(1, keepdim=True), bag, bag, bag
    shares = members.to(table.dtype) if per_sample_weights is None else members * per_sample_weights
    return (shares / shares.sum(1, keepdim=True).clamp(min=1) if mode else shares) @ rows, bag, bag, bag
