"""What TOSA itself lacks, on every target."""

import math

import torch

from arm.graph.ir import Node, Value
from arm.legalize.emitter import Emitter, Rewrite


def _cast(b: Emitter, node: Node, x: Value) -> Value | None:
    """Only RESCALE knows unsigned types, and only beside 8 and 16 bits."""
    dtype = b.node.output.dtype
    if x.dtype == torch.uint8:
        return b.cast(b.rescaled(x, torch.int16), dtype)
    if dtype == torch.uint8:
        low_byte = b.int32(x) if b.target.is_u55_like else b.elementwise("bitwise_and", b.int32(x), 255)
        return b.rescaled(b.cast(low_byte, torch.int16), dtype)
    return b.cast(x, dtype)


def _select(b: Emitter, node: Node, condition: Value, x: Value, y: Value) -> Value | None:
    if x.dtype != torch.uint8:
        return None
    return b.rescaled(b.select(condition, b.rescaled(x, torch.int16), b.rescaled(y, torch.int16)), torch.uint8)


def _clamp(b: Emitter, node: Node, x: Value) -> Value | None:
    if not x.dtype.is_floating_point:
        return None
    largest = torch.finfo(x.dtype).max
    return b.same(
        x, **{end: math.copysign(min(abs(node.attrs[end]), largest), node.attrs[end]) for end in ("min", "max")}
    )


def _clamp16(b: Emitter, node: Node, x: Value) -> Value | None:
    if x.dtype != torch.int16:
        return None
    raised = b.elementwise("maximum", b.int32(x), node.attrs["min"])
    return b.cast(b.elementwise("minimum", raised, node.attrs["max"]), torch.int16)


def _table16(b: Emitter, node: Node, x: Value) -> Value | None:
    """TABLE's own arithmetic, with two gathers."""
    if x.dtype != torch.int16:
        return None
    knots, place = node.attrs["table"].int(), b.reshape(b.add(b.int32(x), 32768), (1, -1))
    index = b.elementwise("arithmetic_right_shift", place, 7)
    base, slope = (b.gather(b.constant(column.view(1, 512, 1)), index) for column in (knots[:-1] << 7, knots.diff()))
    return b.add(base, b.mul(slope, b.reshape(b.elementwise("bitwise_and", place, 127), (1, -1, 1))))


REWRITES: dict[str, Rewrite] = {
    "cast": _cast,
    "clamp": _clamp,
    "select": _select,
    **dict.fromkeys(("identity", "reinterpret", "reshape"), lambda b, node, x: x),
}
WITHOUT_INT16: dict[str, Rewrite] = {"clamp": _clamp16, "table": _table16}
