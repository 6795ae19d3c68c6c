"""An operator is supported if it can be rewritten for the target, so the trial is the rewrite itself."""

from dataclasses import replace

import torch

from arm.base.errors import Unsupported
from arm.base.target import Target
from arm.compiler.backends.ethos_u import u55
from arm.compiler.passes import portable, ranks
from arm.compiler.passes.emitter import Emitter
from arm.ir import operators as spec
from arm.ir.graph import Graph, Node, Value


def _stored(value: Value, target: Target) -> Value:
    """As a delegate sees it: in the order of memory, with one to six axes, and int8 for the bytes that it lacks."""
    shape = tuple(value.shape[axis] for axis in value.dim_order) if value.dim_order else value.shape or (1,)
    shape = shape if len(shape) <= spec.MAX_RANK else (value.numel,)
    is_byte = target.is_u55_like if value.dtype == torch.bool else value.dtype == torch.uint8 and not target.integers
    dtype = torch.int8 if is_byte else value.dtype
    data = None if value.data is None else value.data.reshape(shape)
    return Value(shape, dtype, data=data.to(dtype) if data is not None and dtype != value.dtype else data)


def _check(node: Node, target: Target) -> None:
    if not target.floats and any(value.dtype.is_floating_point for value in (*node.inputs, *node.outputs)):
        raise Unsupported(f"{target.name} has no floating point")
    spec.check(node)


def legalize(graph: Graph, target: Target) -> Graph:
    """The graph of one delegate. Raises Unsupported."""
    b = Emitter(target)
    new = {value: _stored(value, target) for value in graph.inputs}
    inputs = list(new.values())
    tables = [u55.REWRITES] * target.is_u55_like + [portable.ETHOS_U] * target.is_ethos_u
    tables += [portable.WITHOUT_INT16] * (not target.int16) + [portable.REWRITES]
    for node in graph.nodes:
        b.origin = node.origin
        operands = [new.get(value) or new.setdefault(value, _stored(value, target)) for value in node.inputs]
        if node.op == "while_loop":
            graphs = {name: legalize(inner, target) for name, inner in node.attrs.items()}
            b.nodes.append(
                Node(node.op, tuple(operands), tuple(_stored(y, target) for y in node.outputs), graphs, b.origin)
            )
            new.update(zip(node.outputs, b.nodes[-1].outputs))
            continue
        b.node = replace(node, inputs=tuple(operands), outputs=(_stored(node.output, target),))
        shape = b.node.output.shape
        made: Value | list[Value] = operands
        if max(value.rank for value in (*node.inputs, node.output)) > spec.MAX_RANK:
            made = ranks.in_steps(b, node, operands)
        if isinstance(made, list):
            results = (table[node.op](b, node, *made) for table in tables if node.op in table)
            made = next(filter(None, results), None) or b.same(*made)
        new[node.output] = b.reshape(made, shape)
    result = b.graph(inputs, [new.get(value) or _stored(value, target) for value in graph.outputs])
    for node in result.nodes:
        _check(node, target)
    return result


def refusal(node: Node, target: Target) -> str | None:
    inputs = [value for value in dict.fromkeys(node.inputs) if value.data is None]
    try:
        legalize(Graph(inputs, [node], list(node.outputs)), target)
    except Unsupported as error:
        return str(error)
    return None
