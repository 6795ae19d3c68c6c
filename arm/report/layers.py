"""The report's rows for each layer: where it runs, what it costs and what is in RAM meanwhile."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from arm.engines.host import all_nodes, delegates
from arm.formats.needs import ETHOS_U
from arm.frontend.arrays import dtype_name
from arm.ir.graph import INT4, Graph, Node, Origin, Value
from arm.ir.program import Program
from arm.report.facts import NOT_DELEGATED, Report, source_of

_LISTED_TENSORS = 12
_Moment = tuple[Origin, int, list[Value]]  # What is running, the bytes in use, and the tensors that are alive.


def layer_facts(program: Program, delegated: Sequence[Origin], errors: Sequence[tuple[Origin, float]]) -> list[Report]:
    reasons = {n.origin: n.attrs.get("reason", NOT_DELEGATED) for n in all_nodes(program.graph) if n.op == "call"}
    cycles: Counter[Origin] = Counter()
    for delegate in delegates(program):
        for cost in delegate.layers if delegate.backend == ETHOS_U else ():
            cycles[cost.origin if cost.origin.index >= 0 else Origin()] += cost.cycles
    graphs = (program.graph, *(delegate.graph for delegate in delegates(program) if delegate.graph))
    readers = {v: node.origin for graph in graphs for node in graph.nodes for v in node.inputs if v.data is not None}
    weights: Counter[Origin] = Counter()
    for constant, origin in readers.items():
        weights[origin] += constant.nbytes // (2 if constant.dtype == INT4 else 1)
    sqnr = {origin: round(max(-99.0, min(float(value), 99.0)), 2) for origin, value in errors}
    origins = sorted(dict.fromkeys([*delegated, *reasons, *cycles, *sqnr]), key=lambda o: (o.index < 0, o.index))
    return [
        _named(origin)
        | {
            "runs_on": "cpu" if origin in reasons else "delegate",
            "reason": reasons.get(origin),
            "cycles": cycles.get(origin),
            "weight_bytes": weights[origin],
            "sqnr_db": sqnr.get(origin),
        }
        for origin in origins
    ]


def memory_facts(program: Program) -> Report | None:
    moments = list(_moments(program.graph))
    if not moments:
        return None
    peak = max(range(len(moments)), key=lambda i: moments[i][1])
    tensors = sorted(moments[peak][2], key=lambda value: -value.nbytes)[:_LISTED_TENSORS]
    return {
        "timeline": [_named(origin) | {"bytes": size} for origin, size, _ in moments],
        "peak": peak,
        "peak_tensors": [
            _named(_origin(value.node) if value.node else Origin("input"))
            | {"shape": list(value.shape), "dtype": dtype_name(value.dtype), "bytes": value.nbytes}
            for value in tensors
        ],
    }


def _named(origin: Origin) -> Report:
    index = origin.index if origin.index >= 0 else None
    op = origin.op or "added by the compiler"
    return {"index": index, "op": op, "module": origin.module or None, "source": source_of(origin)}


def _origin(node: Node) -> Origin:
    return Origin(node.op) if node.op in ("quantize", "dequantize", "delegate") else node.origin


def _moments(graph: Graph) -> Iterator[_Moment]:
    """A delegate has a buffer of its own, so the one for the tensors outside counts in full while it runs."""
    steps = list(_alive(graph, [[node] for node in graph.nodes]))
    outside = max((values for _, values in steps), key=_bytes, default=[])
    for (node,), alive in steps:
        delegate = node.attrs.get("delegate")
        if not delegate or not delegate.graph or not delegate.graph.nodes:
            yield _origin(node), _bytes(alive), alive
            continue
        # The steps of one layer are fused, so only the tensors between layers take room.
        groups = [list(nodes) for _, nodes in groupby(delegate.graph.nodes, lambda inner: inner.origin)]
        inside = [(nodes[0].origin, values) for nodes, values in _alive(delegate.graph, groups)]
        if any(cost.ram_bytes for cost in delegate.layers):
            by_origin = dict(sorted(inside, key=lambda pair: _bytes(pair[1])))
            for cost in delegate.layers:
                yield cost.origin, _bytes(outside) + cost.ram_bytes, outside + by_origin.get(cost.origin, [])
        else:
            for origin, values in inside:
                yield origin, _bytes(outside + values), outside + values


def _bytes(values: list[Value]) -> int:
    return sum(value.nbytes for value in values)


def _alive(graph: Graph, groups: list[list[Node]]) -> Iterator[tuple[list[Node], list[Value]]]:
    """Each group of nodes, with the tensors that enter it, leave it or outlast it."""
    last_use = {value: i for i, nodes in enumerate(groups) for node in nodes for value in node.inputs}
    last_use |= dict.fromkeys(graph.outputs, len(groups))
    alive = list(graph.inputs)
    for i, nodes in enumerate(groups):
        alive = [value for value in alive if last_use.get(value, 0) >= i]
        alive += [value for node in nodes for value in node.outputs if last_use.get(value, 0) > i]
        yield nodes, list(alive)
