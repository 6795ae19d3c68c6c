"""Functions of one tensor. In a quantized graph each is a table; this file says what it is in float TOSA."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from arm.base.errors import Unsupported
from arm.compiler.lowering.arithmetic import Term, promoted, truncated
from arm.compiler.lowering.rules import Lowering, aten, expansion, rule
from arm.ir.builder import Number
from arm.ir.graph import Value

_MAX_WHOLE_POWER = 64
# Highest power first. Abramowitz and Stegun 4.4.49, and Giles, "Approximating the erfinv function".
_ATAN = (0.0028662257, -0.0161657367, 0.0429096138, -0.07528964, 0.1065626393, -0.1420889944, 0.1999355085)
_ATAN_END = (-0.3333314528, 1.0)
_ERFINV_MIDDLE = (2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4, -1.25372503e-3)
_ERFINV_MIDDLE_END = (-4.17768164e-3, 0.246640727, 1.50140941)
_ERFINV_TAIL = (-2.00214257e-4, 1.00950558e-4, 1.34934322e-3, -3.67342844e-3, 5.73950773e-3, -7.6224613e-3)
_ERFINV_TAIL_END = (9.43887047e-3, 1.00167406, 2.83297682)


def _function(*ops: Any) -> Callable[[Callable[..., Value]], None]:
    """A rule whose first argument has been brought to the result's type."""

    def register(lower: Callable[..., Value]) -> None:
        rule(*ops, table=True)(lambda b, x, *rest: lower(b, *promoted(b, x), *rest))

    return register


def _native(op: str) -> Callable[[Lowering, Value], Value]:
    return lambda b, x: b.elementwise(op, x) if x.dtype.is_floating_point else x  # Integers are whole already.


for _name in ("exp", "log", "sin", "cos", "erf", "tanh", "sigmoid", "rsqrt", "reciprocal", "floor", "ceil"):
    _function(getattr(aten, _name).default)(_native(_name))

_function(aten.sqrt.default)(lambda b, x: b.elementwise("reciprocal", b.elementwise("rsqrt", x)))
_function(aten.trunc.default)(lambda b, x: truncated(b, x) if x.dtype.is_floating_point else x)


