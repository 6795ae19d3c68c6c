"""Tensors as a runtime holds them: a type code, and bytes in a dim order."""

import torch

from arm.formats.flatbuffer import Table
from arm.ir.graph import Value
from arm.ir.memory import dim_order, from_memory, to_memory

_SIGNED = {1: torch.int8, 2: torch.int16, 3: torch.int32, 4: torch.int64}
_UNSIGNED = {0: torch.uint8, 11: torch.bool, 27: torch.uint16, 28: torch.uint32, 29: torch.uint64}
_FLOATS = {5: torch.float16, 6: torch.float32, 7: torch.float64, 15: torch.bfloat16}
_FLOATS |= {9: torch.complex64, 10: torch.complex128, 23: torch.float8_e5m2, 24: torch.float8_e4m3fn}
DTYPES = _SIGNED | _UNSIGNED | _FLOATS  # By ExecuTorch's ScalarType.
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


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
