"""Orders the nodes so that each target runs as much as it can at a time."""

import heapq
from collections.abc import Iterator, Mapping

from arm.base.target import Target
from arm.ir.graph import Graph, Node


def partitions(graph: Graph, places: Mapping[Node, Target]) -> Iterator[tuple[Target | None, list[Node]]]:
    """The CPU (None) and the targets take turns, and each does all that is ready before it hands over."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    made = {value for node in graph.nodes for value in node.outputs}
    waiting = {node: sum(value in made for value in node.inputs) for node in graph.nodes}
    users = graph.users()
    ready: dict[Target | None, list[int]] = {None: [], **{target: [] for target in places.values()}}
    for node in graph.nodes:
        if not waiting[node]:
            ready[places.get(node)].append(position[node])
    while any(ready.values()):
        target = next(target for target, heap in ready.items() if heap)
        nodes = []
        while ready[target]:
            nodes.append(graph.nodes[heapq.heappop(ready[target])])
            for user in (user for value in nodes[-1].outputs for user in users.get(value, ())):
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready[places.get(user)], position[user])
        yield target, nodes
