"""The fixed-point multiply and shift that ends most operations."""

import numpy as np

from arm.simulator.memory import Array

DOUBLE, TRUNCATE, NATURAL, DOUBLE_UP, HALF_AWAY, FLOOR = range(6)  # A U55 has the first three, by these numbers.


def scale(values: Array, multiplier: int | Array, shift: int | Array, rounding: int, first_shift: int = 31) -> Array:
    """values * multiplier / 2**shift, as int64.

    DOUBLE rounds as TensorFlow Lite does: half up after `first_shift` bits, then half away from zero.
    DOUBLE_UP rounds half up both times. TRUNCATE rounds toward zero, and NATURAL rounds half up.
    """
    if isinstance(multiplier, int) and isinstance(shift, int) and multiplier == 1 << shift and shift <= first_shift:
        return values.astype(np.int64, copy=False)
    # A 48-bit sum times a 32-bit multiplier can need Python's integers.
    largest = magnitude(values) * int(np.max(multiplier)) + (1 << int(np.max(shift)))
    kind = object if largest >> 63 else np.int64
    multiplier, shift = np.asarray(multiplier).astype(kind), np.asarray(shift).astype(kind)
    product = values.astype(kind)
    product *= multiplier
    if rounding == TRUNCATE:
        product += (product < 0) * ((1 << shift) - 1)
    elif rounding == HALF_AWAY:
        product += (1 << shift >> 1) - ((product < 0) & (shift > 0))
    elif rounding in (DOUBLE, DOUBLE_UP) and np.any(shift > first_shift):
        nudge = (shift > first_shift) * (1 << first_shift >> 1)
        if rounding == DOUBLE:
            product -= (product < 0) * (2 * nudge)
        product += (1 << shift >> 1) + nudge
    elif rounding != FLOOR:
        product += 1 << shift >> 1
    product >>= shift
    return product if kind is np.int64 else np.clip(product, -(1 << 62), 1 << 62).astype(np.int64)


def magnitude(values: Array) -> int:
    return max(-int(values.min()), int(values.max()))
