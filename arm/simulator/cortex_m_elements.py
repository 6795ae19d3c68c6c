"""The Cortex-M kernels that work on elements: arithmetic, tables, reductions and copies."""

import math
from collections.abc import Callable

import numpy as np

from arm.formats.cortex_m_payload import MAX_RANK, Op
from arm.simulator.cortex_m_layer import Array, Layer, requantized, rescaled, rounded, wrapped
from arm.simulator.errors import SimulationError

_WORD = (1 << 32) - 1
# Each takes its operands, and then its instruction's first argument.
_BINARY: dict[Op, Callable[[Array, Array, int], Array]] = {
    Op.ADD: lambda x, y, _: x + y,
    Op.SUB: lambda x, y, _: x - y,
    Op.MUL: lambda x, y, shift: rounded(x * y, shift) if shift else x * y,
    Op.DIV: lambda x, y, _: np.sign(x * y) * (abs(x) // np.maximum(abs(y), 1)),
    Op.MIN: lambda x, y, _: np.minimum(x, y),
    Op.MAX: lambda x, y, _: np.maximum(x, y),
    Op.AND: lambda x, y, _: x & y,
    Op.OR: lambda x, y, _: x | y,
    Op.XOR: lambda x, y, _: x ^ y,
    Op.SHIFT_LEFT: lambda x, y, _: x << (y & 31),
    Op.SHIFT_RIGHT_LOGICAL: lambda x, y, mask: (x & mask & _WORD) >> (y & 31),
    Op.SHIFT_RIGHT: lambda x, y, rounds: rounded(2 * x, (y & 31) + 1) if rounds else x >> (y & 31),
    Op.EQUAL: lambda x, y, _: x == y,
    Op.GREATER: lambda x, y, _: x > y,
    Op.GREATER_EQUAL: lambda x, y, _: x >= y,
}


def _interpolated(table: Array, x: Array) -> Array:
    at = (x.astype(np.int16) >> 7) + 256
    result: Array = table[at] * 128 + (table[at + 1] - table[at]) * (x & 127)
    return result


def _unary(layer: Layer, op: Op, x: Array, a: int, b: int, c: int, d: int) -> Array:
    results: dict[Op, Callable[[], Array]] = {
        Op.ABS: lambda: abs(x),
        Op.CLZ: lambda: 32 - np.frexp(x & _WORD)[1],
        Op.WRAP: lambda: wrapped(x << a) >> a,
        Op.AFFINE: lambda: x * a + b,
        Op.CLAMP: lambda: np.clip(x, a, b),
        Op.SCALE: lambda: rounded(wrapped(x - a) * b, c) + d,
        Op.LOOK_UP_8: lambda: layer.inputs[a][x + 128 & 255],
        Op.LOOK_UP_16: lambda: _interpolated(layer.wide(a), x),
    }
    return results[op]()


def elementwise(layer: Layer) -> None:
    """The stack machine of block.h, on whole tensors. Its axes count from the innermost."""
    lengths, stack = layer.parameters[1 : 1 + layer.parameters[0]], list[Array]()
    output = layer.output.reshape(lengths[::-1])
    for code, a, b, c, d in np.reshape(layer.parameters[1 + MAX_RANK :], (-1, 5)).tolist():
        if (op := Op(code)) is Op.LOAD:
            result = layer.wide(a, *[1 if b >> axis & 1 else length for axis, length in enumerate(lengths)][::-1])
        elif op is Op.CONSTANT:
            result = np.array([a])
        elif op is Op.DUPLICATE:
            result = stack[-1]
        elif op is Op.SELECT:
            result = np.where(stack.pop(-3), stack.pop(-2), stack.pop())
        elif op in _BINARY:
            result = _BINARY[op](stack.pop(-2), stack.pop(), a)
        else:
            result = _unary(layer, op, stack.pop(), a, b, c, d)
        stack.append(wrapped(result))
    (output[:],) = stack


def add(layer: Layer) -> None:
    terms = (layer.parameters[:3], layer.parameters[3:6])
    x, y = (rounded(wrapped(layer.wide(i) * unit + offset) * by, 32) for i, (unit, offset, by) in enumerate(terms))
    layer.store(requantized(x + y, layer.parameters[6:9], *layer.parameters[9:]))


def rescale(layer: Layer) -> None:
    zero_point, *rest, channels = layer.parameters
    layer.store(rescaled(layer.wide(0, -1, channels) - zero_point, layer.inputs[1], *rest))


def table(layer: Layer) -> None:
    layer.store(layer.inputs[1].view(np.uint8)[layer.inputs[0].view(np.uint8)])


def reduce(layer: Layer) -> None:
    kind, *shape, initial = layer.parameters
    x = layer.wide(0, *shape)
    layer.store(x.argmax(1) if kind == 3 else (np.add, np.minimum, np.maximum)[kind].reduce(x, 1, initial=initial))


def copy(layer: Layer) -> None:
    run, rest = layer.parameters[0], layer.parameters[1 + MAX_RANK :]
    shape = (run, *layer.parameters[1 : 1 + MAX_RANK])
    if math.prod(shape) > layer.output.nbytes:
        raise ValueError("it copies more than its output holds")

    def view(x: Array, offset: int, *steps: int) -> Array:
        return np.ndarray(shape, np.uint8, x.data, offset, (1, *steps))  # NumPy checks that it stays inside.

    view(layer.output, *rest[: 1 + MAX_RANK])[:] = view(layer.inputs[0], *rest[1 + MAX_RANK :])


def _indexed(layer: Layer, whole: Array, chosen: Array) -> tuple[Array, tuple[Array, Array], Array]:
    batches, count, indices, row_size = layer.parameters
    index = layer.wide(1, batches, indices)
    if index.min() < 0 or index.max() >= count:
        raise SimulationError(f"An index lies outside its table of {count} rows.")
    table, rows = (x.view(np.uint8).reshape(batches, n, row_size) for x, n in ((whole, count), (chosen, indices)))
    return table, (np.arange(batches)[:, None], index), rows


def gather(layer: Layer) -> None:
    table, index, rows = _indexed(layer, layer.inputs[0], layer.output)
    rows[:] = table[index]


def scatter(layer: Layer) -> None:
    table, index, rows = _indexed(layer, layer.output, layer.inputs[0])
    table[index] = rows
