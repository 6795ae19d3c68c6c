"""Running sums, products and extremes, in a number of steps that grows with the logarithm of the length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from arm.compiler.lowering.rules import aten, expansion

_BLOCK = 128
Step = Callable[[Tensor, Tensor], Tensor]


def _in_result_type(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64), copy=True)


def _scan(x: Tensor, dim: int, step: Step) -> Tensor:
    size, reach = x.shape[dim] if x.dim() else 1, 1
    while reach < size:
        joined = step(x.narrow(dim, 0, size - reach), x.narrow(dim, reach, size - reach))
        x, reach = torch.cat([x.narrow(dim, 0, reach), joined], dim), 2 * reach
    return x.clone()


def _running_sums(x: Tensor) -> Tensor:
    """Along the last axis, as products with triangles of ones."""
    size = x.shape[-1]
    if size <= _BLOCK:
        return x @ torch.ones(size, size, dtype=x.dtype).triu()
    inside = _running_sums(torch.nn.functional.pad(x, (0, -size % _BLOCK)).unflatten(-1, (-1, _BLOCK)))
    before = torch.nn.functional.pad(_running_sums(inside[..., :-1, -1]), (1, 0))
    return (inside + before[..., None]).flatten(-2)[..., :size]


@expansion(aten.cumsum.default)
def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = _in_result_type(x, dtype)
    if x.is_floating_point() and x.dim():
        return _running_sums(x.movedim(dim, -1)).movedim(-1, dim).contiguous()
    return _scan(x, dim, torch.add)


expansion(aten.cumprod.default)(lambda x, dim, dtype=None: _scan(_in_result_type(x, dtype), dim, torch.mul))
expansion(aten.logcumsumexp.default)(lambda x, dim: _scan(x, dim, torch.logaddexp))


def _running_extreme(step: Step) -> Callable[..., tuple[Tensor, Tensor]]:
    def expand(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        values = _scan(x, dim, step)
        places = torch.arange(x.shape[dim]).view(-1, *(1,) * (x.dim() - 1 - dim % x.dim())) if x.dim() else 0
        return values, _scan((values == x) * places, dim, torch.maximum)

    return expand


expansion(aten.cummax.default)(_running_extreme(torch.maximum))
expansion(aten.cummin.default)(_running_extreme(torch.minimum))


@expansion(aten.prod.dim_int)
def _prod(x: Tensor, dim: int, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x = _in_result_type(x, dtype)
    while x.dim() and (half := x.shape[dim] // 2):
        first, second, odd = x.split([half, half, x.shape[dim] % 2], dim)
        x = torch.cat([first * second, odd], dim)
    return x if keepdim else x.squeeze(dim)


expansion(aten.prod.default)(lambda x, dtype=None: _prod(x.flatten(), 0, dtype=dtype))
