"""Expressions of elementwise operators: one layer for each, as a table of bytes or a program for the stack machine."""

from typing import Any

import torch

from arm.compiler.backends.cortex_m.layers import Layer, Selection, in_order
from arm.compiler.backends.cortex_m.scaling import Scaling
from arm.formats.cortex_m_payload import MAX_INPUTS, MAX_RANK, Op
from arm.ir import builtin
from arm.ir.builder import producer
from arm.ir.graph import INT48, Node, Value
from arm.ir.shapes import unsigned_ends

BLOCK_BYTES = 512

_PLAIN = {
    **{name: name.upper() for name in ("abs", "clz", "add", "sub", "equal", "greater", "greater_equal", "select")},
    **{f"{kind}_{name}": name.upper() for kind in ("bitwise", "logical") for name in ("and", "or", "xor")},
    **{"intdiv": "DIV", "minimum": "MIN", "maximum": "MAX"},
}
_OTHERS = {"arithmetic_right_shift", "logical_left_shift", "logical_right_shift", "bitwise_not", "logical_not"}
_OTHERS |= {"cast", "clamp", "mul", "negate", "table"}

Instruction = tuple[int, ...]


def is_elementwise(node: Node) -> bool:
    if node.op == "rescale":
        return node.inputs[0].dtype != INT48 and Scaling.of(node).is_simple
    return node.op in _PLAIN or node.op in _OTHERS


def fill(output: Value, value: int) -> Layer:
    return _program_layer(output, [], [(Op["CONSTANT"], value)])


def select_expression(selection: Selection, root: Node, taken: set[Node]) -> list[Layer]:
    """Takes in as many of the nodes before `root` as it can, but for those that are `taken` by a quicker kernel."""
    nodes = {root.output: root}
    pending = list(root.inputs)
    for value in pending:
        sole = selection.sole_producer(value)
        node = sole or _extension(value)
        if value in nodes or not node or node in taken or not is_elementwise(node) or value.shape != root.output.shape:
            continue
        grown = nodes | {value: node}
        if len(_leaves(grown)) + sum(node.op == "table" for node in grown.values()) <= MAX_INPUTS and len(grown) < 64:
            nodes = grown
            pending += node.inputs if sole else ()
    return _as_table(root.output, nodes) or _as_program(root.output, nodes)


def _extension(value: Value) -> Node | None:
    """Each reader can extend a narrow value again, which is cheaper than the memory to keep the wide one."""
    node = producer(value, "cast", "rescale")
    return node if node and node.inputs[0].dtype.itemsize < value.dtype.itemsize else None


def _scalar(value: Value) -> int | None:
    if value.data is None:
        return None
    flat = value.data.flatten().long()
    return int(flat[0]) if bool((flat == flat[0]).all()) else None


def _leaves(nodes: dict[Value, Node]) -> list[Value]:
    operands = dict.fromkeys(value for node in nodes.values() for value in node.inputs)
    return [value for value in operands if value not in nodes and _scalar(value) is None]


def _as_table(output: Value, nodes: dict[Value, Node]) -> list[Layer] | None:
    leaves = _leaves(nodes)
    if len(leaves) != 1 or not leaves[0].nbytes == output.nbytes == output.numel == leaves[0].numel:
        return None
    if any(node.op == "intdiv" for node in nodes.values()):  # A byte that never occurs could divide by zero.
        return None
    every_byte = torch.arange(256).to(leaves[0].dtype)
    known = {leaves[0]: every_byte}

    def evaluate(value: Value) -> torch.Tensor:
        if value not in known and value in nodes:
            known[value] = builtin.KERNELS[nodes[value].op](nodes[value], *map(evaluate, nodes[value].inputs))
        return known[value] if value in known else torch.full((256,), _scalar(value) or 0, dtype=value.dtype)

    table = evaluate(output).to(torch.uint8)
    return [Layer("table", output, [leaves[0], Value.constant(table)], leads={0: 0})]


