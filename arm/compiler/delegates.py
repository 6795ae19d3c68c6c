"""Replaces each partition by a call of the delegate that a backend makes of it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from arm.base.errors import Unsupported, blaming
from arm.compiler.backends.backend import Backend
from arm.compiler.partition import partitions
from arm.ir.graph import Graph, Node, Origin, Value
from arm.ir.loops import trips_of
from arm.ir.passes import PassRunner, Refused
from arm.ir.program import Delegate, DelegateCall, Program


def _culprits(part: Graph, backend: Backend, reason: str) -> dict[Origin, str]:
    """Halves the operators of a refused partition until it finds those that are refused alone."""
    origins = list(dict.fromkeys(node.origin for node in part.nodes))
    found: dict[Origin, str] = {}
    for half in (set(origins[: len(origins) // 2]), set(origins[len(origins) // 2 :])) if len(origins) > 1 else ():
        smaller = part.part([node for node in part.nodes if node.origin in half])
        try:
            backend.estimate(backend.legalize(smaller))
        except Unsupported as error:
            found |= _culprits(smaller, backend, str(error))
    return found or {origins[len(origins) // 2]: reason}


def delegate(program: Program, places: Mapping[Node, Backend], runner: PassRunner, room: int | None) -> Program:
    """Each delegate trades cycles for RAM until its scratch fits in `room`, or is as small as it gets."""
    numbers, methods, made = count(), count(), defaultdict[Backend, list[Delegate]](list)

    def call_of(part: Graph, backend: Backend, trips: int) -> Node:
        own = replace(runner, prefix=f"delegate_{next(numbers)}_")
        try:
            with blaming(f"the {backend.target.backend} backend"):
                made[backend].append(backend.compile(own.run("legalize", backend.legalize, part), own, room))
        except Unsupported as error:
            raise Refused(_culprits(part, backend, str(error))) from None
        latest, outputs = made[backend][-1], tuple(map(replace, part.outputs))
        latest.cycles = latest.cycles and latest.cycles * trips
        latest.layers = [replace(cost, cycles=cost.cycles * trips) for cost in latest.layers]
        return Node("delegate", tuple(part.inputs), outputs, DelegateCall(latest), part.nodes[0].origin)

    def with_delegates(graph: Graph) -> Graph:
        runner.progress("compiling for the target", next(methods), len(program.methods) * (len(program.methods) > 1))
        nodes, users, trips, new = [], graph.users(), trips_of(graph), dict[Value, Value]()
        for backend, group in partitions(graph, places):
            steps = [(node, list(node.outputs)) for node in group]
            if backend:
                part = graph.part(group, users)
                steps = [(call_of(part, backend, trips[group[0]]), part.outputs)]
            for node, results in steps:
                nodes.append(node.over(*(new.get(value, value) for value in node.inputs)))
                new.update(zip(results, nodes[-1].outputs))
        return Graph(graph.inputs, nodes, [new.get(value, value) for value in graph.outputs])

    program = program.mapped(with_delegates)
    for backend, delegates in made.items() if len(program.methods) > 1 else ():
        for each, payload in zip(delegates, backend.link([each.payload for each in delegates]), strict=True):
            each.payload = payload
    return program
