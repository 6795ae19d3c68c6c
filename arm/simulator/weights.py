"""Reads an operation's weights, biases and scales, which are stored in the order that the hardware uses them."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from arm.formats.layout import aligned
from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array
from arm.simulator.weight_stream import decode_weights

SCALE_RECORD = np.dtype([("bias", "<u4"), ("bias_top", "i1"), ("multiplier", "<u4"), ("shift", "u1")])


class WeightOrder(NamedTuple):
    """All that decides where a weight is in a stream."""

    kernel: tuple[int, int]  # The height and the width.
    inputs: int  # Input channels; 0 for a depthwise convolution.
    part: tuple[int, int]  # The kernel is cut into parts of this height and width.
    part_kernel_first: bool
    input_bits: int
    micro_block_depth: int


# A layer that is cut into stripes uses the same stream for each.
@functools.lru_cache(maxsize=64)
def read_weights(stream: bytes, order: WeightOrder, outputs: int, block_depth: int) -> Array:
    """One core's weights, as outputs x height x width x inputs."""
    micro = order.micro_block_depth
    if not order.inputs:
        input_block, input_micro, round_to = 1, 1, 4
    elif order.part_kernel_first:
        input_block, input_micro, round_to = 16, 8, 32 // order.input_bits
    else:
        input_block, input_micro, round_to = 256 // order.input_bits, 8, 1
    inputs = aligned(order.inputs or 1, input_micro if order.part_kernel_first else input_block)
    blocks = _cut(outputs, block_depth)
    parts = list(itertools.product(*map(_cut, order.kernel, order.part)))
    taps = sum(aligned(height * width, round_to) for (_, height), (_, width) in parts)
    count = sum(aligned(depth, micro) for _, depth in blocks) * inputs * taps
    if count > 64 * len(stream):  # A bit stands for at most 8 zeros.
        raise SimulationError(f"a weight stream of {len(stream)} bytes cannot hold {count} weights")
    flat, at = decode_weights(stream, count), 0

    weights = np.empty((outputs, *order.kernel, inputs), np.int16)
    for (o, depth), (i, span), ((y, height), (x, width)) in itertools.product(blocks, _cut(inputs, input_block), parts):
        groups, taps, spans = -(-depth // micro), aligned(height * width, round_to), span // input_micro
        chunk = flat[at : (at := at + groups * micro * taps * span)]
        if order.part_kernel_first:
            chunk = chunk.reshape(spans, groups, taps, micro, input_micro).transpose(1, 3, 2, 0, 4)
        else:
            chunk = chunk.reshape(groups, taps, spans, micro, input_micro).transpose(0, 3, 1, 2, 4)
        chunk = chunk.reshape(groups * micro, taps, span)[:depth, : height * width]
        weights[o : o + depth, y : y + height, x : x + width, i : i + span] = chunk.reshape(depth, height, width, span)
    return weights[..., : order.inputs or 1]


def read_scales(records: Array) -> Array:
    """Three rows, from 10 bytes for each channel: the 40-bit biases, the multipliers and the shifts."""
    fields: Array = records.view(SCALE_RECORD)
    if fields["shift"].max() > 63:
        raise SimulationError("a channel's shift is more than 63")
    bias = (fields["bias_top"].astype(np.int64) << 32) + fields["bias"]
    return np.array([bias, fields["multiplier"], fields["shift"]])


def _cut(size: int, step: int) -> list[tuple[int, int]]:
    """The start and the size of each chunk."""
    return [(start, min(step, size - start)) for start in range(0, size, step)]
