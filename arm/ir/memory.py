"""Tensors as a runtime holds them: elements in a dim order, and quantized as its kernels round."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from arm.ir.attributes import Limits
from arm.ir.graph import Graph, Node, Quant, Value


def dim_order(value: Value) -> tuple[int, ...]:
    return tuple(value.dim_order or range(value.rank))


def is_contiguous(value: Value) -> bool:
    """Whether it lies in memory as a row-major tensor does. The place of an axis of size 1 makes no difference."""
    axes = [axis for axis in dim_order(value) if value.shape[axis] != 1]
    return axes == sorted(axes)


def to_memory(tensor: Tensor, value: Value) -> Tensor:
    """The elements of a tensor of `value`'s shape, flat and in its dim order."""
    flat = tensor.detach().permute(dim_order(value)).reshape(-1)
    return flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)


def from_memory(elements: Tensor, value: Value) -> Tensor:
    """The reverse of `to_memory`."""
    order = dim_order(value)
    stored = elements.reshape([value.shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(value.rank)])


def run_on_memory(
    run: Callable[[list[Tensor]], Sequence[Tensor]],
    tensors: Sequence[Tensor],
    graph: Graph | None,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
) -> list[Tensor]:
    """Calls a delegate on the memory of `tensors`, in the shapes of its graph if it has one, and reads its results."""
    stored = [Value(tuple(value.shape[axis] for axis in dim_order(value)), value.dtype) for value in inputs]
    operands = zip(tensors, inputs, graph.inputs if graph else stored, strict=True)
    results = run([to_memory(tensor, value).view(seen.dtype).reshape(seen.shape) for tensor, value, seen in operands])
    flat = (to_memory(result, Value(tuple(result.shape), result.dtype)) for result in results)
    return [from_memory(result.view(value.dtype), value) for result, value in zip(flat, outputs, strict=True)]


def quantized(x: Tensor, quant: Quant, dtype: torch.dtype) -> Tensor:
    """To the nearest integer exactly, as the compiler does it for constants."""
    limits = torch.iinfo(dtype)
    integers = (x.double() / quant.scale).nan_to_num(0.0).round() + quant.zero_point
    return integers.clamp(limits.min, limits.max).to(dtype)


def dequantized(x: Tensor, quant: Quant) -> Tensor:
    scale = quant.of_elements(x.shape) if quant.axes else quant.scale * quant.scales[0]
    return (x.float() - quant.zero_point) * scale


def encoded(x: Tensor, value: Value) -> Tensor:
    """A tensor in the type of `value`. Floats are quantized as the runtimes round them: by a float32 reciprocal."""
    if value.quant and x.is_floating_point():
        inverse = 1 / torch.tensor(value.quant.scale, dtype=torch.float32)
        return quantized(x.float() * inverse, Quant(1.0, value.quant.zero_point), value.dtype)
    return x.to(value.dtype)


def decoded(x: Tensor, value: Value) -> Tensor:
    return dequantized(x, value.quant) if value.quant else x


def quantize_arguments(node: Node[Limits]) -> tuple[float, int, int, int, torch.dtype]:
    """The scale, zero point, least and greatest integer, and integer type of a quantize or dequantize node."""
    integer = node.output if node.op == "quantize" else node.inputs[0]
    assert integer.quant
    low, high = node.attrs.limits or (torch.iinfo(integer.dtype).min, torch.iinfo(integer.dtype).max)
    return float(integer.quant.scale), int(integer.quant.zero_point), low, high, integer.dtype
