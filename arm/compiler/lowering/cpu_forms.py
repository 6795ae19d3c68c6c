"""Operators in terms of those that our runtime has kernels for, where no rule and no form of PyTorch's does as well."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch._ops import OpOverload

from arm.compiler.lowering.rules import aten
from arm.formats.operators import MAX_JOINED
from arm.frontend.trace_decompositions import Form


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    parts = [part.to(dtype) for part in parts if part.numel()]
    while len(parts) > MAX_JOINED:
        groups = [parts[at : at + MAX_JOINED] for at in range(0, len(parts), MAX_JOINED)]
        parts = [torch.cat(group, dim) if len(group) > 1 else group[0] for group in groups]
    return torch.cat(list(parts), dim)


def _around(x: Tensor, dim: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:dim]), x.shape[dim], -1)


def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.reshape((1,) * (len(repeats) - x.dim()) + tuple(x.shape))
    for dim, times in enumerate(repeats):
        if times > 1:
            shape = (*x.shape[:dim], x.shape[dim] * times, *x.shape[dim + 1 :])
            x = _around(x, dim)[:, None].expand(-1, times, -1, -1).reshape(shape)
    return x


def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for dim, before, after in zip(reversed(range(x.dim())), pad[::2], pad[1::2]):
        if min(before, after) < 0:
            x = x.narrow(dim, max(-before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        if max(before, after) > 0:
            padded = aten.constant_pad_nd(_around(x, dim), [0, 0, max(before, 0), max(after, 0)], value)
            x = padded.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
    return x


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """As one index into the indexed axes together. Separated ones come first, as in PyTorch."""
    columns: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        columns += index.nonzero(as_tuple=True) if index is not None and is_mask else [index]
    given = {axis: index for axis, index in enumerate(columns) if index is not None}
    axes, others = list(given), [axis for axis in range(x.dim()) if axis not in given]
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    flat = None
    for axis, index in given.items():
        index = torch.where(index < 0, index + x.shape[axis], index)
        flat = index if flat is None else flat * x.shape[axis] + index
    assert flat is not None
    before, after = ([x.shape[axis] for axis in side] for side in (others[:at], others[at:]))
    x = x if at == axes[0] == axes[-1] + 1 - len(axes) else x.permute(*axes, *others)
    return x.reshape(*before, -1, *after).index_select(at, flat.flatten()).reshape((*before, *flat.shape, *after))


def _any(x: Tensor, dim: int | list[int] | None = None, keepdim: bool = False) -> Tensor:
    found = x.bool() if dim == [] else x.bool().amax(() if dim is None else dim, keepdim)
    return found.to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


def _fmod(x: Tensor, y: Tensor | float) -> Tensor:
    return x - x.div(y, rounding_mode="trunc") * y


FORMS: dict[OpOverload, Form] = {
    aten.cat.default: _cat,
    aten.constant_pad_nd.default: _pad,
    aten.repeat.default: _repeat,
    aten.scatter.value: lambda x, dim, index, value: x.scatter(dim, index, x.new_full(index.shape, value)),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _any),
    **dict.fromkeys((aten.fmod.Tensor, aten.fmod.Scalar), _fmod),
    **dict.fromkeys((aten.index.Tensor, aten._unsafe_index.Tensor), _index),
}
