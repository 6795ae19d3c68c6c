"""Operators on more than TOSA's six dimensions. Their operands come flat, and each step works along one axis."""

import math
from collections.abc import Sequence

from arm.compiler.passes.legalizer import Legalizer
from arm.ir.attributes import Axis
from arm.ir.builder import with_axis
from arm.ir.graph import Node, Value
from arm.ir.operators import ELEMENTWISE


def _around(b: Legalizer, x: Value, shape: Sequence[int], axis: int) -> Value:
    return b.reshape(x, (math.prod(shape[:axis]), shape[axis], -1))


def _transpose(b: Legalizer, x: Value, shape: Sequence[int], perms: Sequence[int]) -> Value:
    order = list(range(len(shape)))
    for place, axis in enumerate(perms):
        at = order.index(axis)
        done, passed = (math.prod(shape[i] for i in axes) for axes in (order[:place], order[place:at]))
        x = b.transpose(b.reshape(x, (done, passed, shape[axis], -1)), (0, 2, 1, 3))
        order.insert(place, order.pop(at))
    return x


def _resized(b: Legalizer, node: Node, x: Value, shape: Sequence[int]) -> Value:
    """Sliced, padded or repeated to the node's own shape."""
    for axis, size in enumerate(node.output.shape):
        x = _around(b, x, shape, axis)
        if node.op == "slice":
            x = b.slice(x, 1, node.attrs.start[axis], node.attrs.start[axis] + size)
        elif node.op == "pad":
            before, after = node.attrs.padding[axis]
            x = b.pad_axis(x, 1, before, after, node.attrs.value)
        else:
            x = b.tile(x, (1, size // shape[axis], 1))
        shape = with_axis(shape, axis, size)
    return b.reshape(x, (-1,))


def in_steps(b: Legalizer, node: Node, operands: list[Value]) -> list[Value] | Value:
    """The result, or the operands with which the node at hand gives it."""
    shapes = [value.shape for value in node.inputs]
    if node.op == "transpose":
        return _transpose(b, operands[0], shapes[0], node.attrs.perms)
    if node.op in ("slice", "pad", "tile"):
        return _resized(b, node, operands[0], shapes[0])
    if node.op in ELEMENTWISE:
        return [x if x.numel == 1 else _resized(b, node, x, shape) for x, shape in zip(operands, shapes)]
    if isinstance(node.attrs, Axis):
        operands = [_around(b, x, shape, node.attrs.axis) for x, shape in zip(operands, shapes)]
        before, _, after = operands[0].shape
        shape = (before, after) if node.op == "argmax" else (before, node.output.shape[node.attrs.axis], after)
        b.at_hand = b.at_hand.over(*operands, shape=shape, axis=1)
    return operands
