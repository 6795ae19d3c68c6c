"""The quantize and dequantize calls of a model that PT2E has converted. Their scales are kept."""

from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers quantized_decomposed::*.

from arm.base.errors import Unsupported
from arm.compiler.lowering.rules import Lowering, data_of, rule
from arm.ir.builder import producer
from arm.ir.graph import Quant, Value

_OPS = torch.ops.quantized_decomposed


def _quant(b: Lowering, scale: Value | float, zero_point: Value | int, dtype: torch.dtype) -> Quant:
    if not b.quantized or dtype not in (torch.int8, torch.uint8, torch.int16):
        raise Unsupported(f"the target has no activations quantized to {dtype}")
    step, zero = (data_of(x, "scale").item() if isinstance(x, Value) else x for x in (scale, zero_point))
    if dtype == torch.int16 and zero:
        raise Unsupported("16-bit activations must be symmetric")
    return Quant(float(step), int(zero))


@rule(_OPS.quantize_per_tensor.default, _OPS.quantize_per_tensor.tensor)
def quantize(b: Lowering, x: Value, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Value:
    quant, limits = _quant(b, scale, zero_point, dtype), torch.iinfo(dtype)
    if low > limits.min + 1 or high < limits.max:
        x = b.clamp(x, (low - quant.zero_point) * quant.scale, (high - quant.zero_point) * quant.scale)
    return b.elementwise("to_integer", x, dtype=dtype, quant=quant)


@rule(_OPS.dequantize_per_tensor.default, _OPS.dequantize_per_tensor.tensor)
def dequantize(b: Lowering, x: Value, scale: Any, zero_point: Any, *_: Any) -> Value:
    quant = _quant(b, scale, zero_point, x.dtype)
    if x.dtype == torch.uint8 and (made := producer(x, "to_integer")) and made.attrs.quant == quant:
        # The same grid in int8, which layers work in. Going through uint8 would copy the tensor twice.
        quant = Quant(quant.scale, quant.zero_point - 128)
        x = b.elementwise("to_integer", made.inputs[0], dtype=torch.int8, quant=quant)
    return b.elementwise("from_integer", x, dtype=torch.float32, quant=quant)
