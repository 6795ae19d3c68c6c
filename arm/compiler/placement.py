"""Which nodes a delegate takes, and why not the others."""

from collections.abc import Mapping

import torch

from arm.base.target import Target
from arm.compiler.legalize import refusal
from arm.ir.graph import Graph, InputRef, Node, Origin, Value

CPU_OPS = frozenset({"call", "quantize", "dequantize"})
aten = torch.ops.aten
_ONLY_MOVE = frozenset(
    {aten.view.default, aten.alias.default, aten.clone.default, aten.permute.default, aten.slice.Tensor}
    | {aten.select.int, aten.expand.default, aten.cat.default, aten.stack.default, aten._to_copy.default}
)


def lookups_on_cpu(graph: Graph, target: Target) -> Graph:
    """Where the NPU has no gather, the CPU looks rows up in the quantized table: a quarter of the float one."""
    nodes = []
    for node in graph.nodes:
        inputs = node.inputs
        table = inputs[0].data if node.op == "gather" and target.is_u55_like else None
        indices = inputs[-1] if inputs else node.outputs[0]
        while table is not None and indices.node and (indices.node.op == "reshape" or _is_edge_cast(indices.node)):
            indices = indices.node.inputs[0]
        # The NPU does a small lookup as a product, unless the CPU has the indices in hand anyway.
        if table is None or len(table) > 1 or (indices.dtype != torch.int64 and not refusal(node, target)):
            nodes.append(node)
            continue
        rows = Value((*indices.shape, table.shape[2]), table.dtype)
        attrs = {"target": aten.embedding.default, "args": (InputRef(0), InputRef(1)), "kwargs": {}}
        attrs["reason"] = "this NPU has no GATHER"
        nodes.append(Node("call", (Value.constant(table[0]), indices), (rows,), attrs, node.origin))
        nodes.append(Node("reshape", (rows,), node.outputs, origin=node.origin))
    return Graph(graph.inputs, nodes, graph.outputs).pruned()


def _is_edge_cast(node: Node) -> bool:
    return node.op == "call" and node.origin.index < 0


def place(graph: Graph, target: Target, fallback: Target | None) -> tuple[dict[Node, Target], dict[Origin, str]]:
    """The target of each delegated node, and the operators that neither `target` nor the `fallback` one can take."""
    places: dict[Node, Target] = {}
    refused: dict[Origin, str] = {}
    for node in graph.nodes:
        if node.op not in CPU_OPS:
            reason = refusal(node, target)
            if reason is None:
                places[node] = target
            elif fallback and refusal(node, fallback) is None:
                places[node] = fallback
            else:
                refused.setdefault(node.origin, reason)
    return places, refused


def idle_calls(traced: Graph, on_cpu: Mapping[int, str]) -> dict[int, str]:
    """Calls that only move data to or from the CPU's operators. A delegate for them would quantize it for nothing."""
    users = traced.users()
    idle = {n for n in traced.nodes if n.attrs["target"] in _ONLY_MOVE and n.origin.index not in on_cpu}
    found: dict[int, str] = {}
    while idle:
        group, neighbours = [idle.pop()], set[Node]()
        for node in group:
            adjacent = [v.node for v in node.inputs if v.node] + [
                user for v in node.outputs for user in users.get(v, ())
            ]
            for other in adjacent:
                if other in idle:
                    idle.remove(other)
                    group.append(other)
                else:
                    neighbours.add(other)
        neighbours.difference_update(group)
        if neighbours and all(node.origin.index in on_cpu for node in neighbours):
            found |= {node.origin.index: "it only moves data between operators on the CPU" for node in group}
    return found
