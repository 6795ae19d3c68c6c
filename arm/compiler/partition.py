"""Orders the nodes so that each backend runs as much as it can at a time."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import groupby

from arm.compiler.backends.backend import Backend
from arm.ir.graph import Graph, Node
from arm.ir.loops import LOOP_ENDS


def partitions(graph: Graph, places: Mapping[Node, Backend]) -> Iterator[tuple[Backend | None, list[Node]]]:
    """No node moves into a loop or out of one."""
    for _, nodes in groupby(graph.nodes, lambda node: node.op in LOOP_ENDS and node):
        yield from _in_turns(Graph([], list(nodes), []), places)


def _in_turns(graph: Graph, places: Mapping[Node, Backend]) -> Iterator[tuple[Backend | None, list[Node]]]:
    """The CPU (None) and the backends alternate, and each does all that is ready before it hands over."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    made = {value for node in graph.nodes for value in node.outputs}
    waiting = {node: sum(value in made for value in node.inputs) for node in graph.nodes}
    users = graph.users()
    ready: dict[Backend | None, list[int]] = {None: [], **{backend: [] for backend in places.values()}}
    for node in graph.nodes:
        if not waiting[node]:
            ready[places.get(node)].append(position[node])
    while any(ready.values()):
        backend = next(backend for backend, heap in ready.items() if heap)
        nodes = []
        while ready[backend]:
            nodes.append(graph.nodes[heapq.heappop(ready[backend])])
            for user in (user for value in nodes[-1].outputs for user in users.get(value, ())):
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready[places.get(user)], position[user])
        yield backend, nodes
