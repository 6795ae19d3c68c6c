"""Functions of one tensor. In a quantized graph each is a table; these rules say what it is in float TOSA."""

import math
from collections.abc import Callable

from arm.errors import Unsupported
from arm.graph.ir import Value
from arm.ops.arithmetic import Term, promoted, truncated
from arm.ops.rules import Lowering, Number, aten, rule


def _function(*ops: object) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """A rule whose first argument has been brought to the result's type."""

    def register(lower: Callable[..., Value]) -> Callable[..., Value]:
        rule(*ops, table=True)(lambda b, x, *rest: lower(b, *promoted(b, x), *rest))  # type: ignore[arg-type]
        return lower

    return register


def _native(op: str) -> Callable[[Lowering, Value], Value]:
    return lambda b, x: b.elementwise(op, x) if x.dtype.is_floating_point else x  # Integers are whole already.


for _name in ("exp", "log", "sin", "cos", "erf", "tanh", "sigmoid", "rsqrt", "reciprocal", "floor", "ceil"):
    _function(getattr(aten, _name).default)(_native(_name))

_function(aten.sqrt.default)(lambda b, x: b.elementwise("pow", x, 0.5))
_function(aten.trunc.default)(lambda b, x: truncated(b, x) if x.dtype.is_floating_point else x)
_function(aten.exp2.default)(lambda b, x: b.elementwise("exp", b.mul(x, math.log(2))))
_function(aten.expm1.default)(lambda b, x: b.sub(b.elementwise("exp", x), 1))
_function(aten.log1p.default)(lambda b, x: b.elementwise("log", b.add(x, 1)))
_function(aten.log2.default)(lambda b, x: b.mul(b.elementwise("log", x), 1 / math.log(2)))
_function(aten.log10.default)(lambda b, x: b.mul(b.elementwise("log", x), 1 / math.log(10)))
_function(aten.silu.default)(lambda b, x: b.mul(x, b.elementwise("sigmoid", x)))
_function(aten.hardsigmoid.default)(lambda b, x: b.mul(b.clamp(b.add(x, 3), 0.0, 6.0), 1 / 6))
_function(aten.hardswish.default)(lambda b, x: b.mul(b.mul(x, b.clamp(b.add(x, 3), 0.0, 6.0)), 1 / 6))


@rule(aten.pow.Tensor_Scalar, aten.pow.Scalar, aten.pow.Tensor_Tensor, table=True)
def power(b: Lowering, x: Term, exponent: Term) -> Value:
    (base,) = promoted(b, x)
    if isinstance(exponent, Number) and exponent in range(1, 9):
        result = base
        for _ in range(int(exponent) - 1):
            result = b.mul(result, base)
        return result
    if not base.dtype.is_floating_point:
        raise Unsupported("integers can be raised only to the constant powers 1 to 8")
    return b.elementwise("pow", base, *promoted(b, exponent))
