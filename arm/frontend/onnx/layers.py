"""ONNX's products, norms, softmaxes and transforms."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.frontend.onnx.entries import Entry, Ints, is_constant, require


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    /,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, weight, c = a.T if transA else a, b if transB else b.T, c if c is None or beta == 1 else c * beta
    if alpha == 1 and (c is None or c.shape == weight.shape[:1]):
        return F.linear(a, weight, c).to(a.dtype)
    y = F.linear(a, weight) * alpha
    return (y if c is None else y + c).to(a.dtype)


def _batch_norm(
    x: Tensor, /, *rest: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0
) -> Tensor:
    require(not training_mode, "it is in training mode. Export the model in eval mode")
    scale, bias, mean, variance = (each.to(x.dtype) for each in rest)
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Any:
    require(stash_type == 1, "its stash_type must be float32")
    shape, axes = x.shape[axis:], list(range(x.dim()))[axis:]
    if all(each is None or each.shape == shape for each in (scale, bias)):
        y = F.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias)
    if outputs == 1:
        return y
    return y, x.float().mean(axes, True), (x.float().var(axes, correction=0, keepdim=True) + epsilon).rsqrt()


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, /, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Before opset 21, the scale and the bias are a group's."""
    scale, bias = (each[:, None].expand(-1, x.shape[1] // len(each)).flatten() for each in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


def _rms_norm(x: Tensor, scale: Tensor, /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, x.shape[axis:], eps=epsilon).to(scale.dtype) * scale


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return (x.argmax(axis)[..., None] == torch.arange(x.shape[axis])).movedim(-1, axis).to(x.dtype)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Entry:
    def entry(x: Tensor, /, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return entry


def _grid_sample(
    x: Tensor, grid: Tensor, /, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid.to(x.dtype), mode, padding_mode, bool(align_corners))


def _fourier(size: int, length: int, count: int, sign: int) -> Tensor:
    """[input, output, real and imaginary part] of a transform of `length` points."""
    require(length <= 4096, "it has more than 4,096 points")
    angles = torch.outer(torch.arange(size), torch.arange(count)).double() * (sign * 2 * math.pi / length)
    return torch.stack([angles.cos(), angles.sin()], -1)


def _with_parts(weights: Tensor, parts: int) -> Tensor:
    """[input, its part, output and its part]. The imaginary part of the input turns the result by a quarter."""
    return torch.stack([weights, torch.stack([-weights[..., 1], weights[..., 0]], -1)][:parts], 1).flatten(2)


def _dft(
    x: Tensor, /, dft_length: int = 0, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Tensor:
    require(not (inverse and onesided), "the inverse of a one-sided transform is not supported")
    axis = range(x.dim())[(1 if opset < 20 else -2) if axis is None else axis]
    length = dft_length or x.shape[axis]
    x = x.movedim(axis, -2)[..., :length, :]
    weights = _fourier(x.shape[-2], length, length // 2 + 1 if onesided else length, 1 if inverse else -1)
    weights = _with_parts(weights / (length if inverse else 1), x.shape[-1]).flatten(0, 1).to(x.dtype)
    return torch.unflatten(x.flatten(-2) @ weights, -1, (-1, 2)).movedim(-2, axis)


def _stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, /, frame_length: int = 0, *, onesided: int = 1
) -> Tensor:
    require(is_constant(step), "its frame_step must not depend on the model's input")
    length, x = frame_length if window is None else len(window), x.reshape(len(x), x.shape[1], -1)
    weights = _with_parts(_fourier(length, length, length // 2 + 1 if onesided else length, -1), x.shape[2]).to(x.dtype)
    weights = weights if window is None else weights * window[:, None, None]
    return torch.unflatten(F.conv1d(x.mT, weights.permute(2, 1, 0), stride=int(step)).mT, 2, (-1, 2))


def _col_to_im(
    x: Tensor,
    /,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints = (1, 1),
    pads: Ints = (0,) * 4,
    strides: Ints = (1, 1),
) -> Tensor:
    require(len(image_shape) == 2 and pads[:2] == pads[2:], "it must have two axes, each padded alike on both sides")
    return torch.ops.aten.col2im(x, image_shape, block_shape, dilations, pads[:2], strides)  # type: ignore[no-any-return]


LAYERS: dict[str, Entry] = {
    "BatchNormalization": _batch_norm,
    "Col2Im": _col_to_im,
    "DFT": _dft,
    "Einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "GroupNormalization": _group_norm,
    "Hardmax": _along_axis(_hardmax),
    "InstanceNormalization": lambda x, scale, bias, /, *, epsilon=1e-5: F.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _along_axis(torch.log_softmax),
    "LpNormalization": lambda x, /, *, axis=-1, p=2: F.normalize(x, p, axis, torch.finfo(x.dtype).tiny),
    "MatMul": lambda a, b, /: a @ b,
    "RMSNormalization": _rms_norm,
    "Softmax": _along_axis(torch.softmax),
    "STFT": _stft,
}
