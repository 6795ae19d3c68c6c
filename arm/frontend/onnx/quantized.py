"""The operators of a QDQ file, as the calls of a model that PT2E has converted, whose scales the compiler keeps."""

from typing import Any

import torch
from torch import Tensor

from arm.frontend.onnx.entries import Entry, dtype_of, is_constant, require

_OPS = torch.ops.quantized_decomposed


def _spread(each: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, in a shape that broadcasts to x's."""
    if block_size:
        return each.index_select(axis, torch.arange(x.shape[axis]) // block_size)
    return each.reshape(()) if each.numel() == 1 else each.view(-1, *[1] * (x.dim() - 1 - range(x.dim())[axis]))


def _grid(scale: Tensor, zero: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    require(is_constant(scale) and is_constant(zero), "its scale and zero point must not depend on the model's input")
    require(bool((scale.isfinite() & (scale > 0)).all()), "its scale must be positive")
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 2,
    saturate: int = 1,  # For 8-bit floats.
) -> Any:
    zero = torch.zeros(scale.shape, dtype=dtype_of(output_dtype or 2)) if zero is None else zero
    grid = _grid(scale, zero, zero.dtype)
    if scale.numel() == 1 and not is_constant(x):
        return _OPS.quantize_per_tensor(x.float(), scale.item(), zero.item(), *grid)
    scale, zero = (_spread(each, x, axis, block_size) for each in (scale, zero))
    return ((x / scale).round() + zero).clamp(*grid[:2]).to(zero.dtype)


def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    zero = torch.zeros(scale.shape, dtype=x.dtype) if zero is None else zero
    grid, dtype = _grid(scale, zero, x.dtype), dtype_of(output_dtype) if output_dtype else scale.dtype
    if scale.numel() == 1:
        return _OPS.dequantize_per_tensor(x, scale.item(), zero.item(), *grid).to(dtype)
    if is_constant(x) and not block_size:
        return _OPS.dequantize_per_channel(x, scale.float(), zero.long(), range(x.dim())[axis], *grid).to(dtype)
    scale, zero = (_spread(each, x, axis, block_size) for each in (scale, zero))
    return ((x.float() - zero) * scale).to(dtype)


QUANTIZED: dict[str, Entry] = {"DequantizeLinear": _dequantize, "QuantizeLinear": _quantize}
