"""Reads a U85 operation's weights, which are stored in the order that the hardware uses them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arm.formats.layout import aligned
from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array
from arm.simulator.weight_stream import chunks, decode_weights

_FAST_HEADER_BYTES = 32
_LANES = 4  # The streams take this many output channels in turn.
_NO_TAP = -1


class WeightOrder(NamedTuple):
    """All that decides where a weight is in the streams."""

    outputs: int
    kernel: tuple[int, int]  # The height and the width.
    inputs: int  # Input channels; 0 for a depthwise convolution.
    part: tuple[int, int]  # The kernel is cut into parts of this height and width.
    stride: tuple[int, int]
    part_kernel_first: bool
    is_wide: bool  # The IFM has 16 bits.
    is_sparse: bool  # At most two of each four are not zero. The zeros are still stored.
    is_fast: bool
    block_depth: int
    micro_block_depth: int
    macs: int
    cores: int


class _Tiling(NamedTuple):
    """The sizes that no register holds."""

    input_block: int
    input_micro_block: int
    input_run: int  # Input channels that lie side by side.
    tap_group: int  # The taps of a part are padded to a multiple of this.
    tap_gap: int = 0  # Empty taps after each group.


def read_weights(streams: Sequence[bytes], order: WeightOrder) -> Array:
    """As outputs x height x width x inputs.

    From the outside in, a stream has: output blocks, input blocks, kernel parts, input micro blocks, output micro
    blocks, taps, runs of inputs, its share of the output channels, and the inputs of one run.
    """
    tiling, micro, cores = _tiling(order), order.micro_block_depth, order.cores
    inputs, area = aligned(order.inputs or 1, tiling.input_micro_block), order.kernel[0] * order.kernel[1]
    if order.outputs * area * inputs > 64 * cores * sum(map(len, streams)):
        raise SimulationError("the weight streams are too short for this kernel")
    blocks, parts = chunks(order.outputs, order.block_depth), _taps(order, tiling)
    count = sum(aligned(depth, micro) for _, depth in blocks) * inputs * sum(map(len, parts)) // cores
    if order.is_fast:  # One stream holds each core's blocks in turn.
        block = micro * tiling.input_micro_block * tiling.tap_group // cores
        flat = _decode_fast(streams[0], count * cores).reshape(-1, cores, block).swapaxes(0, 1).reshape(cores, count)
    else:
        flat = np.zeros((cores, count), np.int16)
        for core, stream in enumerate(streams):
            if stream or core * _LANES < order.outputs:
                flat[core] = decode_weights(stream, count)

    weights, at = np.empty((order.outputs, area, inputs), np.int16), 0
    for number, (o, depth) in enumerate(blocks):
        input_blocks = chunks(inputs, tiling.input_block)[:: -1 if number % 2 else 1]
        for (i, span), taps in itertools.product(input_blocks, parts):
            groups, real = -(-depth // micro), taps != _NO_TAP
            chunk = flat[:, at : (at := at + groups * micro * len(taps) * span // cores)]
            spans, turns = span // tiling.input_micro_block, micro // (cores * _LANES)
            chunk = chunk.reshape(cores, spans, groups, len(taps), -1, turns, _LANES, tiling.input_run)
            chunk = chunk.transpose(2, 5, 0, 6, 3, 1, 4, 7).reshape(groups * micro, len(taps), span)
            weights[o : o + depth, taps[real], i : i + span] = chunk[:depth, real]
    if order.is_sparse and np.count_nonzero(weights.reshape(-1, 4), 1).max() > 2:
        raise SimulationError("sparse weights have more than two in four that are not zero")
    return np.ascontiguousarray(weights[..., : order.inputs or 1]).reshape(order.outputs, *order.kernel, -1)


def _tiling(order: WeightOrder) -> _Tiling:
    if not order.inputs:
        return _Tiling(1, 1, 1, 10, 0 if order.macs <= 256 and not order.is_wide else 2 if order.macs <= 512 else 6)
    if order.part_kernel_first and order.is_sparse:
        return _Tiling(16, 16, 16, 10)
    if order.part_kernel_first:
        return _Tiling(16, 8, 8, 10) if order.is_wide else _Tiling(16, 16, 8, 5)
    if order.is_sparse:
        return _Tiling(64, 64, 16, 1) if order.is_wide else _Tiling(128, 128, 16, 1)
    return _Tiling(32, 32, 8, 1) if order.macs <= 256 and order.micro_block_depth == 16 else _Tiling(64, 64, 8, 1)


def _taps(order: WeightOrder, tiling: _Tiling) -> list[Array]:
    """For each part of the kernel, its taps in order: a phase of the stride at a time, each second row backwards."""
    stride_y, stride_x = order.stride if order.part_kernel_first or not order.inputs else (1, 1)
    (height, width), parts = order.kernel, []
    for (x, columns), (y, rows) in itertools.product(chunks(width, order.part[1]), chunks(height, order.part[0])):
        taps: list[int] = []
        for phase_y, phase_x in itertools.product(range(stride_y), range(stride_x)):
            for number, row in enumerate(range(y + phase_y, y + rows, stride_y)):
                first = row * width + x
                taps += range(first + phase_x, first + columns, stride_x)[:: -1 if number % 2 else 1]
        groups = np.reshape(taps + [_NO_TAP] * (-len(taps) % tiling.tap_group), (-1, tiling.tap_group))
        parts.append(np.hstack([groups, np.full((len(groups), tiling.tap_gap), _NO_TAP)]).ravel())
    return parts


def _decode_fast(stream: bytes, count: int) -> Array:
    """The fast format is a header, and then either bytes or indices of 2 or 4 bits into the header's palette."""
    header = int.from_bytes(stream[:_FAST_HEADER_BYTES], "little")
    if header & (1 << 104) - 1 > 2:
        raise SimulationError("the header of the fast weight stream sets reserved bits")
    bits = (4, 8, 2)[header & 3]
    if len(stream) != _FAST_HEADER_BYTES + aligned(count * bits, 256) // 8:
        raise SimulationError(f"a fast weight stream of {len(stream)} bytes does not hold {count} weights")
    data = np.frombuffer(stream, np.int8)
    if bits == 8:
        return np.asarray(data[_FAST_HEADER_BYTES:][:count].astype(np.int16) - data[13])  # The encoder added byte 13.
    codes = np.array([header >> 112 + 9 * entry & 511 for entry in range(16)], np.int16)
    indices = data[_FAST_HEADER_BYTES:, None] >> np.arange(0, 8, bits, np.int8) & (1 << bits) - 1
    return np.asarray(np.where(codes & 1, -(codes >> 1), codes >> 1).take(indices.ravel()[:count]))
