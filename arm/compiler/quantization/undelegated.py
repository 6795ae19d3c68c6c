"""Quantization without delegation: the CPU's float kernels, over weights and activations that have been int8."""

import torch

from arm.base.target import Target
from arm.compiler.quantization.calibrate import calibrate
from arm.compiler.quantization.formats import Format, is_float
from arm.ir.builder import Builder
from arm.ir.graph import Node, Value
from arm.ir.interpreter import Calls
from arm.ir.passes import rebuild, silent
from arm.ir.program import Program

aten = torch.ops.aten
# Among each operator's operands: the activation and the weights. Then the weights' axis of output channels.
_LAYERS = {aten.convolution.default: (0, 1, 0), aten.mm.default: (0, 1, 1), aten.addmm.default: (1, 2, 1)}


def _is_layer(node: Node) -> bool:
    places = _LAYERS.get(node.attrs.target) if node.op == "call" else None
    if places is None or node.origin.in_float or not is_float(node.output):
        return False
    return node.inputs[places[0]].data is None and node.inputs[places[1]].data is not None


def _stored_weights(b: Builder, constant: Value, axis: int, reason: str) -> Value:
    import torch.ao.quantization.fx._decomposed

    weights = constant.data
    assert weights is not None
    peaks = weights.abs().amax([other for other in range(weights.dim()) if other != axis], keepdim=True)
    scales = torch.where(peaks > 0, peaks / 127, 1.0)
    integers = (weights / scales).round().to(torch.int8).contiguous()
    operands = [Value.constant(x) for x in (integers, scales.flatten().double(), torch.zeros(scales.numel()).long())]
    dequantize = torch.ops.quantized_decomposed.dequantize_per_channel.default
    return b.call(dequantize, operands, Value(constant.shape, constant.dtype), reason, axis, -127, 127, torch.int8)


def quantize_cpu_layers(program: Program, samples: Calls, target: Target) -> Program:
    observers, rounded = calibrate(program, samples, set(), silent), set[Value]()

    def through_int8(b: Builder, x: Value, observed: Value) -> Value:
        if x not in rounded:
            quant = Format.covering(observers[observed].best_range(255), torch.int8).quant
            rounded.add(x := b.dequantize(b.quantize(x, torch.int8, quant)))
        return x

    def rewrite(b: Builder, node: Node, *given: Value) -> Value | None:
        if not _is_layer(node):
            return None
        (x, w, axis), inputs = _LAYERS[node.attrs.target], list(given)
        inputs[x] = through_int8(b, inputs[x], node.inputs[x])
        inputs[w] = _stored_weights(b, inputs[w], axis, node.reason)
        return through_int8(b, b.append(node.over(*inputs)), node.output)

    return program.mapped(lambda graph: rebuild(graph, Builder(target, simplify=False), rewrite))
