"""Spares a loop from collecting a sequence that nothing reads, or of which only the last trip's part is read."""

from dataclasses import replace

import torch
from torch import Tensor

from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Value
from arm.ir.interpreter import evaluate
from arm.ir.loops import loops_of
from arm.ir.operators import MOVEMENT
from arm.ir.passes import rebuild

aten = torch.ops.aten
_MOVING_CALLS = frozenset({aten.view, aten.reshape, aten.alias, aten.clone, aten.permute, aten.slice, aten.select})


def _last_parts(graph: Graph) -> dict[Value, Value]:
    """The values that are a sequence's last part, each with the carried result that holds the same."""
    # Each element's place in the last part, or a negative number, follows it through whatever only moves it.
    places: dict[Value, tuple[Tensor, Value]] = {}
    for _, end in loops_of(graph):
        finals = dict(zip(end.inputs[: end.attrs.carried], end.outputs))
        for part, whole in [*zip(end.inputs, end.outputs)][end.attrs.carried :]:
            if part in finals:
                numbers = torch.full((end.attrs.count, part.numel), -1, dtype=torch.int32)
                numbers[0 if end.attrs.backwards else -1] = torch.arange(part.numel)
                places[whole] = numbers.view(whole.shape), finals[part]
    found = {}
    for node in graph.nodes:
        moves = node.attrs.target.overloadpacket in _MOVING_CALLS if node.op == "call" else node.op in MOVEMENT
        if moves and node.inputs[0] in places and not node.output.dim_order:
            numbers, final = places[node.inputs[0]]
            (moved,) = evaluate(node, [numbers])
            if torch.equal(moved.flatten(), torch.arange(final.numel, dtype=torch.int32)):
                found[node.output] = final
            else:
                places[node.output] = moved, final
    return found


def trim_loops(graph: Graph, b: Builder) -> Graph:
    finals, new = _last_parts(graph), dict[Value, Value]()

    def from_carried(b: Builder, node: Node, *_: Value) -> Value | None:
        if (y := node.outputs[0]) not in finals:
            return None
        if node.op == "call":
            return b.call(aten.view.default, [new[finals[y]]], replace(y), node.reason, list(y.shape))
        return b.reshape(new[finals[y]], y.shape)

    def without_unread(b: Builder, node: Node, *inputs: Value) -> list[Value] | None:
        if node.op != "loop_end":
            return None
        results = [replace(y) for y in node.outputs]
        kept = [at for at, y in enumerate(node.outputs) if at < node.attrs.carried or y in needed]
        b.append(replace(node, inputs=tuple(inputs[at] for at in kept), outputs=tuple(results[at] for at in kept)))
        return results

    graph = rebuild(graph, b, from_carried, new)
    needed = {*graph.users(), *graph.outputs}
    return rebuild(graph, Builder(b.target, b.quantized, simplify=b.simplify), without_unread)
