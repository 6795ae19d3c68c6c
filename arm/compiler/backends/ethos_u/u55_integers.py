"""Integer operators that the Ethos-U55 and U65 lack, from their sums, products, rounding shifts and tables."""

import torch

from arm.compiler.passes.legalizer import Legalizer
from arm.ir.builder import producer, scalar_of
from arm.ir.graph import Node, Value
from arm.ir.operators import MOVEMENT

_LOWEST = -(1 << 31)


def flag(b: Legalizer, x: Value) -> Value:
    """1 where x is positive."""
    return b.clamp(b.rescaled(x, torch.int8), 0, 1)


def _step(b: Legalizer, x: Value) -> Value:
    return b.int32(flag(b, x))


def _rounded(b: Legalizer, x: Value, bits: Value | int) -> Value:
    return b.elementwise("arithmetic_right_shift", x, bits, round=True)


def _floored(b: Legalizer, x: Value, bits: int) -> Value:
    """The NPU always rounds, and rounding after taking off half a step is rounding down."""
    half = (1 << bits) >> 1
    return _rounded(b, b.sub(b.elementwise("maximum", x, _LOWEST + half), half), bits) if bits else x


def shift_right(b: Legalizer, node: Node, x: Value, amount: Value) -> Value | None:
    if node.attrs.round:
        return None
    if (bits := scalar_of(amount)) is not None and x.shape == b.at_hand.output.shape:
        return _floored(b, x, int(bits))
    is_shifted = b.elementwise("minimum", amount, 1)
    half = b.elementwise("logical_left_shift", is_shifted, b.sub(amount, is_shifted))
    return _rounded(b, b.sub(b.elementwise("maximum", x, b.add(half, _LOWEST)), half), amount)


def low_bits(b: Legalizer, x: Value, bits: int) -> Value:
    return b.sub(x, b.mul(_floored(b, x, bits), 1 << bits))


def wrapped(b: Legalizer, x: Value, dtype: torch.dtype) -> Value:
    """The NPU's own casts saturate."""
    bits = 8 * dtype.itemsize
    low = low_bits(b, b.int32(x), bits)
    return b.cast(b.sub(low, b.mul(_rounded(b, low, bits), 1 << bits)), dtype)


def bitwise(b: Legalizer, node: Node, x: Value, y: Value) -> Value:
    """Four bits of each operand make an index into a table."""
    dtype, mask = x.dtype, int(scalar_of(y) or 0)
    x, y = b.int32(x), b.int32(y)
    if node.op == "bitwise_and" and 0 < mask < 1 << 30 and not mask & (mask + 1) and x.shape == b.at_hand.output.shape:
        return b.cast(low_bits(b, x, mask.bit_length()), dtype)
    first, second = torch.arange(256) // 16, torch.arange(256) % 16
    table = getattr(torch, node.op)(first, second).to(torch.int8)
    digits: list[Value] = []
    for _ in range(2 * dtype.itemsize):
        high_x, high_y = _floored(b, x, 4), _floored(b, y, 4)
        index = b.add(b.mul(b.sub(x, b.mul(high_x, 16)), 16), b.sub(y, b.mul(high_y, 16)))
        x, y = high_x, high_y
        is_sign = len(digits) == 2 * dtype.itemsize - 1
        entries = (table ^ 8) - 8 if is_sign else table
        digits.append(b.int32(b.emit("table", b.rescaled(index, torch.int8, output_zp=-128), table=entries)))
    total = digits.pop()
    while digits:
        total = b.add(b.mul(total, 16), digits.pop())
    return b.cast(total, dtype)


def _bits_of(x: Value) -> int:
    """How many bits the size of a dividend can have."""
    while move := producer(x, *MOVEMENT):
        x = move.inputs[0]
    cast = producer(x, "cast")
    return min(31, 8 * (cast.inputs[0] if cast else x).dtype.itemsize)


def divide(b: Legalizer, node: Node, x: Value, y: Value) -> Value:
    rest = b.elementwise("abs", x)
    if y.data is not None:  # The product with the reciprocal is at most 1 too large or too small.
        size = y.data.abs().clamp(min=1)
        reciprocal = (2**31 / size.double()).round().clamp(max=2**31 - 1).int()
        quotient = b.elementwise("mul", rest, reciprocal, shift=31)
        over = b.sub(b.sub(rest, b.mul(b.sub(quotient, 1), size)), size)
        quotient = b.sub(b.add(quotient, _step(b, b.sub(over, size - 1))), _step(b, b.sub(0, over)))
        return b.mul(b.mul(quotient, y.data.sign()), _sign(b, x))
    divisor, quotient = b.elementwise("abs", y), b.constant(0, torch.int32)
    largest_short = b.sub(divisor, 1)
    for bit in reversed(range(_bits_of(node.inputs[0]))):
        digit = b.mul(_step(b, b.sub(_floored(b, rest, bit), largest_short)), 1 << bit)
        rest, quotient = b.sub(rest, b.mul(digit, divisor)), b.add(digit, quotient)
    return b.mul(b.mul(quotient, _sign(b, y)), _sign(b, x))


def _sign(b: Legalizer, x: Value) -> Value:
    return b.elementwise("maximum", b.elementwise("minimum", x, 1), -1)
