"""Tells IR that is invalid, which is a bug, from valid IR that TOSA cannot express, which is a limit."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from arm.base.errors import Unsupported
from arm.ir.attributes import Trips
from arm.ir.graph import Graph, Node, Shape, Value, dtype_name
from arm.ir.operators import MAX_BYTES, MAX_RANK, MAX_TENSOR_LIST, MOVES, OPERATORS, TYPE_NAMES
from arm.ir.program import Program
from arm.ir.shapes import UNSIGNED, InvalidIR, limit, need


def verify(ir: Graph | Program) -> None:
    """Raises InvalidIR for an undefined value, a wrong shape or a wrong attribute, at any stage."""
    if isinstance(ir, Program):
        for name, state in ir.states.items():
            wanted = _types([Value.constant(state.initial)])
            need(all(_types([value]) == wanted for value in ir.values_of(name)), f"the state {name} changes its type")
        ir = ir.union()
    defined = set(ir.inputs)
    for node in ir.nodes:
        where = f"{node.op.upper()} at {node.origin.source or '?'}"
        need(all(v in defined or v.data is not None for v in node.inputs), f"{where} reads an undefined value")
        need(all(v.node is node and v not in defined for v in node.outputs), f"{where} does not own its results")
        defined.update(node.outputs)
        try:
            with suppress(Unsupported):
                _check_node(node)
        except InvalidIR as fault:
            raise InvalidIR(f"{where} {fault}") from None
        for graph in node.attrs.graphs():
            verify(graph)
    need(all(value in defined or value.data is not None for value in ir.outputs), "an output is undefined")
    _check_loops([node for node in ir.nodes if isinstance(node.attrs, Trips)])


def check_tosa(node: Node) -> None:
    """Raises Unsupported if TOSA has no such node."""
    values = (*node.inputs, *node.outputs)
    try:
        _check_node(node)
        rank = max(value.rank for value in values)
        limit(rank <= MAX_RANK, f"takes at most {MAX_RANK} dimensions, not {rank}")
        limit(all(value.nbytes <= MAX_BYTES for value in values), "takes no tensor of 2 GiB or more")
        limit(len(node.inputs) <= MAX_TENSOR_LIST, f"takes at most {MAX_TENSOR_LIST} tensors")
        if not node.attrs.graphs():
            _check_types(node)
    except Unsupported as error:
        raise Unsupported(f"TOSA's {node.op.upper()} {error}") from None
    for inner in (inner for graph in node.attrs.graphs() for inner in graph.nodes):
        check_tosa(inner)


def _types(values: Sequence[Value]) -> list[tuple[Shape, torch.dtype]]:
    return [(tuple(value.shape), value.dtype) for value in values]


def _check_node(node: Node) -> None:
    need(node.op in OPERATORS, "does not exist")
    operator = OPERATORS[node.op]
    need(type(node.attrs) is operator.attributes, f"needs the attributes {operator.attributes.__name__}")
    limit(all(value.numel for value in (*node.inputs, *node.outputs)), "takes no empty tensor")
    if node.attrs.graphs():
        _check_control_flow(node)
    elif operator.shape:
        shape = tuple(operator.shape(node, *(value.shape for value in node.inputs)))
        for value in node.outputs:
            need(tuple(value.shape) == shape, f"gives the shape {shape}, not {value.shape}")


def _check_types(node: Node) -> None:
    forms, values = OPERATORS[node.op].types, (*node.inputs, *node.outputs)
    signless = node.op == "rescale" or forms is MOVES
    dtypes = [UNSIGNED.get(value.dtype, value.dtype) if signless else value.dtype for value in values]
    names = [TYPE_NAMES.get(dtype, dtype_name(dtype)) for dtype in dtypes]
    if node.op == "concat" and len(set(names)) == 1:
        names = names[:2]
    limit(" ".join(names) in forms, f"has no form ({', '.join(names[: -len(node.outputs)])}) -> {names[-1]}")
    for name, zero_point in vars(node.attrs).items():
        if name.endswith("_zp") and node.op != "rescale":
            fits = -128 <= zero_point <= 127 if names[0] == "int8" else not zero_point
            need(fits, f"{node.op.upper()} takes no {name} of {zero_point}")


def _check_loops(ends: Sequence[Node[Trips]]) -> None:
    need([node.op for node in ends] == ["loop_begin", "loop_end"] * (len(ends) // 2), "a loop lacks one of its ends")
    for begin, end in zip(ends[::2], ends[1::2]):
        count, carried = begin.attrs.count, begin.attrs.carried
        first, *others = (_types(side[:carried]) for node in (begin, end) for side in (node.inputs, node.outputs))
        need(begin.attrs == end.attrs and all(each == first for each in others), "a loop changes what it carries")
        for wholes, parts in ((begin.inputs, begin.outputs), (end.outputs, end.inputs)):
            for whole, part in zip(wholes[carried:], parts[carried:], strict=True):
                need((whole.numel, whole.dtype) == (count * part.numel, part.dtype), "a loop's parts are not its whole")


def _check_control_flow(node: Node) -> None:
    if node.op == "cond_if":
        (condition, *operands), bodies = node.inputs, node.attrs.graphs()
    else:
        (condition,), operands, bodies = node.attrs.cond_graph.outputs, list(node.inputs), [node.attrs.body_graph]
        need(_types(operands) == _types(node.outputs), "must give the types that it takes")
    need(condition.dtype == torch.bool and condition.numel == 1, "needs one bool as its condition")
    need(all(_types(each.inputs) == _types(operands) for each in node.attrs.graphs()), "has a graph with other inputs")
    need(all(_types(graph.outputs) == _types(node.outputs) for graph in bodies), "has a graph with other outputs")
