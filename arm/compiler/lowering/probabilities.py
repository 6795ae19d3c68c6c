"""Finds the outputs that are probabilities. Other quantities may lie between 0 and 1 too, each with its own range."""

import torch

from arm.ir.graph import Node, Value
from arm.ir.program import Method

_LEAST_SHARE = 1 / 16  # A smaller factor is a weight or a unit, and not a vote in an ensemble.


def probability_outputs(traced: Method) -> tuple[int, ...]:
    """The positions of those that come from sigmoids and softmaxes alone, with no weights after them."""
    found: set[Value] = set()
    powers: set[Value] = set()  # To divide by exponentials is to write one of the two out.
    for node in traced.graph.nodes:
        operands = [x for x in node.inputs if x.dtype.is_floating_point and x.data is None]
        if _is(node, "sigmoid", "softmax", "_softmax", "log_softmax", "_log_softmax", "hardsigmoid"):
            found.update(node.outputs)
        elif operands and all(x in found or x in powers for x in operands) and not _has_weights(node):
            divides = _is(node, "div", "reciprocal") and node.inputs[-1] in powers
            (found if divides or found.issuperset(operands) else powers).update(node.outputs)
        elif _is(node, "exp"):
            powers.update(node.outputs)
    return tuple(at for at, value in enumerate(traced.outputs) if value in found)


def _is(node: Node, *names: str) -> bool:
    return node.op == "call" and node.attrs.target.overloadpacket.__name__ in names


def _has_weights(node: Node) -> bool:
    factors = [x.data for x in node.inputs if x.data is not None and x.dtype.is_floating_point]
    if _is(node, "mul"):
        factors += [torch.tensor(each) for each in node.attrs.args if isinstance(each, float)]
    return any(bool(((each != 0) & (each.abs() < _LEAST_SHARE)).any()) for each in factors)
