"""Which nodes a delegate takes, and why not the others."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from arm.base.errors import Unsupported, blaming
from arm.compiler.backends.backend import Backend
from arm.ir.builder import Builder, producer, scalar_of
from arm.ir.graph import INT4, Graph, Node, Origin, Value, dtype_name
from arm.ir.loops import LOOP_ENDS
from arm.ir.operators import CONVOLUTIONS, ON_CPU
from arm.ir.passes import Refused, rebuild
from arm.ir.program import Placement, Program

aten = torch.ops.aten
_ONLY_MOVE = frozenset(
    {aten.view.default, aten.alias.default, aten.clone.default, aten.permute.default, aten.slice.Tensor}
    | {aten.select.int, aten.expand.default, aten.cat.default, aten.stack.default, aten._to_copy.default}
)


def refusal(node: Node, backend: Backend) -> str | None:
    """An operator is supported if it can be rewritten for the target, so the trial is the rewrite itself."""
    inputs = [value for value in dict.fromkeys(node.inputs) if value.data is None]
    try:
        with blaming("the pass legalize"):
            backend.legalize(Graph(inputs, [node], list(node.outputs)))
    except Unsupported as error:
        return str(error)
    return None


def lookups_on_cpu(graph: Graph, backend: Backend) -> Graph:
    """Where the NPU has no gather, the CPU looks rows up in the quantized table: a quarter of the float one."""

    def rewrite(b: Builder, node: Node, *inputs: Value) -> Value | None:
        if node.op != "gather" or (table := inputs[0].data) is None or len(table) > 1:
            return None
        indices = inputs[1]
        while (maker := producer(indices, "reshape", "call")) and (maker.op == "reshape" or maker.origin.index < 0):
            indices = maker.inputs[0]  # Such a call is the cast at a delegate's edge.
        # The NPU does a small lookup as a product, unless the CPU has the indices in hand anyway.
        if indices.dtype != torch.int64 and not refusal(node, backend):
            return None
        rows = Value((*indices.shape, table.shape[2]), table.dtype)
        b.call(aten.embedding.default, (Value.constant(table[0]), indices), rows, "this NPU has no GATHER")
        return b.append(Node("reshape", (rows,), (replace(node.output),), origin=node.origin))

    return rebuild(graph, Builder(backend.target, simplify=False), rewrite)


def _views_at_loops(graph: Graph) -> set[Node]:
    """Reshapes of what a loop gives, or for it alone. They cost the CPU nothing, where a delegate would copy."""
    users, found = graph.users(), {node for node in graph.nodes if node.op in LOOP_ENDS}
    views = [node for node in graph.nodes if node.op in ("reshape", "identity")] if found else []
    found.update(node for node in views if node.inputs[0].node in found)
    found.update(node for node in reversed(views) if found.issuperset(users.get(node.output, [node])))
    return found


def place(graph: Graph, backends: Sequence[Backend]) -> dict[Node, Backend]:
    """For each delegated node, the first backend that takes it. Raises Refused with the reasons of the first."""
    places: dict[Node, Backend] = {}
    refused: dict[Origin, str] = {}
    views = _views_at_loops(graph)
    for node in graph.nodes:
        reasons = []
        for backend in () if node.op in ON_CPU or node in views else backends:
            if (reason := refusal(node, backend)) is None:
                places[node] = backend
                break
            reasons.append(reason)
        if len(reasons) == len(backends):
            refused.setdefault(node.origin, reasons[0])
    if refused:
        raise Refused(refused)
    return places


def _precision(nodes: Sequence[Node]) -> tuple[str, bool]:
    """Of one operator's nodes, and whether they have weights. Those of a sum are all ones, and do not count."""
    dtypes = {value.dtype for node in nodes for value in (*node.inputs, *node.outputs)}
    if any(dtype.is_floating_point for dtype in dtypes):
        return "float", False
    for x, weight, _ in (n.inputs for n in nodes if n.op in CONVOLUTIONS and scalar_of(n.inputs[1]) is None):
        return "a16w8" if x.dtype == torch.int16 else "a8w4" if weight.dtype == INT4 else "int8", True
    narrow = (each for each in (torch.int16, torch.int8) if each in dtypes)
    return dtype_name(next(narrow, nodes[-1].outputs[0].dtype)), False


def describe_layers(traced: Program, program: Program, places: Mapping[Node, Backend]) -> dict[Origin, Placement]:
    """An operator that has left no node, such as a batch norm, is part of the delegated one before it, or after."""
    found = {}
    for name, method in program.methods.items():
        groups: dict[Origin, list[Node]] = {}
        for node in (node for node in method.graph.nodes if node.op == "call" or node in places):
            groups.setdefault(node.origin, []).append(node)
        for origin, nodes in groups.items():
            on_cpu = [node for node in nodes if node not in places]
            targets = sorted((places[n].target for n in nodes if n in places), key=lambda target: target.is_cpu)
            backend = "cpu" if on_cpu else targets[-1].backend  # Of two, the fallback is the one to know of.
            found[origin] = Placement(name, backend, *_precision(on_cpu or nodes))
        last = next((found[o] for o in groups if found[o].backend != "cpu"), Placement(name, "cpu", "float"))
        for node in traced.methods[name].graph.nodes:
            last = each if (each := found.setdefault(node.origin, last)).backend != "cpu" else last
    return found


def idle_calls(traced: Graph, on_cpu: Mapping[int, str]) -> dict[int, str]:
    """Calls that only move data to or from the CPU's operators. A delegate for them would quantize it for nothing."""
    users = traced.users()
    idle = {n for n in traced.nodes if n.op == "call" and n.attrs.target in _ONLY_MOVE and n.origin.index not in on_cpu}
    found: dict[int, str] = {}
    while idle:
        group, neighbours = [idle.pop()], set[Node]()
        for node in group:
            readers = [user for value in node.outputs for user in users.get(value, ())]
            for other in (*(value.node for value in node.inputs if value.node), *readers):
                if other in idle:
                    idle.remove(other)
                    group.append(other)
                else:
                    neighbours.add(other)
        neighbours.difference_update(group)
        if neighbours and all(node.origin.index in on_cpu for node in neighbours):
            found |= {node.origin.index: "it only moves data between operators on the CPU" for node in group}
    return found


def with_folded(traced: Graph, origins: Collection[Origin], lowered: Graph) -> set[Origin]:
    """Adds the neighbours that have left no node of their own, such as the first operators of a fused table."""
    users, kept, asked = traced.users(), {n.origin.index for n in lowered.nodes}, {each.index for each in origins}
    found = [node for node in traced.nodes if node.origin.index in asked]
    for node in found:
        readers = (user for value in node.outputs for user in users.get(value, ()))
        for other in (*(value.node for value in node.inputs if value.node), *readers):
            found += [other] if other.origin.index not in kept else []
            kept.add(other.origin.index)
    return {node.origin for node in found}
