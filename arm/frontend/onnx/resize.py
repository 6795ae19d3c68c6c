"""ONNX's Resize. It is one of PyTorch's interpolations where that gives the same, or else a matrix along each axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.frontend.onnx.entries import Ints, require

_MAX_WEIGHTS = 1 << 26
_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: (at - 0.5).ceil(),
    "round_prefer_ceil": lambda at: (at + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


def _sources(mode: str, size: int, count: int, scale: float, start: float, end: float) -> Tensor:
    """Where in the input each element of the output lies. In float32, where ONNX Runtime breaks its ties."""
    at = torch.arange(count, dtype=torch.float32)
    centres, spread = (at + 0.5) / scale - 0.5, at * (size - 1) / max(1, count - 1)
    cropped = start * (size - 1) + (spread * (end - start) if count > 1 else at + (end - start) * (size - 1) / 2)
    return {
        "align_corners": spread,
        "asymmetric": at / scale,
        "half_pixel": centres,
        "half_pixel_symmetric": centres + size / 2 * (1 - count / (scale * size)),
        "pytorch_half_pixel": centres if count > 1 else at,
        "tf_crop_and_resize": cropped,
        "tf_half_pixel_for_nn": (at + 0.5) / scale,
    }[mode]


def _matrix(sources: Tensor, size: int, cubic: float | None, width: float, exclude_outside: int) -> Tensor:
    """[input, output]. `width` stretches the filter, against aliasing."""
    require(size * len(sources) <= _MAX_WEIGHTS, f"it interpolates an axis of {size:,} elements, which is too long")
    reach = math.ceil(width * (1 if cubic is None else 2))
    taps = sources.floor().long() + torch.arange(1 - reach, reach + 1)[:, None]
    d = (taps - sources).abs() / width
    if cubic is None:
        weights = (1 - d).clamp(min=0)
    else:
        far = cubic * (((d - 5) * d + 8) * d - 4) * (d < 2)
        weights = torch.where(d <= 1, ((cubic + 2) * d - cubic - 3) * d * d + 1, far)
    weights = weights * ((taps >= 0) & (taps < size)) if exclude_outside else weights
    return torch.zeros(size, len(sources)).scatter_add(0, taps.clamp(0, size - 1), weights / weights.sum(0))


def _as_interpolation(x: Tensor, shape: Ints, mode: str, resized: Callable[[Tensor], Tensor]) -> Tensor | None:
    if not (3 <= x.dim() <= 5 and x.is_floating_point() and tuple(shape[:2]) == x.shape[:2]):
        return None
    probe = (torch.arange(math.prod(x.shape[2:])) ** 2 * 7919 % 1009 / 1009).view(1, 1, *x.shape[2:])
    wanted, linear = resized(probe), ("linear", "bilinear", "trilinear")[x.dim() - 3]
    forms: dict[str, list[dict[str, Any]]] = {
        "nearest": [{"mode": "nearest"}, {"mode": "nearest-exact"}],
        "linear": [{"mode": linear}, {"mode": linear, "align_corners": True}],
    }
    for form in forms.get(mode, ()):
        if torch.allclose(F.interpolate(probe, shape[2:], **form), wanted, atol=1e-4):
            return F.interpolate(x, shape[2:], **form)
    return None


def resize(
    x: Tensor,
    /,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Ints = (),
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    axes = [range(x.dim())[axis] for axis in axes] or range(x.dim())
    old, crops = [x.shape[axis] for axis in axes], coordinate_transformation_mode == "tf_crop_and_resize"
    require(mode == "nearest" or x.is_floating_point(), "it interpolates integers")
    require(bool(sizes) or not crops, "it crops, and has scales in the place of sizes")
    if not sizes:
        sizes = (torch.tensor(old) * torch.tensor(scales)).long().tolist()
        is_whole = all(abs(size * scale - count) < 1e-3 for size, scale, count in zip(old, scales, sizes))
        cause = "it aligns corners at a fractional size, on which ONNX and ONNX Runtime differ. Give it sizes"
        require(is_whole or coordinate_transformation_mode != "align_corners", cause)
    else:
        scales = [count / size for count, size in zip(sizes, old, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [{"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](scales)] * len(old)
            sizes = [int(size * scales[0] + 0.5) for size in old]
    roi = roi if crops and roi else [0] * len(old) + [1] * len(old)
    plans = zip(axes, old, sizes, scales, roi[: len(old)], roi[len(old) :], strict=True)
    changed = [plan for plan in plans if plan[1] != plan[2] or plan[3:] != (1, 0, 1)]

    def resized(y: Tensor) -> Tensor:
        inside = torch.tensor(True)
        for axis, size, count, scale, start, end in changed:
            sources = _sources(coordinate_transformation_mode, size, count, scale, start, end)
            if mode == "nearest":
                y = y.index_select(axis, _NEAREST[nearest_mode](sources).long().clamp(0, size - 1))
            else:
                cubic, width = {"linear": None, "cubic": cubic_coeff_a}[mode], max(1, 1 / scale) if antialias else 1
                y = (y.movedim(axis, -1) @ _matrix(sources, size, cubic, width, exclude_outside).to(y)).movedim(
                    -1, axis
                )
            inside = inside & ((sources >= 0) & (sources <= size - 1)).view(-1, *[1] * (y.dim() - 1 - axis))
        return y.masked_fill(~inside, extrapolation_value) if crops else y

    shape = [dict(zip(axes, sizes)).get(axis, size) for axis, size in enumerate(x.shape)]
    is_spatial = changed and min(axis for axis, *_ in changed) > 1
    return y if is_spatial and (y := _as_interpolation(x, shape, mode, resized)) is not None else resized(x)
