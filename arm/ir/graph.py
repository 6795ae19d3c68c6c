"""Values, nodes and graphs.

A node's `op` is a TOSA operator's name in lower case (`arm/ir/operators.py` lists their attributes), one of the
few real-valued operators that quantization lowers to those (`arm/ir/interpreter.py`), or one of these:

    call        a PyTorch operator. Attributes: target (an OpOverload), args and kwargs (with an `InputRef` in
                the place of each tensor) and, once it is known to stay on the CPU, reason.
    quantize    float32 to the output's integer type by the output's `quant`, memory to memory.
    dequantize  the reverse, by the input's `quant`.
    delegate    a TOSA graph that a backend runs. Attributes: delegate (a `Delegate`). It sees its inputs and
                outputs as raw memory, so its own values may have other shapes of the same size.
    cond        a branch on the CPU, by inputs[0]. Attributes: then_graph and else_graph, over inputs[1:].
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch

Shape = tuple[int, ...]
INT48 = torch.int64  # TOSA has no int64, so in a TOSA graph that type is the 48-bit accumulator.
# For constant weights only. Their data is an int8 tensor.
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Quant:
    """real = (integer - zero_point) * scale"""

    scale: float
    zero_point: int = 0


@dataclass(frozen=True)
class Origin:
    """The PyTorch operator that a node stands for."""

    op: str = ""
    source: str = ""  # The user's file:line.
    module: str = ""  # The path in the model, such as "blocks.0.conv".
    index: int = -1  # Its place in the imported graph; -1 for what the compiler adds.
    in_float: bool = False  # The user's quantizer was told to leave it alone.


@dataclass(eq=False)
class Value:
    shape: Shape
    dtype: torch.dtype
    quant: Quant | None = None
    data: torch.Tensor | None = field(default=None, repr=False)  # Set for constants, which no node makes.
    dim_order: tuple[int, ...] | None = None  # Outside delegates: axes from outermost to innermost in memory.
    node: Node | None = field(default=None, repr=False)  # The node that makes it.

    @classmethod
    def constant(cls, data: torch.Tensor, quant: Quant | None = None) -> Value:
        return cls(tuple(data.shape), data.dtype, quant, data)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(frozen=True)
class InputRef:
    """Stands for `node.inputs[index]` among the arguments of a call."""

    index: int


@dataclass(eq=False)
class Node:
    op: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: Origin = Origin()

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.node = self

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only


@dataclass(eq=False)
class Graph:
    """Nodes in the order in which they run. An output may be an input, a constant or another output."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once for each operand."""
        users: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                users.setdefault(value, []).append(node)
        return users

    def part(self, nodes: list[Node], users: dict[Value, list[Node]] | None = None) -> Graph:
        """`nodes`, with what they read from outside as inputs and what the outside reads of them as outputs."""
        users, inside, results = users or self.users(), set(nodes), set(self.outputs)
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in node.inputs)
        return Graph(
            [value for value in read if value not in made and value.data is None],
            nodes,
            [value for value in made if value in results or not inside.issuperset(users.get(value, ()))],
        )

    def pruned(self) -> Graph:
        """Without the nodes that no output needs."""
        live, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                live.update(node.inputs)
                kept.append(node)
        return Graph(self.inputs, kept[::-1], self.outputs)
