"""ONNX's convolutions and pools."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.frontend.onnx.entries import Entry, Ints, require
from arm.frontend.onnx.movement import padded


@dataclass
class _Window:
    sizes: Ints  # Of the input.
    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints
    ceil_mode: bool = False

    @property
    def extents(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True)]

    def counts(self, after: Ints, ceil_mode: bool) -> list[int]:
        """Of the output. No window starts beyond the input."""
        counts = []
        for size, extent, step, left, right in zip(self.sizes, self.extents, self.strides, self.before, after):
            count = (size + left + right - extent + (step - 1) * ceil_mode) // step + 1
            counts.append(count - (ceil_mode and (count - 1) * step >= size + left))
        return counts

    @property
    def reach(self) -> list[int]:
        """How far past the input the last window goes."""
        axes = zip(self.counts(self.after, self.ceil_mode), self.strides, self.extents, self.sizes, self.before)
        return [(count - 1) * step + extent - size - left for count, step, extent, size, left in axes]

    def torch_ceil_mode(self) -> bool | None:
        """With which a pool of PyTorch's, padded alike on both sides, has the same windows."""
        if any(2 * left > size for left, size in zip(self.before, self.kernel)):
            return None
        wanted = self.counts(self.after, self.ceil_mode)
        return next((mode for mode in (False, True) if self.counts(self.before, mode) == wanted), None)

    def share(self, totals: Ints, is_upper: bool) -> None:
        self.before = [total // 2 if is_upper else total - total // 2 for total in totals]
        self.after = [total - left for total, left in zip(totals, self.before)]


def _window(
    x: Tensor,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    ceil_mode: int = 0,
) -> _Window:
    rank, sizes = x.dim() - 2, x.shape[2:]
    require(1 <= rank <= 3, "it may have one to three spatial axes")
    require(auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), f"there is no auto_pad {auto_pad}")
    is_given, ones = auto_pad in ("NOTSET", ""), [1] * rank
    pads = (is_given and pads) or [0] * 2 * rank
    window = _Window(sizes, kernel_shape, strides or ones, dilations or ones, pads[:rank], pads[rank:], bool(ceil_mode))
    if auto_pad.startswith("SAME"):
        axes = zip(sizes, window.strides, window.extents)
        window.share([max(0, (n - 1) // step * step + extent - n) for n, step, extent in axes], "UPPER" in auto_pad)
    return window


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, /, *, group: int = 1, **window: Any) -> Tensor:
    w = _window(x, **{"kernel_shape": weight.shape[2:], **window})
    require(tuple(w.kernel) == weight.shape[2:], "its kernel_shape is not that of its weights")
    if w.before != w.after:
        x, w.before = padded(x, w.before, w.after), [0] * len(w.before)
    return torch.convolution(x, weight, bias, w.strides, w.before, w.dilations, False, [0] * len(w.before), group)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **window: Any,
) -> Tensor:
    w, mode = _window(x, **{"kernel_shape": weight.shape[2:], **window}), window.get("auto_pad", "")
    zeros = [0] * len(w.sizes)
    more = output_padding or zeros
    if output_shape or mode.startswith("SAME"):
        wanted = output_shape[-len(zeros) :] or [size * step for size, step in zip(w.sizes, w.strides)]
        axes = zip(w.sizes, w.strides, w.extents, more, wanted, strict=True)
        totals = [(size - 1) * step + extent + extra - goal for size, step, extent, extra, goal in axes]
        w.share([max(0, total) for total in totals], mode == "SAME_UPPER")
        more = [extra - min(0, total) for extra, total in zip(more, totals)]
    tails = [left - right + extra for left, right, extra in zip(w.before, w.after, more)]
    if all(tail < step for tail, step in zip(tails, w.strides)) and min(tails) >= 0:
        return torch.convolution(x, weight, bias, w.strides, w.before, w.dilations, True, tails, group)
    y = torch.convolution(x, weight, None, w.strides, zeros, w.dilations, True, zeros, group)
    y = padded(y, [-left for left in w.before], [extra - right for right, extra in zip(w.after, more)])
    return y if bias is None else y + bias.view(-1, *[1] * len(zeros))


def _max_pool(x: Tensor, /, *, storage_order: int = 0, outputs: int, **window: Any) -> Any:
    w = _window(x, **window)
    pool, ceil_mode = getattr(F, f"max_pool{len(w.sizes)}d"), w.torch_ceil_mode()
    if ceil_mode is None:
        require(outputs == 1, "it gives indices, and its padding is uneven")
        lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
        mode = "edge" if max(w.dilations) == 1 else "constant"  # A repeat changes no maximum, and no scale.
        return pool(padded(x, w.before, w.reach, mode, lowest), w.kernel, w.strides, 0, w.dilations)
    if outputs == 1:
        return pool(x, w.kernel, w.strides, w.before, w.dilations, ceil_mode)
    y, places = pool(x, w.kernel, w.strides, w.before, w.dilations, ceil_mode, True)
    plane = math.prod(w.sizes)
    if storage_order:
        places = torch.arange(plane).view(*reversed(w.sizes)).permute(*reversed(range(len(w.sizes)))).flatten()[places]
    return y, places + torch.arange(0, x.numel(), plane).view(*x.shape[:2], *[1] * len(w.sizes))


def _sums(x: Tensor, w: _Window, before: Ints, after: Ints) -> Tensor:
    ones, zeros = torch.ones(x.shape[1], 1, *w.kernel, dtype=x.dtype), [0] * len(w.sizes)
    return torch.convolution(
        padded(x, before, after), ones, None, w.strides, zeros, w.dilations, False, zeros, len(ones)
    )


def _average_pool(x: Tensor, /, *, count_include_pad: int = 0, **window: Any) -> Any:
    w = _window(x, **window)
    ceil_mode, is_even = w.torch_ceil_mode(), w.before == w.after or not count_include_pad
    if ceil_mode is not None and is_even and max(w.dilations) == 1:
        pool = getattr(F, f"avg_pool{len(w.sizes)}d")
        return pool(x, w.kernel, w.strides, w.before, ceil_mode, bool(count_include_pad))
    counted = padded(torch.ones(1, 1, *w.sizes, dtype=x.dtype), w.before, w.after, value=count_include_pad)
    counts = _sums(counted, w, [0] * len(w.sizes), [far - right for far, right in zip(w.reach, w.after)])
    return _sums(x, w, w.before, w.reach) * counts.reciprocal()


def _lp_pool(x: Tensor, /, *, p: int = 2, **window: Any) -> Tensor:
    w = _window(x, **window)
    return _sums(x.abs().pow(p), w, w.before, w.reach).pow(1 / p)


def _lrn(x: Tensor, /, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = (x * x).reshape(len(x), 1, x.shape[1], -1)
    pads = [(size - 1) // 2, 0, size // 2, 0]
    means = _average_pool(squares, count_include_pad=1, kernel_shape=[size, 1], pads=pads).reshape(x.shape)
    return x * (bias + alpha * means).pow(-beta)  # type: ignore[no-any-return]


def _spatial(x: Tensor) -> list[int]:
    return list(range(2, x.dim()))


WINDOWS: dict[str, Entry] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda x, /: x.mean(_spatial(x), True),
    "GlobalLpPool": lambda x, /, *, p=2: torch.linalg.vector_norm(x, p, _spatial(x), True),
    "GlobalMaxPool": lambda x, /: x.amax(_spatial(x), True),
    "LpPool": _lp_pool,
    "LRN": _lrn,
    "MaxPool": _max_pool,
}