def _whole_power(b: Lowering, x: Value, exponent: int) -> Value:
    if exponent < 0:
        return b.elementwise("reciprocal", _whole_power(b, x, -exponent))
    if exponent < 2:
        return x if exponent else b.constant(torch.ones(x.shape), x.dtype)
    even = _whole_power(b, b.mul(x, x), exponent // 2)
    return b.mul(even, x) if exponent % 2 else even


@rule(aten.square.default)
def squared(b: Lowering, x: Value) -> Value:
    return power(b, x, 2)


@rule(aten.pow.Tensor_Scalar, aten.pow.Scalar, aten.pow.Tensor_Tensor, table=True)
def power(b: Lowering, x: Term, y: Term) -> Value:
    """TOSA's POW is undefined for a negative base, and has no integer form."""
    base, exponent = promoted(b, x, y)
    is_float = base.dtype.is_floating_point
    if isinstance(y, Number) and y in range(-_MAX_WHOLE_POWER * is_float, _MAX_WHOLE_POWER + 1):
        return _whole_power(b, base, int(y))
    if not is_float:
        raise Unsupported(f"integers can be raised only to the constant powers 0 to {_MAX_WHOLE_POWER}")
    with b.wide():
        size = b.elementwise("abs", base)
        logarithm = b.elementwise("log", b.clamp(size, low=1e-12) if b.quantized else size)
        result, sign = b.elementwise("exp", b.mul(logarithm, exponent)), b.elementwise("cos", b.mul(exponent, math.pi))
        if not b.quantized:
            result = b.select(b.elementwise("equal", exponent, 0), 1, result)
            sign = b.select(b.elementwise("equal", b.elementwise("floor", exponent), exponent), sign, math.nan)
        return b.mul(result, b.select(b.elementwise("greater", 0, base), sign, 1))


def _formula(op: Any) -> Callable[[Callable[..., Tensor]], None]:
    """An expansion that computes in float32, as PyTorch does."""

    def register(formula: Callable[..., Tensor]) -> None:
        def expand(*inputs: Tensor) -> Tensor:
            dtype = torch.result_type(inputs[0], inputs[-1])
            return formula(*(x.float() for x in inputs)).to(dtype if dtype.is_floating_point else torch.float32)

        expansion(op)(expand)

    return register


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _signed_like(x: Tensor, size: Tensor) -> Tensor:
    return torch.where(x < 0, -size, size)


def _small_atan(ratio: Tensor) -> Tensor:
    return ratio * _polynomial(ratio * ratio, _ATAN + _ATAN_END)


@_formula(aten.atan.default)
def _atan(x: Tensor) -> Tensor:
    size = x.abs()
    angle = _small_atan(torch.minimum(size, 1 / size))
    return _signed_like(x, torch.where(size > 1, math.pi / 2 - angle, angle))


@_formula(aten.atan2.default)
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = y.abs(), x.abs()
    angle = _small_atan(torch.minimum(rise, run) / torch.maximum(rise, run).clamp(min=1e-37))
    angle = torch.where(rise > run, math.pi / 2 - angle, angle)
    return _signed_like(y, torch.where(x < 0, math.pi - angle, angle))


@_formula(aten.log1p.default)
def _log1p(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.05, x * _polynomial(x, (0.2, -0.25, 1 / 3, -0.5, 1.0)), (1 + x).log())


@_formula(aten.asinh.default)
def _asinh(x: Tensor) -> Tensor:
    size, square = x.abs(), x * x
    near = (size + square / (1 + (1 + square).sqrt())).log1p()
    return _signed_like(x, torch.where(size > 1e4, size.log() + math.log(2), near))


@_formula(aten.erfinv.default)
def _erfinv(x: Tensor) -> Tensor:
    w = -((1 - x) * (1 + x)).log()
    tail = _polynomial(w.sqrt() - 3, _ERFINV_TAIL + _ERFINV_TAIL_END).abs()
    return x * torch.where(w < 5, _polynomial(w - 2.5, _ERFINV_MIDDLE + _ERFINV_MIDDLE_END), tail)


# These forms take no difference of nearly equal numbers.
_formula(aten.expm1.default)(lambda x: (x / 2).tanh() * (x.exp() + 1))
_formula(aten.cosh.default)(lambda x: (x.exp() + (-x).exp()) / 2)
_formula(aten.sinh.default)(lambda x: x.tanh() * x.cosh())
_formula(aten.acosh.default)(lambda x: (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())
_formula(aten.atanh.default)(lambda x: (x.log1p() - (-x).log1p()) / 2)
_formula(aten.tan.default)(lambda x: x.sin() / x.cos())
_formula(aten.asin.default)(lambda x: (x * ((1 - x) * (1 + x)).rsqrt()).atan())
_formula(aten.acos.default)(lambda x: 2 * ((1 - x) / (1 + x)).sqrt().atan())
_formula(aten.erfc.default)(lambda x: 1 - x.erf())
_formula(aten.exp2.default)(lambda x: (x * math.log(2)).exp())
_formula(aten.log2.default)(lambda x: x.log() / math.log(2))
_formula(aten.log10.default)(lambda x: x.log() / math.log(10))
_formula(aten.hypot.default)(lambda x, y: (x * x + y * y).sqrt())


@expansion(aten.round.default)
def _round(x: Tensor) -> Tensor:
    """Halves go to the even side."""
    if not x.is_floating_point():
        return x.clone()
    down = x.floor()
    is_odd = (down / 2).floor() * 2 != down
    return torch.where((x - down > 0.5) | ((x - down == 0.5) & is_odd), down + 1, down)


expansion(aten.sign.default)(lambda x: torch.where(x > 0, 1, torch.where(x < 0, -1, 0)).to(x.dtype))
expansion(aten.signbit.default)(lambda x: x < 0)
expansion(aten.isnan.default)(lambda x: x != x)
expansion(aten.isinf.default)(lambda x: x.abs() == math.inf)
expansion(aten.fmax.default)(lambda x, y: torch.where((x > y) | (y != y), x, y))
expansion(aten.fmin.default)(lambda x, y: torch.where((x < y) | (y != y), x, y))


@expansion(aten.rrelu.default)
def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any) -> Tensor:
    return NotImplemented if training else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
