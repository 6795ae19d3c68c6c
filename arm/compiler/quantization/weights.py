"""Quantizes a convolution's weights, with a scale for each output channel."""

from dataclasses import dataclass

import torch
from torch import Tensor

_CLIP_CANDIDATES = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)


@dataclass(frozen=True)
class Weights:
    steps: Tensor  # int8, one row for each output channel.
    scales: Tensor  # float64
    bias: Tensor  # float64, in units of the accumulator.


def _own_scales(rows: Tensor, scales: Tensor) -> Tensor:
    """For rows that were quantized before, a scale under which they stay exactly as they are."""
    peaks, pending = rows.abs().amax(1), torch.arange(len(rows))
    for top in range(127, 0, -1):
        steps = rows[pending] / (peaks[pending, None] / top).clamp(min=1e-38)
        fits = ((steps - steps.round()).abs() < 1e-3).all(1)
        scales[pending[fits]] = peaks[pending[fits]] / top
        pending = pending[~fits]
        if not len(pending):
            break
    return scales


def _least_error_scales(rows: Tensor, scales: Tensor, top: int) -> Tensor:
    options = torch.stack([scales * clip for clip in _CLIP_CANDIDATES]).clamp(min=1e-38)[..., None]
    errors = torch.stack([((rows / s).round().clamp(-top, top) * s - rows).square().sum(1) for s in options])
    return options[errors.argmin(0), torch.arange(len(rows)), 0]


def quantize_weights(
    rows: Tensor, bias: Tensor, input_scale: float, means: Tensor | None, *, bits: int, bias_bits: int, keep_grid: bool
) -> Weights:
    """`means` is the mean input under each weight. What rounding does to that much goes into the bias."""
    rows, top = rows.float(), 2 ** (bits - 1) - 1
    scales = rows.abs().amax(1) / top
    if keep_grid:
        scales = _own_scales(rows, scales)
    elif bits < 8:
        scales = _least_error_scales(rows, scales, top)
    smallest = bias.abs().float() / input_scale / 2**bias_bits  # Or the bias of a dead channel would overflow.
    scales = torch.maximum(scales, smallest)
    scales = torch.where(scales > 1e-30, scales, scales.max().clamp(min=1e-30))
    steps = (rows / scales[:, None]).round().clamp(-top, top)
    if means is not None:
        bias = bias - ((steps * scales[:, None] - rows) * means).sum(1)
    return Weights(steps.to(torch.int8), scales.double(), (bias.double() / scales.double() / input_scale).round())
