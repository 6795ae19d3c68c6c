"""Tensors as a runtime holds them: a type code, and bytes in a dim order."""

from collections.abc import Sequence

import torch

from arm.base.errors import InputError
from arm.formats.flatbuffer import Table
from arm.ir.graph import Node, Value
from arm.ir.program import Program

DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    9: torch.complex64,
    10: torch.complex128,
    11: torch.bool,
    15: torch.bfloat16,
    23: torch.float8_e5m2,
    24: torch.float8_e4m3fn,
    27: torch.uint16,
    28: torch.uint32,
    29: torch.uint64,
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


def inputs_of(program: Program) -> list[Value]:
    """Those that the caller gives: all but the states."""
    return program.graph.inputs[: len(program.graph.inputs) - len(program.states)]


def outputs_of(program: Program) -> list[Value]:
    return program.graph.outputs[: len(program.graph.outputs) - len(program.states)]


def dim_order(value: Value) -> tuple[int, ...]:
    return tuple(value.dim_order or range(value.rank))


def is_contiguous(value: Value) -> bool:
    """Whether it lies in memory as a row-major tensor does. The place of an axis of size 1 makes no difference."""
    axes = [axis for axis in dim_order(value) if value.shape[axis] != 1]
    return axes == sorted(axes)


def to_memory(tensor: torch.Tensor, value: Value) -> torch.Tensor:
    """The elements of a tensor of `value`'s shape, flat and in its dim order."""
    flat = tensor.detach().permute(dim_order(value)).reshape(-1)
    return flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)


def from_memory(elements: torch.Tensor, value: Value) -> torch.Tensor:
    """The reverse of `to_memory`."""
    order = dim_order(value)
    stored = elements.reshape([value.shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(value.rank)])


def to_bytes(tensor: torch.Tensor, value: Value) -> bytes:
    return to_memory(tensor, value).view(torch.uint8).numpy().tobytes()


def from_bytes(data: bytes, value: Value) -> torch.Tensor:
    if len(data) != value.nbytes:
        raise ValueError(f"{len(data)} bytes for a tensor of {value.nbytes}")
    if not data:
        return torch.empty(value.shape, dtype=value.dtype)
    return from_memory(torch.frombuffer(bytearray(data), dtype=value.dtype), value)


def table_of(value: Value) -> Table:
    """The fields that describe a tensor in a .pte or .bpte file."""
    return {"scalar_type": DTYPE_CODES[value.dtype], "sizes": value.shape, "dim_order": dim_order(value)}


def value_of(table: Table) -> Value:
    shape, order = tuple(table["sizes"]), tuple(table["dim_order"])
    if min(shape, default=0) < 0 or sorted(order) != list(range(len(shape))):
        raise ValueError(f"a tensor has sizes {shape} and dim order {order}")
    return Value(shape, DTYPES[table["scalar_type"]], dim_order=None if order == tuple(sorted(order)) else order)


def check_types(tensors: Sequence[torch.Tensor], values: Sequence[Value], subject: str) -> None:
    given, wanted = (
        ", ".join(f"{str(item.dtype).removeprefix('torch.')}{list(item.shape)}" for item in items) or "no tensor"
        for items in (tensors, values)
    )
    if given != wanted:
        raise InputError(f"{subject} has {given}, where the program has {wanted}.")


def quantize_arguments(node: Node) -> tuple[float, int, int, int, torch.dtype]:
    """The scale, zero point, least and greatest integer, and integer type of a quantize or dequantize node."""
    integer = node.output if node.op == "quantize" else node.inputs[0]
    assert integer.quant
    limits = torch.iinfo(integer.dtype)
    low, high = node.attrs.get("min", limits.min), node.attrs.get("max", limits.max)
    return float(integer.quant.scale), int(integer.quant.zero_point), low, high, integer.dtype
