"""The last rewrites before Vela, which fold nothing away."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch

from arm.base.target import Target
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Value
from arm.ir.passes import rebuild

RESHAPES = ("reshape", "identity")
MAX_SIDE = 1 << 16  # Of a tensor in one operation.
NARROW = (torch.int8, torch.int16)


class Editor(Builder):
    """Knows how the values that it has made so far will be used."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, simplify=False)
        self.outputs: set[Value] = set()
        self.shared: set[Value] = set()  # Those with several readers, of which the caller is one.
        self.readers: dict[Value, list[str]] = {}  # Their operators, and "output" for the caller.
        self.next_readers: list[str] = []  # Those of the node at hand.
        self.seen: dict[Hashable, Any] = {}  # For an edit that depends on earlier nodes that it does not read.

    def edit(self, graph: Graph, edit: Callable[[Node], Node | Value]) -> Graph:
        """`edit` gets each node over the new values. It gives the node to append, or a result in any shape."""
        users, outputs = graph.users(), set(graph.outputs)

        def readers(old: Value) -> list[str]:
            return [user.op for user in users.get(old, ())] + ["output"] * (old in outputs)

        def note(old: Value, value: Value) -> None:
            self.readers[value] = readers(old)
            self.outputs |= {value} if old in outputs else set()
            self.shared |= {value} if len(self.readers[value]) > 1 else set()

        def rewrite(_: Builder, node: Node, *inputs: Value) -> list[Value]:
            self.next_readers = readers(node.outputs[0])
            made = edit(node.over(*inputs))
            self.append(self.node("reshape", made, shape=node.output.shape) if isinstance(made, Value) else made)
            for pair in zip(node.outputs, self.nodes[-1].outputs):
                note(*pair)
            return list(self.nodes[-1].outputs)

        new = {value: replace(value) for value in graph.inputs}
        for pair in (*new.items(), *((value, value) for value in users if value.data is not None)):
            note(*pair)
        return rebuild(graph, self, rewrite, new)

    def no_op_clamp(self, x: Value) -> Value:
        return self.emit("clamp", x, min=torch.iinfo(x.dtype).min, max=torch.iinfo(x.dtype).max)


def source(x: Value, *through: str) -> Node | None:
    """The node behind `x` as Vela sees it: it drops reshapes before it fuses."""
    while x.node and x.node.op in (*RESHAPES, *through):
        x = x.node.inputs[0]
    return x.node if x.node and len(x.node.outputs) == 1 else None


def filled(like: Value, number: int) -> Value:
    """A scalar that broadcasts to the value."""
    return Value.constant(torch.full((1,) * like.rank, number, dtype=like.dtype))
