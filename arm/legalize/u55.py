"""What the Ethos-U55 and U65 lack, in terms of what they have. A bool is a byte that holds 0 or 1."""

import math

import torch

from arm.errors import Unsupported
from arm.graph.ir import Node, Value
from arm.legalize.emitter import Emitter, Rewrite

_MISSING = frozenset(
    {"bitwise_and", "bitwise_or", "bitwise_xor", "intdiv", "logical_right_shift", "gather", "scatter", "while_loop"}
)


def check(node: Node) -> None:
    if node.op in _MISSING:
        raise Unsupported(f"this NPU has no {node.op.upper()}")
    if node.op == "arithmetic_right_shift" and not node.attrs.get("round"):
        raise Unsupported("this NPU shifts right only by constants")


def _flag(b: Emitter, x: Value) -> Value:
    """1 where x is positive."""
    return b.clamp(b.rescaled(x, torch.int8), 0, 1)


def _is_zero(b: Emitter, x: Value) -> Value:
    return _flag(b, b.sub(1, b.elementwise("abs", x)))


def _cast(b: Emitter, node: Node, x: Value) -> Value | None:
    if node.output.dtype != torch.bool:
        return None
    return _flag(b, b.elementwise("abs", b.int32(b.rescaled(x, torch.int16) if x.dtype == torch.uint8 else x)))


def _select(b: Emitter, node: Node, condition: Value, x: Value, y: Value) -> Value | None:
    if x.dtype == torch.uint8:
        return None
    chosen = b.int32(condition)
    return b.cast(b.add(b.mul(b.int32(x), chosen), b.mul(b.int32(y), b.sub(1, chosen))), x.dtype)


def _shift_right(b: Emitter, node: Node, x: Value, amount: Value) -> Value | None:
    """The NPU always rounds, and rounding after taking off half a step is rounding down."""
    if node.attrs.get("round") or amount.data is None:
        return None
    if bool((amount.data == 31).all()):
        return b.sub(0, b.int32(_flag(b, b.sub(0, x))))
    return b.same(b.sub(x, (1 << amount.data) >> 1), amount, round=True)


def _extreme32(b: Emitter, node: Node, x: Value) -> Value | None:
    """Pooling takes no int32, so halve the axis with elementwise operators."""
    axis, op = node.attrs["axis"], "maximum" if node.op == "reduce_max" else "minimum"
    while x.dtype == torch.int32 and (size := x.shape[axis]) > 1:
        x = b.elementwise(op, b.slice(x, axis, 0, (size + 1) // 2), b.slice(x, axis, size // 2, size))
    return x if x.dtype == torch.int32 else None


def _argmax(b: Emitter, node: Node, x: Value) -> Value:
    """The first place that holds the maximum, as the largest of the countdowns that stand at such places."""
    axis, size = node.attrs["axis"], x.shape[node.attrs["axis"]]
    if x.dtype.is_floating_point or x.dtype == torch.int32 or size > 32767:
        raise Unsupported("this NPU has no such ARGMAX")
    x = b.reshape(x, (1, math.prod(x.shape[:axis]), size, -1))
    is_top = _flag(b, b.add(b.sub(b.int32(x), b.int32(b.reduce("reduce_max", x, [2]))), 1))
    countdown = b.mul(b.int32(is_top), torch.arange(size, 0, -1).view(-1, 1))
    return b.sub(size, b.int32(b.reduce("reduce_max", b.cast(countdown, torch.int16), [2])))


def _reverse(b: Emitter, node: Node, x: Value) -> Value:
    """The NPU reverses rows and columns, but not channels."""
    axis = node.attrs["axis"]
    return b.reverse(b.reshape(x, (1, math.prod(x.shape[:axis]), x.shape[axis], -1)), 2)


REWRITES: dict[str, Rewrite] = {
    "greater": lambda b, node, x, y: _flag(b, b.sub(x, y)),
    "greater_equal": lambda b, node, x, y: _flag(b, b.add(b.sub(x, y), 1)),
    "equal": lambda b, node, x, y: _is_zero(b, b.sub(x, y)),
    "logical_not": lambda b, node, x: _flag(b, b.sub(1, b.int32(x))),
    "logical_and": lambda b, node, x, y: _flag(b, b.mul(b.int32(x), b.int32(y))),
    "logical_or": lambda b, node, x, y: _flag(b, b.add(b.int32(x), b.int32(y))),
    "logical_xor": lambda b, node, x, y: _flag(b, b.elementwise("abs", b.sub(b.int32(x), b.int32(y)))),
    "reduce_any": lambda b, node, x: b.same(x, op="reduce_max"),
    "reduce_all": lambda b, node, x: b.same(x, op="reduce_min"),
    "bitwise_not": lambda b, node, x: b.sub(-1, x),
    "cast": _cast,
    "select": _select,
    "arithmetic_right_shift": _shift_right,
    "reduce_max": _extreme32,
    "reduce_min": _extreme32,
    "argmax": _argmax,
    "reverse": _reverse,
}
