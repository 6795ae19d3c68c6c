"""Quantization without delegation: the CPU's float kernels, over weights and activations that have been int8."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from arm.compiler.quantization.calibrate import Sample, calibrate
from arm.compiler.quantization.formats import Format, is_float
from arm.ir.graph import Graph, InputRef, Node, Value

aten = torch.ops.aten
# Among each operator's operands: the activation and the weights. Then the weights' axis of output channels.
_LAYERS = {aten.convolution.default: (0, 1, 0), aten.mm.default: (0, 1, 1), aten.addmm.default: (1, 2, 1)}


def _is_layer(node: Node) -> bool:
    places = _LAYERS.get(node.attrs["target"]) if node.op == "call" else None
    if places is None or node.origin.in_float or not is_float(node.output):
        return False
    return node.inputs[places[0]].data is None and node.inputs[places[1]].data is not None


def _stored_weights(layer: Node, weights: Tensor, axis: int) -> Node:
    import torch.ao.quantization.fx._decomposed

    peaks = weights.abs().amax([other for other in range(weights.dim()) if other != axis], keepdim=True)
    scales = torch.where(peaks > 0, peaks / 127, 1.0)
    steps = (weights / scales).round().to(torch.int8).contiguous()
    operands = (steps, scales.flatten().double(), torch.zeros(scales.numel(), dtype=torch.int64))
    attrs = layer.attrs | {
        "target": torch.ops.quantized_decomposed.dequantize_per_channel.default,
        "args": (*map(InputRef, range(3)), axis, -127, 127, torch.int8),
        "kwargs": {},
    }
    output = Value(tuple(weights.shape), weights.dtype)
    return Node("call", tuple(map(Value.constant, operands)), (output,), attrs, layer.origin)


def with_quantized_layers(graph: Graph, traced: Graph, states: Sequence[Tensor], samples: Iterable[Sample]) -> Graph:
    """`graph` has the calls of `traced`, which is the one that takes real samples."""
    layers = {node.origin.index: node for node in traced.nodes if _is_layer(node)}
    if not layers:
        return graph
    observers = calibrate(traced, states, samples, set())
    nodes: list[Node] = []
    new: dict[Value, Value] = {}
    rounded: set[Value] = set()

    def through_int8(x: Value, observed: Value, layer: Node) -> Value:
        if x in rounded:
            return x
        quant = Format.covering(observers[observed].best_range(255), torch.int8).quant
        nodes.append(Node("quantize", (x,), (Value(x.shape, torch.int8, quant),), origin=layer.origin))
        nodes.append(Node("dequantize", nodes[-1].outputs, (Value(x.shape, x.dtype),), origin=layer.origin))
        rounded.add(nodes[-1].output)
        return nodes[-1].output

    for node in graph.nodes:
        inputs, layer = [new.get(value, value) for value in node.inputs], layers.get(node.origin.index)
        if layer is None or node.op != "call":
            nodes.append(replace(node, inputs=tuple(inputs)))
            continue
        x, w, axis = _LAYERS[node.attrs["target"]]
        inputs[x] = through_int8(inputs[x], layer.inputs[x], node)
        nodes.append(_stored_weights(node, inputs[w].data, axis))  # type: ignore[arg-type]
        inputs[w] = nodes[-1].output
        nodes.append(replace(node, inputs=tuple(inputs)))
        new[node.output] = through_int8(node.output, layer.output, node)
    return Graph(graph.inputs, nodes, [new.get(value, value) for value in graph.outputs])
