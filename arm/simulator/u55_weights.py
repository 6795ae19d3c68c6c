"""Reads an operation's weights, biases and scales, which are stored in the order that the hardware uses them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arm.formats.layout import aligned
from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array
from arm.simulator.weight_stream import chunks, decode_weights

SCALE_RECORD = np.dtype([("bias", "<u4"), ("bias_top", "i1"), ("multiplier", "<u4"), ("shift", "u1")])


class WeightOrder(NamedTuple):
    """All that decides where a weight is in a stream."""

    outputs: int
    kernel: tuple[int, int]  # The height and the width.
    inputs: int  # Input channels; 0 for a depthwise convolution.
    part: tuple[int, int]  # The kernel is cut into parts of this height and width.
    part_kernel_first: bool
    input_bits: int
    block_depth: int  # Of one core.
    micro_block_depth: int  # Output channels whose weights are stored together.


def read_weights(streams: Sequence[bytes], order: WeightOrder) -> Array:
    """As outputs x height x width x inputs, from a stream for each core."""
    channels = [range(core, order.outputs, len(streams)) for core in range(len(streams))]
    cores = [_read_core(stream, order, len(of_core)) for stream, of_core in zip(streams, channels)]
    weights = np.empty((order.outputs, *cores[0].shape[1:]), np.int16)
    for where, of_core in zip(channels, cores):
        weights[where.start :: where.step] = of_core
    return weights


def _read_core(stream: bytes, order: WeightOrder, outputs: int) -> Array:
    micro = order.micro_block_depth
    if not order.inputs:
        input_block, input_micro, round_to = 1, 1, 4
    elif order.part_kernel_first:
        input_block, input_micro, round_to = 16, 8, 32 // order.input_bits
    else:
        input_block, input_micro, round_to = 256 // order.input_bits, 8, 1
    inputs = aligned(order.inputs or 1, input_micro if order.part_kernel_first else input_block)
    blocks = chunks(outputs, order.block_depth)
    parts = list(itertools.product(*map(chunks, order.kernel, order.part)))
    taps = sum(aligned(height * width, round_to) for (_, height), (_, width) in parts)
    count = sum(aligned(depth, micro) for _, depth in blocks) * inputs * taps
    flat, at = decode_weights(stream, count), 0

    weights = np.empty((outputs, *order.kernel, inputs), np.int16)
    for (o, depth), (i, span), ((y, height), (x, width)) in itertools.product(
        blocks, chunks(inputs, input_block), parts
    ):
        groups, taps, spans = -(-depth // micro), aligned(height * width, round_to), span // input_micro
        chunk = flat[at : (at := at + groups * micro * taps * span)]
        if order.part_kernel_first:
            chunk = chunk.reshape(spans, groups, taps, micro, input_micro).transpose(1, 3, 2, 0, 4)
        else:
            chunk = chunk.reshape(groups, taps, spans, micro, input_micro).transpose(0, 3, 1, 2, 4)
        chunk = chunk.reshape(groups * micro, taps, span)[:depth, : height * width]
        weights[o : o + depth, y : y + height, x : x + width, i : i + span] = chunk.reshape(depth, height, width, span)
    return weights[..., : order.inputs or 1]


def read_scales(fields: Array) -> Array:
    """Three rows, from 10 bytes for each channel: the 40-bit biases, the multipliers and the shifts."""
    if fields["shift"].max() > 63:
        raise SimulationError("a channel's shift is more than 63")
    bias = (fields["bias_top"].astype(np.int64) << 32) + fields["bias"]
    return np.array([bias, fields["multiplier"], fields["shift"]])
