"""How a layer's activations, weights and bias are observed and quantized."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from arm.base.errors import InputError

_EPS = 2**-16  # The least scale.


@dataclass(frozen=True)
class QuantizationConfig:
    """None leaves that kind of tensor in float. `bias` is a spec or a function of the node; None derives it."""

    input_activation: QuantizationSpec | None
    output_activation: QuantizationSpec | None
    weight: QuantizationSpec | None
    bias: Any
    label: str | None = None


class _PerChannelFakeQuantize(pt2e.FakeQuantize):  # type: ignore[misc]
    """PT2E passes a spec's axis only to a class with such a name, and a transposed convolution's axis is not 0."""


def get_symmetric_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    act_qmin: int = -128,
    act_qmax: int = 127,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    eps: float = _EPS,
) -> QuantizationConfig:
    """int8 activations with a zero point, and symmetric int8 weights."""
    activation = _activation(torch.int8, act_qmin, act_qmax, torch.per_tensor_affine, is_qat, is_dynamic, eps)
    observer = (pt2e.PerChannelMinMaxObserver if is_per_channel else pt2e.MinMaxObserver).with_args(eps=eps)
    if is_qat:  # Weights move as they train, so their range must be able to shrink.
        moving = pt2e.MovingAveragePerChannelMinMaxObserver if is_per_channel else pt2e.MovingAverageMinMaxObserver
        fake = _PerChannelFakeQuantize if is_per_channel else pt2e.FakeQuantize
        observer = fake.with_args(observer=moving, averaging_constant=1, eps=eps)
    scheme, axis = (torch.per_channel_symmetric, 0) if is_per_channel else (torch.per_tensor_symmetric, None)
    weight = QuantizationSpec(torch.int8, observer, weight_qmin, weight_qmax, scheme, axis)
    return QuantizationConfig(activation, activation, weight, None)


def get_symmetric_a8w4_quantization_config(
    is_per_channel: bool = True, is_qat: bool = True, is_dynamic: bool = False
) -> QuantizationConfig:
    return get_symmetric_quantization_config(is_per_channel, is_qat, is_dynamic, weight_qmin=-7, weight_qmax=7)


def get_symmetric_a16w8_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    epsilon: float = 2**-12,
) -> QuantizationConfig:
    activation = _activation(torch.int16, -32767, 32767, torch.per_tensor_symmetric, is_qat, is_dynamic, epsilon)
    base = get_symmetric_quantization_config(is_per_channel, is_qat, weight_qmin=weight_qmin, weight_qmax=weight_qmax)
    return replace(base, input_activation=activation, output_activation=activation)


def get_vgf_snorm_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    eps: float = _EPS,
) -> QuantizationConfig:
    """Activations leave out -128, which Vulkan's SNORM formats do not tell from -127."""
    return get_symmetric_quantization_config(is_per_channel, is_qat, False, -127, 127, weight_qmin, weight_qmax, eps)


def get_uint8_io_quantization_config(
    is_qat: bool = False, is_dynamic: bool = False, eps: float = _EPS
) -> QuantizationConfig:
    """For `set_io`."""
    activation = _activation(torch.uint8, 0, 255, torch.per_tensor_affine, is_qat, is_dynamic, eps)
    return QuantizationConfig(activation, activation, None, None)


def _activation(
    dtype: torch.dtype, low: int, high: int, scheme: torch.qscheme, is_qat: bool, is_dynamic: bool, eps: float
) -> QuantizationSpec:
    if is_dynamic:
        raise InputError("is_dynamic is not supported: TOSA needs each scale at compile time. Calibrate instead.")
    # Clipping outliers pays only where there are few quantized values.
    observer: Any = pt2e.MinMaxObserver if dtype == torch.int16 else pt2e.HistogramObserver
    observer = pt2e.FusedMovingAvgObsFakeQuantize if is_qat else observer
    return QuantizationSpec(dtype, observer.with_args(eps=eps), low, high, scheme)
