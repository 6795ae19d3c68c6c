"""Convolutions, pools and resizes. TFLite's images have their channels last, and it pads the far side more."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.frontend.tflite.graph import limited
from arm.frontend.tflite.running import ACTIVATIONS, Call, dequantized, quantized
from arm.ir.graph import Quant

MEDIAPIPE_TRANSPOSE_CONV = "Convolution2DTransposeBias"
_SAME = 0


def padded(x: Tensor, amounts: Sequence[int], value: float = 0) -> Tensor:
    """`amounts` has what goes before and after each of the last axes, in their order."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    limited([size + sum(pair) for size, pair in zip(x.shape, [(0, 0)] * (x.dim() - len(pairs)) + pairs, strict=True)])
    return F.pad(x, [amount for pair in reversed(pairs) for amount in pair], value=value) if any(amounts) else x


def _option(call: Call, pattern: str, rank: int = 2) -> list[int]:
    sizes = [getattr(call, pattern.format(axis)) for axis in "DHW"[-rank:]]
    if min(sizes) < 1:
        raise ValueError(f"its {pattern.format('')} is {sizes}")
    return sizes


def _margins(call: Call, sizes: Sequence[int], extents: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The padding of both sides together. The near side has half of it, rounded down."""
    needed = (max(0, extent - 1 - (size - 1) % stride) for size, extent, stride in zip(sizes, extents, strides))
    margins = [margin * (call.padding == _SAME) for margin in needed]
    limited([size + margin for size, margin in zip(sizes, margins)])
    return margins


def convolution(call: Call, weight: Tensor) -> Tensor:
    """The weights are in PyTorch's order."""
    x, rank = call[0].movedim(-1, 1), weight.dim() - 2
    strides, gaps = _option(call, "stride{}", rank), _option(call, "dilation{}Factor", rank)
    margins = _margins(call, x.shape[2:], [(k - 1) * gap + 1 for k, gap in zip(weight.shape[2:], gaps)], strides)
    limited([len(x), len(weight), *(size // stride for size, stride in zip(x.shape[2:], strides))])
    x, near = padded(x, [n for margin in margins for n in (0, margin % 2)]), [margin // 2 for margin in margins]
    groups = x.shape[1] // weight.shape[1]
    return torch.convolution(x, weight, call.offsets(2), strides, near, gaps, False, [0] * rank, groups).movedim(1, -1)


def transposed_convolution(call: Call, x: Tensor, bias: Tensor | None, sizes: Sequence[int] | None) -> Tensor:
    weight, strides = call[1].movedim(-1, 0), _option(call, "stride{}")
    kernel = weight.shape[2:]
    whole = [(size - 1) * stride + k for size, stride, k in zip(x.shape[1:3], strides, kernel)]
    limited([len(x), weight.shape[1], *whole])
    if sizes is None:  # MediaPipe's operator works them out.
        margins = _margins(call, x.shape[1:3], kernel, strides)
        sizes = [size - margin for size, margin in zip(whole, margins)]
    else:
        margins = _margins(call, sizes, kernel, strides)
    near = [margin // 2 for margin in margins]
    more = [max(0, size - (full - 2 * cut)) for size, full, cut in zip(sizes, whole, near)]
    return _cropped(F.conv_transpose2d(x.movedim(-1, 1), weight, bias, strides, near, more), (0, 0), sizes)


def _cropped(x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """And with its channels last again."""
    for axis, (start, size) in enumerate(zip(starts, sizes), 2):
        x = x if x.shape[axis] == size else x.narrow(axis, start, size)
    return x.movedim(1, -1)


def pool(call: Call, x: Tensor, function: Callable[..., Tensor], **options: Any) -> Tensor:
    """`ceil_mode` gives the far side its extra padding. With a stride of 1, both get it and a window is dropped."""
    strides, kernel = _option(call, "stride{}"), [call.filterHeight, call.filterWidth]
    margins = _margins(call, x.shape[1:3], kernel, strides)
    counts = [(size + m - k) // stride + 1 for size, m, k, stride in zip(x.shape[1:3], margins, kernel, strides)]
    dropped = [margin % 2 * (stride == 1) for margin, stride in zip(margins, strides)]
    near = [margin // 2 + extra for margin, extra in zip(margins, dropped)]
    rounds_up = any(margin % 2 and stride > 1 for margin, stride in zip(margins, strides))
    return _cropped(function(x.movedim(-1, 1), kernel, strides, near, ceil_mode=rounds_up, **options), dropped, counts)


def average_pool(call: Call) -> Tensor:
    """LiteRT averages the integers themselves, and rounds halves away from 0. A slightly smaller step does that."""
    (source, *_), (result,) = call.op.inputs, call.op.outputs
    average = partial(pool, call, function=F.avg_pool2d, count_include_pad=False)
    activation: Callable[[Tensor], Tensor] = ACTIVATIONS[call.fusedActivationFunction]
    if not (source and source.quant):
        return activation(average(call[0]))
    y = quantized(average(dequantized(call.stored(0), Quant(1.0))), Quant(1 - 2.0**-23), source.dtype)
    return activation(dequantized(y, result.quant or source.quant))


def _resize_operands(call: Call) -> tuple[Tensor, list[int]]:
    x, sizes = call[0].movedim(-1, 1), call.numbers(1)
    for size, count in zip(x.shape[2:], sizes, strict=True):
        limited([size, count])  # Lowering makes a matrix for each axis.
    limited([*x.shape[:2], *sizes])
    return x, sizes


def resize_bilinear(call: Call) -> Tensor:
    x, sizes = _resize_operands(call)
    if call.alignCorners or call.halfPixelCenters:
        y: Tensor = F.interpolate(x, sizes, mode="bilinear", align_corners=bool(call.alignCorners))
        return y.movedim(1, -1)
    # TensorFlow 1 reads at i * size / count, which is to align the corners of images that are one pixel larger.
    for axis in (2, 3):
        x = torch.cat([x, x.narrow(axis, -1, 1)], axis)
    return _cropped(F.interpolate(x, [size + 1 for size in sizes], mode="bilinear", align_corners=True), (0, 0), sizes)


def resize_nearest(call: Call) -> Tensor:
    x, sizes = _resize_operands(call)
    if not call.alignCorners:
        y: Tensor = F.interpolate(x, sizes, mode="nearest-exact" if call.halfPixelCenters else "nearest")
        return y.movedim(1, -1)
    for axis, (size, count) in enumerate(zip(x.shape[2:], sizes), 2):
        places = (torch.arange(count) + call.halfPixelCenters / 2) * ((size - 1) / (count - 1) if count > 1 else size)
        x = x.index_select(axis, (places + 0.5).long().clamp(max=size - 1))
    return x.movedim(1, -1)
