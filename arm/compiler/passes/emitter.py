"""The builder that legalization's rewrites get."""

from collections.abc import Callable
from typing import Any

import torch

from arm.base.target import Target
from arm.ir.builder import MOVEMENT, Builder
from arm.ir.graph import Node, Value

# Gets the node as it was and its inputs as they are now. None leaves it to the next table, or as it is.
Rewrite = Callable[..., Value | None]


class Emitter(Builder):
    node: Node  # The node at hand, over the values of the new graph.

    def __init__(self, target: Target) -> None:
        super().__init__(target, quantized=False)

    def folds(self, node: Node) -> bool:
        return (node.op in MOVEMENT or node.op == "cast") and super().folds(node)

    def same(self, *inputs: Value, op: str | None = None, dtype: torch.dtype | None = None, **attrs: Any) -> Value:
        """The node at hand over other inputs."""
        node = self.node
        output = Value(node.output.shape, dtype or node.output.dtype)
        kept = {key: value for key, value in node.attrs.items() if key not in ("wide", "logits")}
        self.nodes.append(Node(op or node.op, inputs, (output,), kept | attrs, self.origin))
        return output

    def int32(self, x: Value) -> Value:
        return self.cast(x, torch.int32)

    def rescaled(self, x: Value, dtype: torch.dtype, input_zp: int = 0, output_zp: int = 0) -> Value:
        """The same numbers less one zero point and plus another. It saturates."""
        return self.emit(
            "rescale", x, dtype=dtype, multiplier=(1 << 30,), shift=(30,), input_zp=input_zp, output_zp=output_zp
        )
