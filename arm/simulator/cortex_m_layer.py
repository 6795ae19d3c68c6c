"""One layer of a Cortex-M payload as a kernel sees it, and the two ways in which kernels scale their sums."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arm.formats.cortex_m_payload import Isa

Array = NDArray[Any]


class Layer(NamedTuple):
    """Tensors are flat views of memory. The parameters are the fields of the C++ kernel's struct."""

    output: Array
    inputs: Sequence[Array]
    parameters: Sequence[int]
    isa: Isa

    def wide(self, index: int, *shape: int) -> Array:
        return self.inputs[index].astype(np.int64).reshape(shape or -1)

    def store(self, values: Array) -> None:
        self.output[:] = values.reshape(self.output.shape)


def wrapped(x: Array) -> Array:
    return x.astype(np.int32).astype(np.int64)


def rounded(x: Array, shift: Array | int) -> Array:
    result: Array = ((x >> (shift - 1)) + 1) >> 1
    return result


def requantized(
    sums: Array, scale: Sequence[Array | int], zero_point: int, low: int, high: int, *, twice: bool = False
) -> Array:
    """As requantize.h does, by a multiplier and a left and a right shift."""
    multiplier, left, right = scale
    word = wrapped(sums << left) * multiplier + (twice << 31) >> 32
    result: Array = np.clip(rounded(word - (word < 0) * twice, right + 1) + zero_point, low, high)
    return result


def rescaled(sums: Array, scales: Array, zero_point: int, low: int, high: int, double_round: int) -> Array:
    """As rescale.h does, by no pair of multiplier and shift, by one, or by one for each index of the last axis."""
    if not scales.size:
        return sums
    multiplier, shift = scales.astype(np.int64).reshape(-1, 2).T
    nudge = np.where(sums < 0, -1 << 30, 1 << 30) * (shift > 31) if double_round else 0
    result: Array = np.clip(rounded(sums * multiplier + nudge, shift) + zero_point, low, high)
    return result