def _as_program(output: Value, nodes: dict[Value, Node]) -> list[Layer]:
    inputs = _leaves(nodes)
    program: list[Instruction] = []

    def push(value: Value) -> None:
        if value not in nodes:
            load = (Op["LOAD"], inputs.index(value)) if value in inputs else (Op["CONSTANT"], _scalar(value) or 0)
            program.append(load)
            return
        node = nodes[value]
        for index, operand in enumerate(node.inputs):
            program.append((Op["DUPLICATE"],)) if index and operand is node.inputs[index - 1] else push(operand)
        if node.op == "table":
            table = node.attrs.table
            if node not in tables:
                tables[node] = len(inputs)
                inputs.append(Value.constant(table))
            program.append((Op["LOOK_UP_8" if table.dtype == torch.int8 else "LOOK_UP_16"], tables[node]))
        else:
            program.extend((Op[name], *arguments) for name, *arguments in _instructions(node))

    tables: dict[Node, int] = {}
    push(output)
    return [_program_layer(output, inputs, program)]


def _instructions(node: Node) -> list[tuple[Any, ...]]:
    """What follows the node's operands on the stack. Every value there is extended to int32 by its type."""
    attrs, source, dtype = node.attrs, node.inputs[0].dtype, node.output.dtype
    bits = 8 * dtype.itemsize
    wrap = [("WRAP", 32 - bits)] if bits < 32 else []
    match node.op:
        case "mul":
            return [("MUL", attrs.shift)]
        case "arithmetic_right_shift":
            return [("SHIFT_RIGHT", attrs.round)]
        case "logical_left_shift":
            return [("SHIFT_LEFT",), *wrap]
        case "logical_right_shift":
            return [("SHIFT_RIGHT_LOGICAL", (1 << bits) - 1), *wrap]
        case "bitwise_not" | "logical_not":
            return [("AFFINE", -1, 1 if dtype == torch.bool else -1)]
        case "clamp":
            return [("CLAMP", attrs.min, attrs.max)]
        case "negate":
            offset, limits = attrs.input_zp + attrs.output_zp, torch.iinfo(dtype)
            return [("AFFINE", -1, offset), ("CLAMP", limits.min, limits.max)]
        case "cast" if dtype == torch.bool:
            return [("CONSTANT", 0), ("EQUAL",), ("AFFINE", -1, 1)]
        case "cast":
            return wrap if dtype.itemsize < source.itemsize else []
        case "rescale":
            scaling, (from_unsigned, to_unsigned) = Scaling.of(node), unsigned_ends(node)
            return [
                *([("CONSTANT", (1 << 8 * source.itemsize) - 1), ("AND",)] * (from_unsigned and source.is_signed)),
                *_scale(scaling),
                *([("CLAMP", scaling.low, scaling.high)] * (bits < 32)),
                *(wrap * (to_unsigned and dtype.is_signed)),
            ]
    return [(_PLAIN[node.op],)]


def _scale(scaling: Scaling) -> list[tuple[Any, ...]]:
    (multiplier,), (shift,) = scaling.multiplier, scaling.shift
    factor, fraction = divmod(multiplier, 1 << shift)
    if fraction:
        return [("SCALE", scaling.input_zp, multiplier, shift, scaling.output_zp)]
    offset = scaling.output_zp - factor * scaling.input_zp
    return [] if (factor, offset) == (1, 0) else [("AFFINE", factor, offset)]


def _program_layer(output: Value, inputs: list[Value], program: list[Instruction]) -> Layer:
    loaded = sorted({arguments[0] for op, *arguments in program if op == Op["LOAD"]})
    # Neighbouring axes are merged where the same inputs are broadcast along both. The innermost comes first.
    lengths: list[int] = []
    broadcast: list[set[int]] = []
    for axis in reversed([axis for axis in range(output.rank) if output.shape[axis] > 1]):
        repeated = {index for index in loaded if inputs[index].shape[axis] == 1}
        if broadcast[-1:] == [repeated]:
            lengths[-1] *= output.shape[axis]
        else:
            lengths, broadcast = [*lengths, output.shape[axis]], [*broadcast, repeated]
    parameters = [max(len(lengths), 1), *[*lengths, *[1] * MAX_RANK][:MAX_RANK]]
    depth = deepest = 0
    for op, *arguments in program:
        if op == Op["LOAD"]:
            arguments.append(sum(1 << axis for axis, repeated in enumerate(broadcast) if arguments[0] in repeated))
        parameters += [op, *arguments, 0, 0, 0, 0][:5]
        depth += (op <= Op["DUPLICATE"]) - (op >= Op["ADD"]) - (op == Op["SELECT"])
        deepest = max(deepest, depth)
    leads = {index: in_order(output, inputs[index]) for index in loaded if inputs[index].numel == output.numel}
    return Layer("elementwise", output, inputs, parameters, deepest * BLOCK_BYTES, leads)
