"""What the Ethos-U55 and U65 lack, in terms of what they have. A bool is a byte that holds 0 or 1."""

import math

import torch

from arm.base.errors import Unsupported
from arm.compiler.backends.ethos_u import u55_integers as integers
from arm.compiler.backends.ethos_u.editor import MAX_SIDE
from arm.compiler.backends.ethos_u.u55_integers import flag
from arm.compiler.passes.legalizer import Legalizer
from arm.ir.graph import Node, Value
from arm.ir.passes import Rewrite

_MAX_LOOKUP_PRODUCTS = {torch.int8: 1 << 21, torch.int32: 1 << 16}  # The int32 ones are all in RAM at once.


def _is_zero(b: Legalizer, x: Value) -> Value:
    return flag(b, b.sub(1, b.elementwise("abs", x)))


def _cast(b: Legalizer, node: Node, x: Value) -> Value | None:
    dtype, was = node.output.dtype, node.inputs[0].dtype
    if was == torch.bool or x.dtype.is_floating_point or dtype.is_floating_point:
        return b.rescaled(x, dtype) if dtype == torch.uint8 else None
    x = b.rescaled(x, torch.int16) if was == torch.uint8 else x
    if dtype == torch.bool:
        return _is_not_zero(b, b.int32(x))
    if dtype == torch.uint8:
        return b.rescaled(b.cast(integers.low_bits(b, b.int32(x), 8), torch.int16), dtype)
    return integers.wrapped(b, x, dtype) if dtype.itemsize < x.dtype.itemsize and not node.attrs.fits else None


def _is_not_zero(b: Legalizer, x: Value) -> Value:
    return flag(b, b.elementwise("abs", b.int32(b.rescaled(x, torch.int8))))


def _select(b: Legalizer, node: Node, condition: Value, x: Value, y: Value) -> Value:
    """Each side times 1 or 0. Narrow sides stay narrow, so that Vela fuses each step into one operator."""
    dtype, inner = x.dtype, torch.int16 if x.dtype == torch.uint8 else x.dtype
    terms = []
    for side, chosen in ((x, condition), (y, b.emit("table", condition, table=(torch.arange(256) == 128).char()))):
        side = b.rescaled(side, inner) if dtype != inner else side
        product = b.elementwise("mul", side, b.cast(chosen, inner), dtype=torch.int32)
        terms.append(product if inner == torch.int32 else b.rescaled(b.rescaled(product, inner), torch.int32))
    total = b.add(*terms)
    total = total if inner == torch.int32 else b.rescaled(total, inner)
    return total if dtype == inner else b.rescaled(total, dtype)


def _gather(b: Legalizer, node: Node, table: Value, indices: Value) -> Value:
    """The product of the table with rows that have a 1 at the index."""
    (batch, rows, columns), count, dtype = table.shape, indices.shape[1], table.dtype
    if table.numel * count > _MAX_LOOKUP_PRODUCTS[torch.int8 if dtype == torch.int8 else torch.int32]:
        raise Unsupported("this NPU has no GATHER, and the table is too large for a product in its place")
    hot = _is_zero(b, b.sub(b.reshape(indices, (batch, count, 1)), torch.arange(rows)))
    if dtype == torch.int8:
        return b.rescaled(b.emit("matmul", hot, table, shape=node.output.shape, dtype=torch.int32), dtype)
    table = b.int32(b.rescaled(table, torch.int16) if dtype == torch.uint8 else table)
    by_column = b.reshape(b.transpose(table, (0, 2, 1)), (batch, 1, columns, rows))
    total = b.sum(b.mul(b.reshape(b.int32(hot), (batch, count, 1, rows)), by_column), [3])
    return b.rescaled(b.cast(total, torch.int16), dtype) if dtype == torch.uint8 else b.cast(total, dtype)


def _transpose(b: Legalizer, node: Node, x: Value) -> Value | None:
    def in_tiles(x: Value) -> Value:
        size = max(x.shape)
        if size <= MAX_SIDE:
            return b.transpose(x, perms)
        axis = x.shape.index(size)
        halves = (b.slice(x, axis, *ends) for ends in ((0, size // 2), (size // 2, size)))
        return b.concat([in_tiles(half) for half in halves], perms.index(axis))

    perms = node.attrs.perms
    return in_tiles(x) if max(x.shape) > MAX_SIDE else None


def _extreme32(b: Legalizer, node: Node, x: Value) -> Value | None:
    """Pooling takes no int32, so halve the axis with elementwise operators."""
    axis, op = b.at_hand.attrs.axis, "maximum" if node.op == "reduce_max" else "minimum"
    while x.dtype == torch.int32 and (size := x.shape[axis]) > 1:
        x = b.elementwise(op, b.slice(x, axis, 0, (size + 1) // 2), b.slice(x, axis, size // 2, size))
    return x if x.dtype == torch.int32 else None


def _argmax(b: Legalizer, node: Node, x: Value) -> Value:
    """The first place that holds the maximum, as the largest of the countdowns that stand at such places."""
    axis = b.at_hand.attrs.axis
    size = x.shape[axis]
    if x.dtype.is_floating_point or size > 32767:
        raise Unsupported("this NPU has no ARGMAX of more than 32,767 elements")
    x = b.reshape(x, (1, math.prod(x.shape[:axis]), size, -1))
    is_top = flag(b, b.add(b.sub(b.int32(x), b.int32(b.reduce("reduce_max", x, [2]))), 1))
    countdown = b.mul(b.int32(is_top), torch.arange(size, 0, -1).view(-1, 1))
    return b.sub(size, b.int32(b.reduce("reduce_max", b.cast(countdown, torch.int16), [2])))


def _reverse(b: Legalizer, node: Node, x: Value) -> Value:
    """The NPU reverses rows and columns, but not channels."""
    axis = b.at_hand.attrs.axis
    if x.dtype == torch.int32:  # Nor anything in int32.
        return b.concat([b.slice(x, axis, at, at + 1) for at in reversed(range(x.shape[axis]))], axis)
    return b.reverse(b.reshape(x, (1, math.prod(x.shape[:axis]), x.shape[axis], -1)), 2)


REWRITES: dict[str, Rewrite] = {
    "greater": lambda b, node, x, y: flag(b, b.sub(x, y)),
    "greater_equal": lambda b, node, x, y: flag(b, b.add(b.sub(x, y), 1)),
    "equal": lambda b, node, x, y: _is_zero(b, b.sub(x, y)),
    "logical_not": lambda b, node, x: flag(b, b.sub(1, b.int32(x))),
    "logical_and": lambda b, node, x, y: flag(b, b.mul(b.int32(x), b.int32(y))),
    "logical_or": lambda b, node, x, y: flag(b, b.add(b.int32(x), b.int32(y))),
    "logical_xor": lambda b, node, x, y: flag(b, b.elementwise("abs", b.sub(b.int32(x), b.int32(y)))),
    "reduce_any": lambda b, node, x: b.reduce("reduce_max", x, [b.at_hand.attrs.axis]),
    "reduce_all": lambda b, node, x: b.reduce("reduce_min", x, [b.at_hand.attrs.axis]),
    "bitwise_not": lambda b, node, x: b.cast(b.sub(-1, b.int32(x)), x.dtype),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), integers.bitwise),
    "intdiv": integers.divide,
    "gather": _gather,
    "transpose": _transpose,
    "cast": _cast,
    "select": _select,
    "arithmetic_right_shift": integers.shift_right,
    "reduce_max": _extreme32,
    "reduce_min": _extreme32,
    "argmax": _argmax,
    "reverse": _reverse,
}
