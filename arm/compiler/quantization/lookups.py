"""Gives each row of a large table a scale of its own, so that 8 bits are enough for it."""

from collections.abc import Iterator

from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Value
from arm.ir.passes import rewrites

_MIN_ELEMENTS = 1 << 16


def _is_large(node: Node) -> bool:
    table = node.inputs[0]
    return (
        node.op == "gather"
        and table.data is not None
        and table.dtype.is_floating_point
        and (table.numel >= _MIN_ELEMENTS and table.shape[2] > 1)
    )


@rewrites("gather")
def scale_table_rows(b: Builder, node: Node, table: Value, indices: Value) -> Value | None:
    if table.data is None or not _is_large(node):
        return None
    peaks = table.data.abs().amax(2, keepdim=True).clamp(min=1e-30)
    return b.mul(*(b.gather(b.constant(part), indices) for part in (table.data / peaks, peaks)))


def table_rows(graph: Graph) -> Iterator[Value]:
    return (node.output for node in graph.nodes if _is_large(node))
