"""A 2-D convolution of any grouping, stride and dilation, as those that the target runs well. Values are NHWC."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.compiler.lowering.linear import matmul
from arm.compiler.lowering.rules import Lowering
from arm.ir.builder import with_axis
from arm.ir.graph import Value

Sizes = Sequence[int]


class Slide(NamedTuple):
    """How a kernel moves over its input."""

    stride: Sizes
    pad: Sizes  # Before and after each axis.
    dilation: Sizes

    def without(self, axis: int) -> "Slide":
        """For what is left to do once the taps along an axis have been gathered."""
        pad = [0 if at // 2 == axis - 1 else amount for at, amount in enumerate(self.pad)]
        return Slide(with_axis(self.stride, axis - 1, 1), pad, with_axis(self.dilation, axis - 1, 1))

    def positions(self, x: Value, axis: int, taps: int) -> int:
        room = x.shape[axis] + sum(self.pad[2 * axis - 2 : 2 * axis]) - (taps - 1) * self.dilation[axis - 1]
        return -(-room // self.stride[axis - 1])


def taps_as_channels(
    b: Lowering, x: Value, weight: Value, groups: int, slide: Slide, axis: int
) -> tuple[Value, Value, Slide]:
    """The same convolution with a kernel of 1 along an axis."""
    taps, step, gap = weight.shape[axis], slide.stride[axis - 1], slide.dilation[axis - 1]
    reach = (slide.positions(x, axis, taps) - 1) * step + 1
    x = b.pad_axis(x, axis, *slide.pad[2 * axis - 2 : 2 * axis])
    planes = [b.slice(x, axis, tap * gap, tap * gap + reach, step) for tap in range(taps)]
    pixels = planes[0].shape[:-1]
    x = b.reshape(b.concat([b.reshape(plane, (*pixels, groups, -1)) for plane in planes], -1), (*pixels, -1))
    weight = b.reshape(b.move_axis(weight, axis, -2), (*with_axis(weight.shape, axis, 1)[:-1], -1))
    return x, weight, slide.without(axis)


def _as_product(b: Lowering, x: Value, weight: Value, bias: Tensor, groups: int, slide: Slide) -> Value:
    for axis in (2, 1):
        x, weight, slide = taps_as_channels(b, x, weight, groups, slide, axis)
    rows = b.move_axis(b.reshape(x, (-1, groups, weight.shape[3])), 1, 0)
    columns = b.move_axis(b.reshape(weight, (groups, -1, weight.shape[3])), 1, 2)
    y = b.reshape(b.move_axis(matmul(b, rows, columns), 0, 1), (*x.shape[:3], -1))
    return b.add(y, bias) if bool(bias.any()) else y


def _undilated(b: Lowering, x: Value, weight: Value, bias: Tensor, groups: int, slide: Slide) -> Value:
    """Every d-th row is every row of an image that is d times as wide, and a reshape costs nothing."""
    (batch, height, width, channels), (outputs, rows, columns, inputs) = x.shape, weight.shape
    counts = [slide.positions(x, axis, weight.shape[axis]) for axis in (1, 2)]

    def again(x: Value, weight: Value, slide: Slide, groups: int = groups, bias: Tensor = bias) -> Value:
        return grouped_conv2d(b, x, weight, bias, groups, slide)

    if max(slide.stride) > 1:
        y = again(x, weight, slide._replace(stride=(1, 1)))
        return b.slice(b.slice(y, 1, 0, y.shape[1], slide.stride[0]), 2, 0, y.shape[2], slide.stride[1])
    (down, across), (top, bottom, left, right) = slide.dilation, slide.pad
    if across > b.target.max_dilation and height == rows == counts[0] == 1:
        upright = Slide((1, 1), (left, right, 0, 0), (across, 1))
        y = again(b.reshape(x, (batch, width, 1, channels)), b.transpose(weight, (0, 2, 1, 3)), upright)
    elif across > b.target.max_dilation and inputs == 1:  # Neighbouring pixels are more channels of a depthwise kernel.
        x = b.pad_axis(x, 2, left % across, -(width + left % across) % across)
        x = b.reshape(x, (batch, height, -1, across * channels))
        after = -(-counts[1] // across) + columns - 1 - left // across - x.shape[2]
        dense = Slide((1, 1), (top, bottom, left // across, after), (down, 1))
        y = again(x, b.tile(weight, (across, 1, 1, 1)), dense, groups * across, bias.repeat(across))
        return b.slice(b.reshape(y, (batch, counts[0], -1, outputs)), 2, 0, counts[1])
    elif across > b.target.max_dilation:
        x, stacked, slide = taps_as_channels(b, x, weight, groups, slide, 2)
        y = grouped_conv2d(b, x, stacked, bias, groups, slide)
    else:
        x = b.pad(x, [(0, 0), (top % down, -(height + top % down) % down), (left, right), (0, 0)])
        after = -(-counts[0] // down) + rows - 1 - top // down - x.shape[1] // down
        dense = Slide((1, 1), (top // down, after, 0, x.shape[2] - counts[1]), (1, across))
        y = again(b.reshape(x, (batch, -1, down * x.shape[2], channels)), weight, dense)
        y = b.crop(b.reshape(y, (batch, -1, x.shape[2], outputs)), (0, 0, 0, 0), (batch, *counts, outputs))
    return b.reshape(y, (batch, *counts, outputs))


def _dense(weight: Tensor, groups: int) -> Tensor:
    """Grouped O...I weights with zeros between the groups."""
    inputs = weight.shape[-1]
    parts = weight.chunk(groups)
    return torch.cat([F.pad(part, (i * inputs, (groups - 1 - i) * inputs)) for i, part in enumerate(parts)])


def grouped_conv2d(b: Lowering, x: Value, weight: Value, bias: Tensor, groups: int, slide: Slide) -> Value:
    """Weights are OHWI."""
    outputs, height, width, inputs = weight.shape
    if weight.data is None or not x.dtype.is_floating_point:
        return _as_product(b, x, weight, bias, groups, slide)
    slide = slide._replace(dilation=[gap if taps > 1 else 1 for gap, taps in zip(slide.dilation, (height, width))])
    if max(slide.dilation) > b.target.max_dilation:
        return _undilated(b, x, weight, bias, groups, slide)
    leaps = any(
        step > b.target.max_stride and slide.positions(x, axis, weight.shape[axis]) > 1
        for axis, step in enumerate(slide.stride, 1)
    )
    if leaps and max(slide.dilation) > 1:
        x, weight, slide = taps_as_channels(b, x, weight, groups, slide, 1 if slide.dilation[0] > 1 else 2)
        return grouped_conv2d(b, x, weight, bias, groups, slide)
    if groups > 1 and inputs == 1 and not leaps:  # A dense kernel can shed its stride, by taking blocks as channels.
        by_channel = weight.rearranged(lambda w: w.reshape(groups, -1, height, width).permute(2, 3, 0, 1))
        return b.conv2d(x, by_channel, bias, *slide, depthwise=True)
    # A group that is narrower than the MAC array costs as much as a dense kernel with zeros.
    separate = math.gcd(groups, max(1, groups * inputs // b.target.lanes))
    share, parts = x.shape[3] // separate, []
    for i, offsets in enumerate(bias.chunk(separate)):
        w = b.slice(weight, 0, i * outputs // separate, (i + 1) * outputs // separate)
        dense = w if separate == groups else w.rearranged(lambda data: _dense(data, groups // separate))
        parts.append(b.conv2d(b.slice(x, 3, i * share, (i + 1) * share), dense, offsets, *slide))
    return b.concat(parts, 3)
