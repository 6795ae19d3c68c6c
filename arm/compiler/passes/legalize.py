"""An operator is supported if it can be rewritten for the target, so the trial is the rewrite itself."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from arm.base.errors import Unsupported
from arm.base.target import Target
from arm.compiler.passes import portable, ranks
from arm.compiler.passes.legalizer import Legalizer
from arm.ir.attributes import Loop
from arm.ir.graph import Graph, Value
from arm.ir.operators import MAX_RANK
from arm.ir.passes import Rewrite
from arm.ir.verifier import check_tosa


def _stored(value: Value, target: Target) -> Value:
    """As a delegate sees it: in the order of memory, with one to six axes, and int8 for the bytes that it lacks."""
    shape = tuple(value.shape[axis] for axis in value.dim_order) if value.dim_order else value.shape or (1,)
    shape = shape if len(shape) <= MAX_RANK else (value.numel,)
    is_byte = not target.has_bool if value.dtype == torch.bool else value.dtype == torch.uint8 and not target.integers
    dtype = torch.int8 if is_byte else value.dtype
    if value.data is None:
        return Value(shape, dtype, value.quant)
    return Value(shape, dtype, data=value.data.reshape(shape).to(dtype if is_byte else value.data.dtype))


def legalize(graph: Graph, target: Target, own: Mapping[str, Rewrite]) -> Graph:
    """The graph of one delegate, by the backend's `own` rewrites and then the portable ones. Raises Unsupported."""
    b = Legalizer(target)
    new = {value: _stored(value, target) for value in graph.inputs}
    inputs = list(new.values())
    tables = [own, *[portable.WITHOUT_INT16] * (not target.int16), portable.REWRITES]
    for node in graph.nodes:
        b.origin = node.origin
        operands = [new.get(value) or new.setdefault(value, _stored(value, target)) for value in node.inputs]
        b.at_hand = replace(node, inputs=tuple(operands), outputs=tuple(_stored(y, target) for y in node.outputs))
        if node.op == "while_loop":
            b.at_hand.attrs = Loop(*(legalize(inner, target, own) for inner in node.attrs.graphs()))
            b.append(b.at_hand)
            new.update(zip(node.outputs, b.at_hand.outputs))
            continue
        shape = b.at_hand.output.shape
        made: Value | list[Value] = operands
        if max(value.rank for value in (*node.inputs, node.output)) > MAX_RANK:
            made = ranks.in_steps(b, node, operands)
        if isinstance(made, list):
            results = (table[node.op](b, node, *made) for table in tables if node.op in table)
            made = next(filter(None, results), None) or b.same(*made)
        assert isinstance(made, Value)
        new[node.output] = b.reshape(made, shape)
    result = b.graph(inputs, [new.get(value) or _stored(value, target) for value in graph.outputs])
    for node in result.nodes:
        if not target.floats and any(value.dtype.is_floating_point for value in (*node.inputs, *node.outputs)):
            raise Unsupported(f"the delegate for {target.name} takes only integers")
        check_tosa(node)
    return result
