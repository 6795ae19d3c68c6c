"""Loops of a fixed number of trips, which the CPU runs around delegates.

The body is the nodes between a `loop_begin` and the next `loop_end`, so passes treat it as they treat any other nodes.
The first operands of both are what the loop carries. Each further operand of `loop_begin` is a sequence, of whose
memory each trip gets the next part. Each further result of `loop_end` holds one such part from each trip. Loops do not
nest.
"""

from collections.abc import Callable, Iterator, Sequence

from arm.ir.attributes import Trips
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Value

LOOP_ENDS = ("loop_begin", "loop_end")
Body = Callable[[Sequence[Value], Sequence[Value]], tuple[Sequence[Value], Sequence[Value]]]


def repeat(
    b: Builder, body: Body, initial: Sequence[Value], sequences: Sequence[Value], backwards: bool
) -> tuple[Sequence[Value], Sequence[Value]]:
    """Loops over the first axis of `sequences`. `body(carried, parts)` gives what to carry on, and what to collect.

    Returns what is carried at the end, and what was collected, joined along its first axis.
    """
    trips = Trips(count := sequences[0].shape[0], carried := len(initial), backwards)
    inner = [*(Value(x.shape, x.dtype) for x in initial), *(Value((1, *x.shape[1:]), x.dtype) for x in sequences)]
    b.append(Node("loop_begin", (*initial, *sequences), tuple(inner), trips, b.origin))
    last, parts = body(inner[:carried], inner[carried:])
    outer = [*(Value(y.shape, y.dtype) for y in last), *(Value((count, *y.shape[1:]), y.dtype) for y in parts)]
    b.append(Node("loop_end", (*last, *parts), tuple(outer), trips, b.origin))
    return outer[:carried], outer[carried:]


def loops_of(graph: Graph) -> Iterator[tuple[Node[Trips], Node[Trips]]]:
    """The beginning and the end of each."""
    ends = [node for node in graph.nodes if node.op in LOOP_ENDS]
    return zip(ends[::2], ends[1::2], strict=True)


def trips_of(graph: Graph) -> dict[Node, int]:
    """How often each node runs."""
    counts, count = {}, 1
    for node in graph.nodes:
        count = node.attrs.count if node.op == "loop_begin" else 1 if node.op == "loop_end" else count
        counts[node] = count
    return counts


def passed_around(graph: Graph) -> Iterator[list[Value]]:
    """The values that a loop only copies into each other, so that they must have one type and one scale."""
    for begin, end in loops_of(graph):
        first, last = ([[*pair] for pair in zip(node.inputs, node.outputs)] for node in (begin, end))
        carried = begin.attrs.carried
        yield from (*(first[at] + last[at] for at in range(carried)), *first[carried:], *last[carried:])
