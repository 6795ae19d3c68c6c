"""The one loop that most passes are: visit each node once, and copy it or write something else in its place."""

from collections.abc import Callable

from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Value

Rewrite = Callable[..., Value | None]


def rebuild(graph: Graph, b: Builder, rewrite: Rewrite, new: dict[Value, Value] | None = None) -> Graph:
    """`rewrite(b, node, *inputs)` gets the inputs as the new graph has them, and returns None to keep the node.

    `new` is filled with the new value for each old one as the pass goes.
    """
    new = {} if new is None else new
    for node in graph.nodes:
        b.origin = node.origin
        inputs = [new.get(value, value) for value in node.inputs]
        result = rewrite(b, node, *inputs)
        if result is None:
            new.update(zip(node.outputs, b.copy(node, inputs)))
        else:
            assert result.shape == node.output.shape, f"{node.op} changed from {node.output.shape} to {result.shape}"
            new[node.output] = result
    return b.graph(graph.inputs, [new.get(value, value) for value in graph.outputs])


def sole_readers(graph: Graph) -> dict[Value, Node]:
    """The values that are read exactly once and are not outputs, each with its reader."""
    outputs = set(graph.outputs)
    return {value: nodes[0] for value, nodes in graph.users().items() if len(nodes) == 1 and value not in outputs}
