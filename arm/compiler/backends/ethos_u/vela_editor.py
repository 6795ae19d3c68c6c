"""Rewrites a graph for Vela, node by node. Unlike the compiler's builder, it folds nothing away."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from arm.ir.graph import Graph, Node, Origin, Shape, Value

RESHAPES = ("reshape", "identity")
UNIT_SCALE: dict[str, Any] = {"multiplier": (1 << 30,), "shift": (30,)}


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._nodes: list[Node] = []
        self._makers: dict[Value, Node] = {}
        self._origin = Origin()

    def _edited(self, add: Callable[[Node], None]) -> Graph:
        """`add` must `_append` or `_replace` each node. The given graph is not changed."""
        for node in self.graph.nodes:
            self._origin = node.origin
            add(node)
        return Graph(self.graph.inputs, self._nodes, self.graph.outputs).pruned()

    def _source(self, x: Value, *through: str) -> Node | None:
        """Vela drops reshapes before it fuses."""
        while (maker := self._makers.get(x)) and maker.op in (*RESHAPES, *through):
            x = maker.inputs[0]
        return maker if maker and len(maker.outputs) == 1 else None

    def _emit(
        self, op: str, *inputs: Value, shape: Shape | None = None, dtype: torch.dtype | None = None, **attrs: Any
    ) -> Value:
        output = Value(inputs[0].shape if shape is None else shape, dtype or inputs[0].dtype)
        self._append(Node(op, inputs, (output,), attrs, self._origin))
        return output

    def _unclamped(self, x: Value) -> Value:
        """A clamp that changes nothing."""
        return self._emit("clamp", x, min=torch.iinfo(x.dtype).min, max=torch.iinfo(x.dtype).max)

    def _replace(self, node: Node, x: Value) -> None:
        self._append(node, op="reshape", inputs=(x,), attrs={})

    def _append(self, node: Node, **changes: Any) -> None:
        node = copy.copy(node)  # A new Node would take over the outputs from the caller's.
        vars(node).update(changes)
        self._nodes.append(node)
        self._makers.update(dict.fromkeys(node.outputs, node))


def filled(like: Value, number: int) -> Value:
    """A scalar that broadcasts to the value."""
    return Value.constant(torch.full((1,) * like.rank, number, dtype=like.dtype))
