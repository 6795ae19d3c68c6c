"""Sums, extremes and the other reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from arm.compiler.lowering.arithmetic import promoted
from arm.compiler.lowering.rules import Lowering, aten, rule
from arm.ir.builder import Number
from arm.ir.graph import Value

Dims = int | Sequence[int] | None


def axes_of(x: Value, dims: Dims) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims
    return sorted({dim % x.rank for dim in dims}) if dims and x.rank else list(range(x.rank))


@rule(aten.sum.dim_IntList, aten.sum.default)
def sum_(b: Lowering, x: Value, dims: Dims | torch.dtype = None, *_: Any) -> Value:
    return b.sum(promoted(b, x)[0], axes_of(x, None if isinstance(dims, torch.dtype) else dims))


@rule(aten.mean.dim, aten.mean.default)
def mean(b: Lowering, x: Value, dims: Dims | torch.dtype = None, *_: Any) -> Value:
    return b.mean(promoted(b, x)[0], axes_of(x, None if isinstance(dims, torch.dtype) else dims))


@rule(aten.var.correction)
def var(b: Lowering, x: Value, dims: Dims, correction: Number | None, _: bool) -> Value:
    axes = axes_of(x, dims)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    centered = b.sub(x, b.mean(x, axes))
    with b.wide():
        return b.sum(b.mul(centered, centered), axes, 1 / freedom if freedom > 0 else math.inf)


def _reduction(op: str) -> Callable[..., Value]:
    def lower(b: Lowering, x: Value, dims: Dims = None, *_: Any) -> Value:
        is_logical = op in ("reduce_any", "reduce_all")
        x = b.convert(x, torch.bool) if is_logical else promoted(b, x)[0]
        return b.reduce(op, x, axes_of(x, dims))

    return lower


rule(aten.amax.default, aten.max.default)(_reduction("reduce_max"))
rule(aten.amin.default, aten.min.default)(_reduction("reduce_min"))
rule(aten.any.default, aten.any.dim, aten.any.dims)(_reduction("reduce_any"))
rule(aten.all.default, aten.all.dim, aten.all.dims)(_reduction("reduce_all"))
