"""The builder that legalization's rewrites get."""

from typing import Any

import torch

from arm.base.target import Target
from arm.ir.builder import Builder
from arm.ir.graph import Node, Value
from arm.ir.operators import MOVEMENT

UNIT_SCALE: dict[str, Any] = {"multiplier": (1 << 30,), "shift": (30,)}


class Legalizer(Builder):
    """A rewrite gets the node as it was and its inputs as they are now. None leaves it to the next table."""

    at_hand: Node  # The same node, over the values of the new graph.

    def __init__(self, target: Target) -> None:
        super().__init__(target, folds=MOVEMENT | {"cast"})

    def same(self, *inputs: Value, **attrs: Any) -> Value:
        """The node at hand over other inputs."""
        return self.append(self.at_hand.over(*inputs, **attrs))

    def int32(self, x: Value) -> Value:
        return self.cast(x, torch.int32)

    def rescaled(self, x: Value, dtype: torch.dtype, output_zp: int = 0) -> Value:
        """The same numbers plus a zero point. It saturates."""
        return self.emit("rescale", x, dtype=dtype, output_zp=output_zp, **UNIT_SCALE)
