"""The elementwise modes of a U85, on int64 operands that have had their zero points and scales applied."""

from collections.abc import Callable

import numpy as np

from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array

MUL, LEAKY_RELU, SHR, SHL, LSR, DIV = 0, 5, 8, 9, 10, 11


def _divide(a: Array, b: Array) -> Array:
    if not b.all():
        raise SimulationError("it divides by zero")
    return np.asarray(np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b)))


def _comparison(compare: np.ufunc) -> Callable[[Array, Array], Array]:
    return lambda a, b: -compare(a, b).astype(np.int64)  # True has all bits set.


UNARY: dict[int, Callable[[Array], Array]] = {
    6: np.abs,
    7: lambda a: 32 - np.frexp(a & 0xFFFF_FFFF)[1].astype(np.int64),  # Leading zeros.
    36: np.invert,
}
BINARY: dict[int, Callable[[Array, Array], Array]] = {
    MUL: np.multiply,
    1: np.add,
    2: np.subtract,
    3: np.minimum,
    4: np.maximum,
    DIV: _divide,
    16: _comparison(np.equal),
    17: _comparison(np.not_equal),
    18: _comparison(np.greater_equal),
    19: _comparison(np.greater),
    33: np.bitwise_and,
    34: np.bitwise_or,
    35: np.bitwise_xor,
    42: lambda a, b: a & ~b,
}
