"""Replaces each partition by a call of the delegate that a backend makes of it."""

from collections.abc import Mapping
from dataclasses import replace

from arm.base.errors import Unsupported
from arm.base.options import Options
from arm.base.target import Target
from arm.compiler.backends.ethos_u.tiling import ever_smaller, live_at_peak, with_free_savings
from arm.compiler.dispatch import compile_partition
from arm.compiler.legalize import legalize
from arm.compiler.partition import partitions
from arm.ir.graph import Graph, Node, Origin
from arm.ir.program import Delegate


class Refused(Exception):
    """A backend turned down operators that had passed legalization."""

    def __init__(self, reasons: dict[Origin, str]) -> None:
        self.reasons = reasons


def _culprits(part: Graph, options: Options, reason: str) -> dict[Origin, str]:
    """Halves the operators of a refused partition until it finds those that are refused alone."""
    origins = list(dict.fromkeys(node.origin for node in part.nodes))
    found: dict[Origin, str] = {}
    for half in (set(origins[: len(origins) // 2]), set(origins[len(origins) // 2 :])) if len(origins) > 1 else ():
        piece = part.part([node for node in part.nodes if node.origin in half])
        try:
            compile_partition(legalize(piece, options.target), options, "trial")
        except Unsupported as error:
            found |= _culprits(piece, options, str(error))
    return found or {origins[len(origins) // 2]: reason}


def _ram(made: Delegate) -> int:
    return made.scratch_bytes + made.fast_scratch_bytes


def _compiled(graph: Graph, options: Options, name: str, room: int | None) -> Delegate:
    if not options.target.is_ethos_u:
        return compile_partition(graph, options, name)
    from arm.compiler.backends.ethos_u.backend import estimate

    made = compile_partition(with_free_savings(graph, options.target, lambda g: estimate(g, options)), options, name)
    if room is None or _ram(made) <= room:
        return made
    tilings = [tiling.graph for tiling in ever_smaller(graph, options.target)]
    # Vela's own cascading comes second: it needs flags, so the dumped graph alone no longer gives the same bytes.
    attempts = [*((each, None) for each in tilings), *((each, room) for each in (graph, *tilings[-1:]))]
    for each, limit in attempts:
        if limit is not None or sum(live_at_peak(each).values()) <= 1.25 * room:
            attempt = compile_partition(each, options, name, limit)
            made = min(made, attempt, key=_ram)
            if _ram(attempt) <= room:
                break
    return made


def delegate(graph: Graph, places: Mapping[Node, Target], options: Options, room: int | None = None) -> Graph:
    """Each delegate trades cycles for RAM until its scratch fits in `room`, or is as small as it gets."""
    nodes, users, count = [], graph.users(), 0
    for target, turn in partitions(graph, places):
        if target is None:
            nodes += turn
            continue
        part, for_target = graph.part(turn, users), replace(options, target=target)
        try:
            made = _compiled(legalize(part, target), for_target, f"delegate_{count}", room)
        except Unsupported as error:
            quietly = replace(for_target, intermediates=None, debug_mode=None)
            raise Refused(_culprits(part, quietly, str(error))) from None
        nodes.append(Node("delegate", tuple(part.inputs), tuple(part.outputs), {"delegate": made}, turn[0].origin))
        count += 1
    return Graph(graph.inputs, nodes, graph.outputs)
