"""A convolution that is only ever read in slices becomes one for each: each gets its own scale, and none is copied."""

import math
from collections.abc import Collection

from arm.compiler.passes.tiles import CHANNELS, Tiles, makes_tiles
from arm.ir.builder import Builder, producer
from arm.ir.graph import Graph, Node, Value
from arm.ir.operators import ELEMENTWISE
from arm.ir.passes import rebuild, sole_readers


def wastes_lanes(widths: Collection[int], lanes: int) -> bool:
    """Whether these channels take more passes of the MAC array apart than together."""
    return sum(-(-width // lanes) for width in widths) > 1.15 * -(-sum(widths) // lanes)


def convolution_behind(value: Value, sole: Collection[Value]) -> list[Node] | None:
    """The convolution that makes `value`, then the functions of its result alone that lead there."""
    chain = []
    while value.node is not None and makes_tiles(value.node, CHANNELS):
        chain.append(value.node)
        if value.node.op == "conv2d":
            return chain[::-1]
        value, *others = value.node.inputs
        is_function = chain[-1].op in ELEMENTWISE and all(x.numel == 1 and x.data is not None for x in others)
        if not is_function or value not in sole:
            break
    return None


def _channel_range(node: Node, channels: int) -> tuple[int, int] | None:
    if node.op != "slice":
        return None
    before, after = node.inputs[0].shape, node.output.shape
    axis, *others = (axis for axis in range(len(before)) if before[axis] != after[axis])
    if others or math.prod(before[axis:]) != channels:
        return None
    inner = channels // before[axis]
    return node.attrs.start[axis] * inner, (node.attrs.start[axis] + after[axis]) * inner


def split_convolutions(graph: Graph, b: Builder) -> Graph:
    users, sole, outputs = graph.users(), sole_readers(graph), set(graph.outputs)
    unmade: set[Value] = set()
    ranges: dict[Node, tuple[Value, int, int]] = {}
    for value in dict.fromkeys(node.inputs[0] for node in graph.nodes if node.op == "slice"):
        reshape = producer(value, "reshape")
        source = reshape.inputs[0] if reshape and reshape.inputs[0] in sole else value
        chain = convolution_behind(source, sole)
        found = {node: span for node in users[value] if chain and (span := _channel_range(node, source.shape[3]))}
        if not chain or value in outputs or len(found) < len(users[value]):
            continue
        widths = [stop - start for start, stop in found.values()]
        if sum(widths) <= source.shape[3] and not wastes_lanes(widths, b.target.lanes):
            unmade.update(node.output for node in chain)
            ranges |= {node: (source, *span) for node, span in found.items()}

    new: dict[Value, Value] = {}
    tiles = Tiles(b, new, unmade, CHANNELS)

    def rewrite(b: Builder, node: Node, *_: Value) -> Value | None:
        return b.reshape(tiles.of(*ranges[node]), node.output.shape) if node in ranges else None

    return rebuild(graph, b, rewrite, new) if ranges else graph
