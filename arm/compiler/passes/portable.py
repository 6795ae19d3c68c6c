"""What TOSA itself lacks, and what more than one target does."""

import math

import torch

from arm.compiler.passes.legalizer import Legalizer
from arm.ir.builder import with_axis
from arm.ir.graph import Node, Value
from arm.ir.passes import Rewrite


def _cast(b: Legalizer, node: Node, x: Value) -> Value:
    """Only RESCALE knows unsigned types, and a target without integers has none."""
    dtype = b.at_hand.output.dtype
    if node.inputs[0].dtype == torch.uint8 and b.target.integers:
        x = b.rescaled(x, torch.int16)
    elif node.inputs[0].dtype == torch.uint8:
        signed = b.cast(x, torch.float32)
        x = b.select(b.elementwise("greater", 0, signed), b.add(signed, 256), signed)
        x = x if dtype.is_floating_point else b.int32(x)
    if dtype == torch.uint8:
        return b.rescaled(b.cast(b.elementwise("bitwise_and", b.int32(x), 255), torch.int16), dtype)
    return b.cast(x, dtype)


def _select(b: Legalizer, node: Node, condition: Value, x: Value, y: Value) -> Value | None:
    if x.dtype != torch.uint8:
        return None
    return b.rescaled(b.select(condition, b.rescaled(x, torch.int16), b.rescaled(y, torch.int16)), torch.uint8)


def _gather(b: Legalizer, node: Node, table: Value, indices: Value) -> Value | None:
    if table.dtype == torch.uint8:
        return b.rescaled(b.gather(b.rescaled(table, torch.int16), indices), torch.uint8)
    return b.cast(b.gather(b.cast(table, torch.int8), indices), torch.bool) if table.dtype == torch.bool else None


def _pad(b: Legalizer, node: Node, x: Value) -> Value | None:
    is_unsigned_as_signed = x.dtype == torch.int8 and node.output.dtype == torch.uint8
    return b.same(x, value=(int(node.attrs.value) + 128) % 256 - 128) if is_unsigned_as_signed else None


def _long_padding(b: Legalizer, node: Node, x: Value, *rest: Value) -> Value | None:
    """An NPU's registers hold little padding. Vela would fold a PAD back in, so join constants to the input."""
    if max(node.attrs.pad) <= b.target.max_padding or x.dtype.is_floating_point:
        return None
    fill = torch.iinfo(x.dtype).min if node.op == "max_pool2d" else node.attrs.input_zp
    for axis in (1, 2):
        amounts = node.attrs.pad[2 * axis - 2 : 2 * axis]
        before, after = (b.constant(torch.full(with_axis(x.shape, axis, n), fill), x.dtype) for n in amounts)
        x = b.concat([before, x, after], axis)
    return b.same(x, *rest, pad=(0, 0, 0, 0))


def _clamp(b: Legalizer, node: Node, x: Value) -> Value | None:
    if not x.dtype.is_floating_point:
        return None
    largest = torch.finfo(x.dtype).max
    low, high = (math.copysign(min(abs(end), largest), end) for end in (node.attrs.min, node.attrs.max))
    return b.same(x, min=low, max=high)


def _clamp16(b: Legalizer, node: Node, x: Value) -> Value | None:
    if x.dtype != torch.int16:
        return None
    raised = b.elementwise("maximum", b.int32(x), node.attrs.min)
    return b.cast(b.elementwise("minimum", raised, node.attrs.max), torch.int16)


def _table16(b: Legalizer, node: Node, x: Value) -> Value | None:
    """TABLE's own arithmetic, with two gathers."""
    if x.dtype != torch.int16:
        return None
    knots, place = node.attrs.table.int(), b.reshape(b.add(b.int32(x), 32768), (1, -1))
    index = b.elementwise("arithmetic_right_shift", place, 7)
    base, slope = (b.gather(b.constant(column.view(1, 512, 1)), index) for column in (knots[:-1] << 7, knots.diff()))
    return b.add(base, b.mul(slope, b.reshape(b.elementwise("bitwise_and", place, 127), (1, -1, 1))))


REWRITES: dict[str, Rewrite] = {
    "cast": _cast,
    "clamp": _clamp,
    "gather": _gather,
    "pad": _pad,
    "select": _select,
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "max_pool2d"), _long_padding),
    **dict.fromkeys(("identity", "reinterpret", "reshape"), lambda b, node, x: x),
}
WITHOUT_INT16: dict[str, Rewrite] = {"clamp": _clamp16, "table": _table16}
