"""Ranges for the values inside the operators of a model that has its own scales, such as the sum in a softmax.

Such a model needs no calibration data, and noise in its inputs says little of its deeper layers. But the scales bound
what each operator can be given, so the operator is tried at those bounds.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from arm.base.target import Target
from arm.compiler.quantization.formats import Format, is_float, with_same_scale
from arm.compiler.quantization.observer import Observer
from arm.compiler.quantization.powers import Powers
from arm.ir.builder import producer, scalar_of, unreshaped
from arm.ir.graph import Graph, Node, Value
from arm.ir.interpreter import evaluate
from arm.ir.loops import LOOP_ENDS
from arm.ir.operators import COMPARISONS, CONVOLUTIONS

_MAX_SPREAD = 64  # Between the largest sum and the smallest, for 16 bits to give a function's result to 8.
_PATTERNS = 5
_ENDS = COMPARISONS | {"to_integer", "argmax"}


def _is_bounded(node: Node) -> bool:
    """The worst case of a layer with weights is far from any real one."""
    has_weights = node.op in CONVOLUTIONS and node.inputs[1].quant is not None
    return not has_weights and node.op not in ("call", "matmul", "while_loop", *LOOP_ENDS) and is_float(node.output)


def _inner_nodes(graph: Graph) -> list[Node]:
    """Those between two of the model's scales whose results are not simply rounded to the second."""
    known, between, users = set[Value](), list[Node](), graph.users()
    for node in graph.nodes:
        if node.op == "from_integer" or (
            _is_bounded(node) and all(x.data is not None or x in known for x in node.inputs)
        ):
            known.add(node.output)
            between.append(node)
    rounded = [node.inputs[0] for node in graph.nodes if node.op == "to_integer"]
    ending = set[Value]()
    for node in reversed(between):
        if node.output in users and all(user.op in _ENDS or user.outputs[0] in ending for user in users[node.output]):
            ending.add(node.output)
    scaled = with_same_scale(graph, [*rounded, *(node.output for node in between if node.op == "from_integer")])
    needed = ending - scaled
    for node in reversed(between):
        needed.update(node.inputs if node.output in needed else ())
    return [node for node in between if node.output in needed]


def _extreme(node: Node, pattern: int, generator: torch.Generator) -> Tensor:
    """All low, all high, one high, each one or the other, or anything between."""
    low, high = Format(node.inputs[0].dtype, node.attrs.quant).range
    noise = torch.rand(node.output.numel, generator=generator)
    shares = (0 * noise, 0 * noise + 1, torch.arange(len(noise)) == 0, noise.round(), noise)
    return low + (high - low) * shares[pattern].float().view(node.output.shape)


def widen_insides(graph: Graph, observers: Mapping[Value, Observer], target: Target) -> Powers:
    """Extends the observers of those values, and says which of them need more than 8 bits."""
    nodes, users, generator = _inner_nodes(graph), graph.users(), torch.Generator().manual_seed(0)
    for pattern in range(_PATTERNS):
        tensors: dict[Value, Tensor] = {}
        for node in nodes:
            if node.op == "from_integer":
                tensors[node.output] = _extreme(node, pattern, generator)
                continue
            (y,) = evaluate(node, [tensors[x] if x.data is None else x.data for x in node.inputs])
            if observer := observers.get(node.output):
                # A pole has no bound. Up to 1 is what the exponentials and the shares of a softmax need.
                limit = max(1.0, *map(abs, observer.seen)) if node.op == "function" else torch.inf
                observer.add(y := y.clamp(-limit, limit), is_typical=False)
            tensors[node.output] = y
    scaled = with_same_scale(graph, [node.output for node in nodes if node.op == "from_integer"])
    inner = [node.output for node in nodes if node.output not in scaled and target.int16]
    # An error in a term of a sum stays as small as it is, and an argmax may have only 8 bits. Others magnify it.
    found = Powers(set(), {x for x in inner if any(user.op not in ("add", "sub", "argmax") for user in users[x])})
    for value in (x for x in inner if [user.op for user in users[x]] == ["function"] and x in observers):
        total, (low, high) = producer(unreshaped(value), "reduce_sum", *CONVOLUTIONS), observers[value].seen
        is_plain = total and (total.op == "reduce_sum" or (scalar_of(total.inputs[1]) or 0) > 0)
        if total and is_plain and low > 0 and high > _MAX_SPREAD * low and observers[total.inputs[0]].seen.low >= 0:
            found.values.update((value, total.output))
    return found
