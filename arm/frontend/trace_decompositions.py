"""Operators written in terms of others, so that the graph has few kinds of view and the rules have few cases."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten

Form = Callable[..., Any]

# A form may return NotImplemented to leave the call as it is.
CANONICAL: dict[OpOverload, Form] = {}  # These apply always.
EXPANSIONS: dict[OpOverload, Form] = {}  # These apply to what the caller does not keep, before PyTorch's own.


def _register(table: dict[OpOverload, Form], *ops: OpOverload) -> Callable[[Form], Form]:
    def decorator(form: Form) -> Form:
        table.update(dict.fromkeys(ops, form))
        return form

    return decorator


_canonical, expansion = functools.partial(_register, CANONICAL), functools.partial(_register, EXPANSIONS)


@functools.cache
def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's own, or for a `_copy` form the view that it copies."""
    from torch._decomp import decomposition_table

    if torch.Tag.view_copy in op.tags:
        view = getattr(getattr(aten, op._opname.removesuffix("_copy"), None), op._overloadname, None)
        if view is aten.view.default:
            return lambda x, shape: x.clone(memory_format=torch.contiguous_format).view(shape)
        if view is not None and len(op._schema.returns) == 1 and str(op._schema.returns[0].type) == "Tensor":
            return lambda *args, **kwargs: view(*args, **kwargs).clone()
        return view
    return decomposition_table.get(op)


_canonical(aten.t.default)(lambda x: x.permute(list(reversed(range(x.dim())))))
_canonical(aten._unsafe_view.default, aten._reshape_alias.default)(lambda x, shape, *_: x.view(shape))
_canonical(aten.detach.default, aten.detach_.default, aten.lift_fresh.default)(lambda x: x)
_canonical(aten.lift_fresh_copy.default)(Tensor.clone)
_canonical(aten.unbind.int)(lambda x, dim=0: [x.select(dim, at) for at in range(x.shape[dim])])


@_canonical(aten.transpose.int)
def _transpose(x: Tensor, a: int, b: int) -> Tensor:
    dims = list(range(x.dim()))
    if dims:
        dims[a], dims[b] = dims[b], dims[a]
    return x.permute(dims)


@_canonical(aten.unsqueeze.default)
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim %= x.dim() + 1
    return x.view(*x.shape[:dim], 1, *x.shape[dim:])


@_canonical(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    dims = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    dropped = {dim % max(1, x.dim()) for dim in dims}
    return x.view([n for dim, n in enumerate(x.shape) if n != 1 or dim not in dropped])


@_canonical(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes))]


@_canonical(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, at, at + size) for at in range(0, max(1, x.shape[dim]), max(1, size))]


@_canonical(aten.copy.default, aten.fill.Tensor)
def _copy(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(destination.dtype).expand(destination.shape).clone(memory_format=torch.contiguous_format)


@_canonical(aten.fill.Scalar, aten.full_like.default, aten.zero.default, aten.zeros_like.default)
@_canonical(aten.empty_like.default)
def _full_like(x: Tensor, value: float = 0, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.full(x.shape, value, dtype=dtype or x.dtype)


@_canonical(aten.new_full.default, aten.new_zeros.default, aten.new_empty.default)
def _new_full(x: Tensor, shape: Sequence[int], value: float = 0, *, dtype: Any = None, **_: Any) -> Tensor:
    return torch.full(shape, value, dtype=dtype or x.dtype)


_canonical(aten.ones_like.default)(functools.partial(_full_like, value=1))
_canonical(aten.new_ones.default)(functools.partial(_new_full, value=1))
# Zeros, so that no stale memory reaches the file.
_canonical(aten.empty.memory_format)(lambda shape, dtype=None, **_: torch.zeros(shape, dtype=dtype))


@_canonical(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float) -> Any:
    """The form that the CPU has a kernel for."""
    if training:
        return NotImplemented
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, *rest)


@expansion(aten.lstm.input)
def _lstm(*args: Any) -> Any:
    """Step by step. PyTorch would otherwise choose oneDNN's fused operator, which ExecuTorch lacks."""
    with torch.backends.mkldnn.flags(enabled=False):
        return aten.lstm.input(*args)
