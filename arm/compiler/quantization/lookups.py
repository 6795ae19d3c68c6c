"""Stores large tables, such as that of the tokens, in few bits. Each row has a scale of its own."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Value
from arm.ir.passes import rewrites

_MIN_ELEMENTS = 1 << 16
_STARTS, _TOPS = torch.tensor([[0], [5], [10]]), torch.tensor([[31], [31], [63]])  # The fields of a packed word.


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


@rewrites("gather")
def pack_tables(b: Builder, node: Node, table: Value, indices: Value) -> Value | None:
    """Three numbers to 16 bits. A table is read at random, so no weight coder can shrink it."""
    if table.data is None or not _is_large(node):
        return None
    deviations, means = torch.std_mean(table.data, 1, correction=0, keepdim=True)
    rows, width = (table.data - means) / deviations.clamp(min=1e-30), table.shape[2]
    peaks = rows.abs().amax(2, keepdim=True).clamp(min=1e-30)
    thirds = torch.unflatten(F.pad(rows / peaks, (0, -width % 3)), 2, (3, -1))
    packed = (((thirds + 1) * _TOPS / 2).round().long() << _STARTS).sum(2).short()
    words = b.reshape(b.cast(b.gather(b.constant(packed), indices), torch.int32), (*indices.shape, 1, -1))
    fields = b.elementwise("bitwise_and", b.elementwise("arithmetic_right_shift", words, _STARTS), _TOPS)
    centred = b.sub(b.add(fields, fields), _TOPS)
    numbers = b.cast(b.slice(b.reshape(centred, (*indices.shape, -1)), 2, 0, width), torch.float32)
    steps = deviations / _TOPS.expand(thirds.shape[2:]).flatten()[:width]
    return b.add(b.mul(b.mul(numbers, b.gather(b.constant(peaks), indices)), steps), means)


def table_rows(graph: Graph) -> Iterator[Value]:
    return (node.output for node in graph.nodes if _is_large(node))
