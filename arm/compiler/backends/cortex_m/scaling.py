"""RESCALE, in the two forms that the runtime has: requantize.h and rescale.h."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from arm.compiler.backends.cortex_m.layers import Layer, Selection, in_order
from arm.ir.attributes import Clamp, Rescale
from arm.ir.graph import Node, Value
from arm.ir.shapes import unsigned_ends

_UNSIGNED = {1: torch.uint8, 2: torch.uint16}


@dataclass(frozen=True)
class Scaling:
    """A RESCALE, and the range of a CLAMP after it. Without multipliers it changes nothing."""

    multiplier: tuple[int, ...] = ()
    shift: tuple[int, ...] = ()
    input_zp: int = 0
    output_zp: int = 0
    low: int = 0
    high: int = 0
    double_round: bool = False

    @classmethod
    def of(cls, node: Node[Rescale]) -> "Scaling":
        attrs, dtype = node.attrs, node.output.dtype
        multiplier, shift = tuple(attrs.multiplier), tuple(attrs.shift)
        if len(set(zip(multiplier, shift))) == 1:
            multiplier, shift = multiplier[:1], shift[:1]
        limits = torch.iinfo(_UNSIGNED[dtype.itemsize] if unsigned_ends(node)[1] else dtype)
        twice = bool(attrs.double_round) and max(shift) > 31
        return cls(multiplier, shift, attrs.input_zp, attrs.output_zp, limits.min, limits.max, twice)

    @property
    def is_simple(self) -> bool:
        return len(self.shift) == 1 and not self.double_round

    @property
    def range(self) -> list[int]:
        return [self.output_zp, self.low, self.high]

    @property
    def parameters(self) -> list[int]:
        return [*self.range, self.double_round]

    @property
    def table(self) -> Value:
        return Value.constant(torch.tensor([self.multiplier, self.shift], dtype=torch.int32).T.flatten())

    def clamped(self, clamp: Node[Clamp]) -> "Scaling":
        return replace(self, low=int(clamp.attrs.min), high=int(clamp.attrs.max))

    def in_32_bits(self, bounds: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """A row of multiplier, left and right shift for each bound on a sum's size, if that form is exact."""
        if not self.multiplier:
            return None
        multiplier, shift, bounds = np.broadcast_arrays(self.multiplier, self.shift, bounds)
        if self.double_round:
            fits = shift.min() > 31 and bounds.max() < 1 << 30
            return np.column_stack([multiplier, np.ones_like(shift), shift - 32]) if fits else None
        unused = np.clip(31 - np.frexp(multiplier)[1], 0, 62 - shift)  # A multiplier for int48 has only 15 bits.
        multiplier, shift = multiplier << unused, shift + unused
        left = np.maximum(33 - shift, 0)
        if np.any(bounds >= 1 << (31 - left)):
            return None
        return np.column_stack([multiplier, left, shift + left - 33])


def select_rescale(selection: Selection, node: Node) -> list[Layer]:
    """Any RESCALE, slowly."""
    (x,), scaling = node.inputs, Scaling.of(node)
    if unsigned_ends(node)[0]:
        x = selection.alias(Value(x.shape, _UNSIGNED[x.dtype.itemsize]), x)
    parameters = [scaling.input_zp, *scaling.parameters, len(scaling.shift) if len(scaling.shift) > 1 else x.numel]
    return [Layer("rescale", node.output, [x, scaling.table], parameters, leads={0: in_order(node.output, x)})]
