"""Quantizes the weights of convolutions, once, with a scale for each output channel."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from arm.base.target import Target
from arm.compiler.quantization.observer import Observer
from arm.ir.builder import Builder, scalar_of
from arm.ir.graph import INT4, Graph, Node, Origin, Quant, Value
from arm.ir.operators import CONVOLUTIONS
from arm.ir.passes import rebuild

# From a row of weights for each output channel, the largest integer, and what calibration saw of the layer's input:
# the quantized rows and their scales.
Strategy = Callable[[Tensor, int, Observer | None], tuple[Tensor, Tensor]]

_CLIP_CANDIDATES = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)


def rows_of(weight: Tensor, conv: Node) -> Tensor:
    """OHWI or HWCM weights, with a row for each output channel."""
    return weight.flatten(1) if conv.op == "conv2d" else weight.flatten(0, 1).flatten(1).T


def from_rows(rows: Tensor, conv: Node) -> Tensor:
    return (rows if conv.op == "conv2d" else rows.T).reshape(conv.inputs[1].shape).contiguous()


def _rounded(rows: Tensor, scales: Tensor, top: int) -> Tensor:
    return torch.where(scales[:, None] > 1e-30, rows / scales[:, None], 0).round().clamp(-top - (top == 127), top)


def round_to_nearest(rows: Tensor, top: int, inputs: Observer | None = None) -> tuple[Tensor, Tensor]:
    """With few integers, clipping the largest weights can lose less than rounding all the others coarsely."""
    scales = rows.abs().amax(1) / top
    if top < 127:
        options = torch.stack([scales * clip for clip in _CLIP_CANDIDATES])
        errors = torch.stack([(_rounded(rows, s, top) * s[:, None] - rows).square().sum(1) for s in options])
        scales = options[errors.argmin(0), torch.arange(len(rows))]
    return _rounded(rows, scales, top), scales


def _as_the_model_had_them(
    weight: Value, rows: Tensor, conv: Node, top: int, afresh: Callable[[], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Each output channel that the model has quantized, and that still has one scale that fits. A zero point can leave
    a few that do not.
    """
    if weight.quant is None:
        return afresh()
    each = rows_of(weight.quant.of_elements(weight.shape), conv)
    scales = each.amax(1)
    fits = ((each == scales[:, None]) | (rows == 0)).all(1) & (rows.abs().amax(1) <= (top + 1.5) * scales)
    kept = _rounded(rows, scales, top)
    integers, others = (kept, scales) if fits.all() else afresh()
    return torch.where(fits[:, None], kept, integers), torch.where(fits, scales, others)


def quantize_weights(
    graph: Graph,
    target: Target,
    observers: Mapping[Value, Observer],
    bits_of: Callable[[Origin], int],
    new: dict[Value, Value],
    strategy: Strategy = round_to_nearest,
) -> Graph:
    """Activations stay in float. The bias makes up for what rounding does to the mean input."""

    def rewrite(b: Builder, node: Node, *inputs: Value) -> Value | None:
        if node.op not in CONVOLUTIONS or inputs[1].data is None or inputs[2].data is None:
            return None
        (x, weight, _), bias, seen = inputs, inputs[2].data, observers.get(node.inputs[0])
        bits = 2 if scalar_of(weight) is not None else bits_of(node.origin)  # A sum needs only ones.
        rows, top = rows_of(inputs[1].data, node).float(), 2 ** (bits - 1) - 1
        integers, scales = _as_the_model_had_them(weight, rows, node, top, partial(strategy, rows, top, seen))
        if seen and (means := seen.channel_means) is not None:
            is_dense, (_, height, width, last) = node.op == "conv2d", weight.shape
            means = means.repeat(height * width) if is_dense else means.repeat_interleave(last)[:, None]
            bias = bias - ((integers * scales[:, None] - rows) * means).sum(1)
        quant = Quant(1.0, 0, (0,) if node.op == "conv2d" else (2, 3), tuple(scales.tolist()))
        kernel = Value(weight.shape, INT4 if bits == 4 else torch.int8, quant, from_rows(integers.char(), node))
        return b.insert(node.over(x, kernel, Value.constant(bias)))

    return rebuild(graph, Builder(target, simplify=False), rewrite, new)
