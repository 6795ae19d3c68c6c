"""Makes one function, and so one table, of each stretch of elementwise operators that depends on one tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from arm.ir.builder import Builder, scalar_of
from arm.ir.graph import Graph, Node, Value
from arm.ir.interpreter import evaluate
from arm.ir.operators import ELEMENTWISE

_NOT_FUSED = frozenset({"to_integer", "from_integer"})
_INTEGER_FORMS = frozenset({"add", "sub", "mul", "clamp", "maximum", "minimum", "select", "cast"})


@dataclass(eq=False, frozen=True)
class Composition:
    """Elementwise nodes over one tensor and scalars. It takes a tensor of any shape."""

    root: Value
    nodes: tuple[Node, ...]

    def __call__(self, x: Tensor) -> Tensor:
        tensors = {self.root: x}
        for node in self.nodes:
            # Copies, since autograd refuses to keep the constants that tracing made in inference mode.
            operands = [tensors[v] if v.data is None else v.data.reshape(-1)[0].clone() for v in node.inputs]
            (tensors[node.output],) = evaluate(node, operands)
        return tensors[self.nodes[-1].output]

    def __str__(self) -> str:
        return ">".join(node.origin.op if node.op == "function" else node.op for node in self.nodes)


def _root(node: Node, roots: dict[Value, Value]) -> Value | None:
    """The one float tensor that the node depends on."""
    if node.op not in ELEMENTWISE or node.op in _NOT_FUSED:
        return None
    if node.output.dtype not in (torch.float32, torch.bool):  # An index and its remainder must agree on a step's side.
        return None
    if any(value.data is not None and scalar_of(value) is None for value in node.inputs):
        return None
    root, *others = {roots.get(value, value) for value in node.inputs if value.data is None}
    return root if not others and root.dtype == torch.float32 and root.shape == node.output.shape else None


def _needs_table(nodes: tuple[Node, ...]) -> bool:
    """Clamps and positive scales cost nothing without one, and a lone sum or product is exact without one."""

    def is_free(node: Node) -> bool:
        return node.op == "clamp" or (node.op == "mul" and any((scalar_of(v) or 0) > 0 for v in node.inputs))

    paid = [node for node in nodes if not is_free(node)]
    return len(paid) > 1 or any(node.op not in _INTEGER_FORMS for node in paid)


def fuse_functions(graph: Graph, b: Builder) -> Graph:
    roots: dict[Value, Value] = {}
    exposed = set(graph.outputs)  # Values that something outside their stretch reads.
    for node in graph.nodes:
        if root := _root(node, roots):
            roots[node.output] = root
        else:
            exposed.update(node.inputs)

    position = {node: index for index, node in enumerate(graph.nodes)}
    roots = {}
    new: dict[Value, Value] = {}
    owed: dict[Value, tuple[Node, ...]] = {}

    def value_of(old: Value) -> Value:
        if old in owed and old not in new:
            nodes = owed[old]
            if old.dtype == torch.float32 and _needs_table(nodes):
                source = value_of(roots[old])
                b.origin = nodes[-1].origin
                with b.wide(nodes[0].wide):
                    new[old] = b.emit("function", source, fn=Composition(roots[old], nodes))
            else:
                keep(nodes[-1])
        return new.get(old, old)

    def keep(node: Node) -> None:
        inputs = [value_of(value) for value in node.inputs]
        b.origin = node.origin
        new.update(zip(node.outputs, b.copy(node, inputs)))

    for node in graph.nodes:
        root = _root(node, roots)
        if root is None:
            keep(node)
            continue
        earlier = {step for value in node.inputs if value in roots for step in owed[value]}
        roots[node.output], owed[node.output] = root, (*sorted(earlier, key=position.__getitem__), node)
        if node.output in exposed:
            value_of(node.output)
            del roots[node.output]
    return b.graph(graph.inputs, [value_of(value) for value in graph.outputs])
