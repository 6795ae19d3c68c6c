"""A .tflite file's contents, once they have been checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from arm.ir.graph import Quant

MAX_ELEMENTS = 1 << 27  # Of a tensor that the file declares or computes, but does not hold.


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor of the file."""

    name: str
    shape: tuple[int, ...]
    declared: tuple[int | None, ...]  # The shape, with None for a dynamic size.
    dtype: torch.dtype | None  # None for the handle of a variable.
    data: Tensor | None
    is_variable: bool
    scales: tuple[float, ...] = ()  # One, or one for each index of `axis`.
    zero_points: tuple[int, ...] = ()
    axis: int = 0

    @property
    def quant(self) -> Quant | None:
        """Of an activation."""
        is_narrow = self.dtype in (torch.int8, torch.uint8, torch.int16)
        return Quant(self.scales[0], self.zero_points[0]) if is_narrow and len(self.scales) == 1 else None


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str  # As the schema or a custom operator's maker names it.
    name: str  # That of its first output.
    inputs: Sequence[Slot | None]
    outputs: Sequence[Slot]
    options: dict[str, Any]  # By the names in LiteRT's schema module.


@dataclass(frozen=True, eq=False)
class Subgraph:
    slots: Sequence[Slot]
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    operators: Sequence[Operator]


@dataclass(frozen=True)
class Entry:
    """A way to call the file."""

    key: str | None  # That of its signature, in a file that has several.
    graph: Subgraph
    inputs: Sequence[str]  # The names, in the graph's order.
    outputs: Sequence[str]


def limited(shape: Sequence[int]) -> Sequence[int]:
    """Goes before a tensor is made whose size the file chooses freely."""
    if math.prod(max(1, size) for size in shape) > MAX_ELEMENTS or min(shape, default=0) < 0:
        raise ValueError(f"a tensor has the shape {list(shape)}, and the limit is {MAX_ELEMENTS:,} elements")
    return shape
