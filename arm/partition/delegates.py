"""Replaces each partition by a call of the delegate that a backend makes of it."""

from collections.abc import Mapping
from dataclasses import replace

from arm.backends.dispatch import compile_partition
from arm.errors import Unsupported
from arm.graph.ir import Graph, Node, Origin
from arm.legalize.legalize import legalize
from arm.options import Options
from arm.partition.group import subgraph, turns
from arm.target import Target


class Refused(Exception):
    """A backend turned down operators that had passed legalization."""

    def __init__(self, reasons: dict[Origin, str]) -> None:
        self.reasons = reasons


def _culprits(part: Graph, options: Options, reason: str) -> dict[Origin, str]:
    """Halves the operators of a refused partition until it finds those that are refused alone."""
    origins = list(dict.fromkeys(node.origin for node in part.nodes))
    found: dict[Origin, str] = {}
    for half in (set(origins[: len(origins) // 2]), set(origins[len(origins) // 2 :])) if len(origins) > 1 else ():
        piece = subgraph(part, [node for node in part.nodes if node.origin in half], part.users())
        try:
            compile_partition(legalize(piece, options.target), options, "trial")
        except Unsupported as error:
            found |= _culprits(piece, options, str(error))
    return found or {origins[len(origins) // 2]: reason}


def delegate(graph: Graph, places: Mapping[Node, Target], options: Options, ram_limit: int | None) -> Graph:
    """`ram_limit` is for each delegate's scratch."""
    nodes, users, count = [], graph.users(), 0
    for target, turn in turns(graph, places):
        if target is None:
            nodes += turn
            continue
        part, for_target = subgraph(graph, turn, users), replace(options, target=target)
        try:
            made = compile_partition(legalize(part, target), for_target, f"delegate_{count}", ram_limit)
        except Unsupported as error:
            raise Refused(
                _culprits(part, replace(for_target, intermediates=None, debug_mode=None), str(error))
            ) from None
        nodes.append(Node("delegate", tuple(part.inputs), tuple(part.outputs), {"delegate": made}, turn[0].origin))
        count += 1
    return Graph(graph.inputs, nodes, graph.outputs)
