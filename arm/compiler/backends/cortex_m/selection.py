"""Chooses the kernels for a graph.

Nodes are visited from the last to the first, and get kernels only if a later layer reads their result. So a rule fuses
the nodes before it simply by reading their inputs instead.
"""

import math
from collections.abc import Callable

import numpy as np
import torch

from arm.base.errors import Unsupported
from arm.compiler.backends.cortex_m import convolution
from arm.compiler.backends.cortex_m.elementwise import BLOCK_BYTES, is_elementwise, select_expression
from arm.compiler.backends.cortex_m.layers import Layer, Selection
from arm.compiler.backends.cortex_m.movement import Strided, copy, select_move
from arm.compiler.backends.cortex_m.scaling import Scaling, select_rescale
from arm.ir.builder import producer
from arm.ir.graph import Graph, Node, Value
from arm.ir.shapes import unsigned_ends

_SUM, _MINIMUM, _MAXIMUM, _ARGMAX = range(4)
_REDUCTIONS = {
    "reduce_sum": (_SUM, 0),
    **dict.fromkeys(("reduce_min", "reduce_all"), (_MINIMUM, (1 << 31) - 1)),
    **dict.fromkeys(("reduce_max", "reduce_any"), (_MAXIMUM, -(1 << 31))),
    "argmax": (_ARGMAX, 0),
}
_MOVES = ["concat", "gather", "identity", "pad", "reshape", "reverse", "scatter", "slice", "tile", "transpose"]


def select_kernels(graph: Graph, selection: Selection) -> tuple[list[Layer], list[Value]]:
    """The layers in running order, and for each of the graph's outputs a value of its own that they write."""
    fused = {node: match for node in graph.nodes if (match := _match(selection, node))}
    taken, needed, groups = set(fused), set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        source, scaling = fused.get(node, (node, Scaling()))
        if node in fused:
            group = _SUMS[source.op](selection, source, node.output, scaling)
        elif is_elementwise(node):
            group = select_expression(selection, node, taken)
        elif node.op in _RULES:
            group = _RULES[node.op](selection, node)
        else:
            raise Unsupported(f"the Cortex-M delegate has no {node.op.upper()}")
        for layer in group:
            layer.origin = source.origin
        read = [node.output, *(value for layer in group for value in layer.inputs)]
        needed.update(selection.storage(value)[0] for value in read)
        groups.append(group)
    layers = [layer for group in reversed(groups) for layer in group]

    unclaimed, outputs = {layer.output for layer in layers}, []
    for value in graph.outputs:
        owner, _ = selection.storage(value)
        if owner not in unclaimed or owner.nbytes != value.nbytes:
            owner = Value(value.shape, value.dtype)
            layers += copy(Strided.of(owner), Strided.of(value))
        unclaimed.discard(owner)
        outputs.append(owner)
    return layers, outputs


def _match(selection: Selection, last: Node) -> tuple[Node, Scaling] | None:
    """The node with wide results that ends in `last`, and the RESCALE and CLAMP that narrow them."""
    if last.op in _SUMS and last.op != "add":
        return last, Scaling()
    rescale = selection.sole_producer(last.inputs[0], "rescale") if last.op == "clamp" else last
    if not rescale or rescale.op != "rescale" or not (node := selection.sole_producer(rescale.inputs[0], *_SUMS)):
        return None
    scaling = Scaling.of(rescale) if rescale is last else Scaling.of(rescale).clamped(last)
    if node.op == "resize" and node.attrs.mode != "bilinear":
        return None
    return (node, scaling) if node.op != "add" or _select_add(selection, node, last.output, scaling) else None


def _as_int32(value: Value) -> tuple[Value, Scaling] | None:
    """The narrow signed value that an int32 one is made from, and how."""
    node = producer(value, "cast", "rescale")
    if not node or node.inputs[0].dtype not in (torch.int8, torch.int16) or not is_elementwise(node):
        return None
    if node.op == "cast":
        return node.inputs[0], Scaling((1 << 30,), (30,))
    return None if unsigned_ends(node)[0] else (node.inputs[0], Scaling.of(node))


def _select_add(selection: Selection, node: Node, output: Value, scaling: Scaling) -> list[Layer]:
    """No layers unless it is a sum of int8 tensors that add.cc can do."""
    inputs, parameters, bound = [], [], 0
    for value in node.inputs:
        if not (narrow := _as_int32(value)):
            return []
        x, term = narrow
        (multiplier,), (shift,) = term.multiplier, term.shift
        if x.dtype != torch.int8 or x.shape != output.shape or not 9 <= shift <= 32:
            return []
        inputs.append(x)
        parameters += [1 << (32 - shift), -term.input_zp << (32 - shift), multiplier]
        bound += (255 * multiplier >> shift) + 1
    scales = scaling.in_32_bits(np.array([bound])) if output.dtype == torch.int8 and scaling.is_simple else None
    if scales is None:
        return []
    return [Layer("add", output, inputs, [*parameters, *scales[0], *scaling.range], leads={0: 0, 1: 0})]


def _select_resize(selection: Selection, node: Node, output: Value, scaling: Scaling) -> list[Layer]:
    (x,), scale, offset = node.inputs, node.attrs.scale, node.attrs.offset
    axes = [n for i in (0, 1) for n in (x.shape[1 + i], output.shape[1 + i], *scale[2 * i : 2 * i + 2], offset[i])]
    parameters = [x.shape[0], *axes, x.shape[3], node.attrs.mode == "bilinear", *scaling.parameters]
    is_plain = x.dtype == output.dtype == torch.int8 and scaling.is_simple
    scales = scaling.in_32_bits(np.array([128 * scale[0] * scale[2]])) if is_plain else None
    return [Layer("resize", output, [x, scaling.table], [*parameters, *((0, 0, 0) if scales is None else scales[0])])]


def _select_reduction(selection: Selection, node: Node) -> list[Layer]:
    (x,), axis, (kind, initial) = node.inputs, node.attrs.axis, _REDUCTIONS[node.op]
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    while reshape := producer(x, "reshape"):
        (x,) = reshape.inputs
    if kind == _SUM and (narrow := _as_int32(x)) and narrow[1].multiplier == (1 << narrow[1].shift[0],):
        x, initial = narrow[0], -length * narrow[1].input_zp
    return [Layer("reduce", node.output, [x], [kind, outer, length, inner, initial], 2 * BLOCK_BYTES)]


_SUMS: dict[str, Callable[[Selection, Node, Value, Scaling], list[Layer]]] = {
    "add": _select_add,
    "conv2d": convolution.select_conv2d,
    "depthwise_conv2d": convolution.select_depthwise,
    "matmul": convolution.select_matmul,
    "resize": _select_resize,
}
_RULES: dict[str, Callable[[Selection, Node], list[Layer]]] = {
    "avg_pool2d": convolution.select_pool,
    "max_pool2d": convolution.select_pool,
    "rescale": select_rescale,
    **dict.fromkeys(_REDUCTIONS, _select_reduction),
    **dict.fromkeys(_MOVES, select_move),
}
