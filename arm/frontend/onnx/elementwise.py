"""ONNX's operators that work element by element, and its reductions."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.frontend.onnx.entries import Entry, Ints, dtype_of, number_or, require


def _unary(function: Callable[[Tensor], Tensor]) -> Entry:
    return lambda x, /: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Entry:
    return lambda x, y, /: function(x, y)


def _cast(x: Tensor, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two attributes concern only 8-bit floats."""
    return x.to(dtype_of(to))


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None, /) -> Tensor:
    bounds = [None if each is None else number_or(each) for each in (low, high)]
    if any(isinstance(each, Tensor) for each in bounds):
        x = x if low is None else x.maximum(low)
        return x if high is None else x.minimum(high)
    return x if bounds == [None, None] else x.clamp(*bounds)


def _dropout(x: Tensor, _: Any = None, /, training_mode: bool = False, *, ratio: float = 0, seed: int = 0) -> Any:
    require(not training_mode, "it is in training mode. Export the model in eval mode")
    return x, torch.ones(x.shape, dtype=torch.bool)


def _is_inf(x: Tensor, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    found = [x == value for value, wanted in ((-math.inf, detect_negative), (math.inf, detect_positive)) if wanted]
    return reduce(torch.logical_or, found) if found else torch.zeros(x.shape, dtype=torch.bool)


def _power(x: Tensor, exponent: Tensor, /) -> Tensor:
    shape = torch.broadcast_shapes(x.shape, exponent.shape)
    return x.pow(number_or(exponent)).to(x.dtype).reshape(shape)


def _prelu(x: Tensor, slope: Tensor, /) -> Tensor:
    shape = (1,) * (x.dim() - slope.dim()) + slope.shape
    if x.is_floating_point() and slope.numel() in (1, *shape[1:2]):
        return F.prelu(x, slope.flatten())
    return x.clamp(min=0) + slope * x.clamp(max=0)


def _reduction(function: Callable[[Tensor, list[int]], Tensor], alone: Entry = lambda x: x, empty: float = 0) -> Entry:
    """`function` keeps the axes. `alone` is its result for a single element, and `empty` that for none."""

    def entry(x: Tensor, /, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        dims = [range(x.dim())[axis] for axis in axes] or ([] if noop_with_empty_axes else list(range(x.dim())))
        shape = [1 if axis in dims else size for axis, size in enumerate(x.shape) if keepdims or axis not in dims]
        if not x.numel():
            return torch.full(shape, max(empty, 0) != 0 if x.dtype == torch.bool else empty, dtype=x.dtype)
        return (function(x, dims) if dims else alone(x)).to(x.dtype).reshape(shape)

    return entry


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def _sum(x: Tensor, dims: list[int]) -> Tensor:
    return x.sum(dims, keepdim=True)


def _place_of(function: Callable[..., Tensor]) -> Entry:
    def entry(x: Tensor, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return entry


def _running(function: Callable[[Tensor, int], Tensor], start: int) -> Entry:
    def entry(x: Tensor, /, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = axis[0] if isinstance(axis, list) else axis
        x = x.flip(axis) if reverse else x
        if exclusive:
            x = torch.cat([torch.full_like(x.narrow(axis, 0, 1), start), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
        y = function(x, axis).to(x.dtype)
        return y.flip(axis) if reverse else y

    return entry


def _top_k(x: Tensor, /, k: Ints, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """A sorted result serves where any order would."""
    return tuple(x.topk(k[0], axis, bool(largest)))


_SHIFTS: dict[str, Entry] = {"LEFT": torch.bitwise_left_shift, "RIGHT": torch.bitwise_right_shift}
_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Neg Reciprocal Relu Round"
_SAME_NAME += " Sigmoid Sign Sin Sinh Sqrt Tan Tanh"

ELEMENTWISE: dict[str, Entry] = {
    **{name: _unary(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    "Add": _binary(torch.add),
    "And": _binary(torch.logical_and),
    "ArgMax": _place_of(torch.argmax),
    "ArgMin": _place_of(torch.argmin),
    "BitShift": lambda x, y, /, *, direction: _SHIFTS[direction](x, y),
    "BitwiseAnd": _binary(torch.bitwise_and),
    "BitwiseNot": _unary(torch.bitwise_not),
    "BitwiseOr": _binary(torch.bitwise_or),
    "BitwiseXor": _binary(torch.bitwise_xor),
    "Cast": _cast,
    "CastLike": lambda x, like, /, *, saturate=1, round_mode="up": x.to(like.dtype),
    "Celu": lambda x, /, *, alpha=1.0: F.celu(x, alpha),
    "Clip": _clip,
    "CumProd": _running(torch.cumprod, 1),
    "CumSum": _running(torch.cumsum, 0),
    "Div": lambda x, y, /: x / y if x.is_floating_point() else x.div(y, rounding_mode="trunc"),
    "Dropout": _dropout,
    "Elu": lambda x, /, *, alpha=1.0: F.elu(x, alpha),
    "Equal": _binary(torch.eq),
    "Gelu": lambda x, /, *, approximate="none": F.gelu(x, approximate=approximate),
    "Greater": _binary(torch.gt),
    "GreaterOrEqual": _binary(torch.ge),
    "HardSigmoid": lambda x, /, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": _unary(F.hardswish),
    "Identity": lambda x, /: x,
    "IsInf": _is_inf,
    "LeakyRelu": lambda x, /, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": _binary(torch.lt),
    "LessOrEqual": _binary(torch.le),
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Mean": lambda *xs: reduce(torch.add, xs) / len(xs),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Mish": _unary(F.mish),
    "Mod": lambda x, y, /, *, fmod=0: x.fmod(y) if fmod else x.remainder(y),
    "Mul": _binary(torch.mul),
    "Not": _unary(torch.logical_not),
    "Or": _binary(torch.logical_or),
    "Pow": _power,
    "PRelu": _prelu,
    "ReduceL1": _reduction(lambda x, dims: _sum(x.abs(), dims), torch.abs),
    "ReduceL2": _reduction(lambda x, dims: torch.linalg.vector_norm(_real(x), 2, dims, True), torch.abs),
    "ReduceLogSum": _reduction(lambda x, dims: _sum(x, dims).log(), torch.log, -math.inf),
    "ReduceLogSumExp": _reduction(lambda x, dims: x.logsumexp(dims, True), empty=-math.inf),
    "ReduceMax": _reduction(lambda x, dims: (x.any if x.dtype == torch.bool else x.amax)(dims, True), empty=-math.inf),
    "ReduceMean": _reduction(lambda x, dims: _real(x).mean(dims, True)),
    "ReduceMin": _reduction(lambda x, dims: (x.all if x.dtype == torch.bool else x.amin)(dims, True), empty=math.inf),
    "ReduceProd": _reduction(lambda x, dims: reduce(lambda y, dim: y.prod(dim, True), dims, x), empty=1),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(lambda x, dims: _sum(x * x, dims), torch.square),
    "Selu": lambda x, /, *, alpha=1.6732632423543772, gamma=1.0507009873554805: F.elu(x, alpha) * gamma,
    "Softplus": _unary(F.softplus),
    "Softsign": _unary(F.softsign),
    "Sub": _binary(torch.sub),
    "Sum": lambda *xs: reduce(torch.add, xs),
    "Swish": lambda x, /, *, alpha=1.0: F.silu(x) if alpha == 1 else x * (x * alpha).sigmoid(),
    "ThresholdedRelu": lambda x, /, *, alpha=1.0: F.threshold(x, alpha, 0),
    "TopK": _top_k,
    "Where": lambda condition, x, y, /: torch.where(condition, x, y),
    "Xor": _binary(torch.logical_xor),
}
