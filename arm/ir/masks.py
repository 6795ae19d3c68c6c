"""Where a fill of -inf or -1e9 only has to lose against every score."""

from collections.abc import Iterable

from arm.ir.graph import Graph, Value
from arm.ir.operators import MOVEMENT

_CARRY_MASKS = MOVEMENT | {"add", "sub", "mul", "select", "concat", "function", "minimum", "maximum", "clamp", "pad"}
_MAXIMA = frozenset({"reduce_max", "argmax", "max_pool2d"})


def before_softmax(graph: Graph, or_maximum: bool = False, known: Iterable[Value] = ()) -> set[Value]:
    """The values through which a mask can reach a softmax, or one of those that are `known` to."""
    found = set(known)
    for node in reversed(graph.nodes):
        if node.logits:
            found.add(node.output)
        is_carried = not found.isdisjoint(node.outputs) and (node.op in _CARRY_MASKS or node.op == "reduce_max")
        if is_carried or (or_maximum and node.op in _MAXIMA):
            found.update(node.inputs)
    return found
