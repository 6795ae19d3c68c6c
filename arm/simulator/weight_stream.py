"""Decodes the NPU's compressed weights.

Vela's own decoder ends the process on a bad stream, so this one stands in for it.

A stream is a list of slices. A slice holds Golomb-Rice codes of palette indices and, optionally, of the runs of
zeros between them. They come in chunks: a fixed number of unary quotient bits, then the remainders of the chunk
before. Only finding where the chunks start is serial; the values are then decoded for a whole slice at once.
"""

import numpy as np

from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array

_NO_ZERO_RUNS, _END_OF_STREAM, _UNCOMPRESSED = 6, 7, 7
_BITS = (np.arange(4096)[:, None] >> np.arange(12) & 1).astype(np.int16)
_SECOND_BIT = (_BITS << (_BITS.cumsum(1) - _BITS)).astype(np.int16)  # The nth set bit goes on in the next field's nth.
_ONES = _BITS.sum(1).tolist()


def decode_weights(stream: bytes, count: int) -> Array:
    """The `count` signed 9-bit weights that a stream must hold."""
    if count > 64 * len(stream):  # A bit stands for at most 8 zeros.
        raise SimulationError(f"a weight stream of {len(stream)} bytes cannot hold {count} weights")
    reader, weights, done = _Reader(stream), np.zeros(count, np.int16), 0
    palette = None
    try:
        while reader.at < 8 * len(stream):
            zero_bits = reader.take(3)
            if zero_bits == _END_OF_STREAM:
                reader.at += -reader.at % 8
                continue
            length, index_bits, truncated, new_palette = reader.take(15) + 1, reader.take(3), *map(reader.take, (1, 1))
            if new_palette:
                palette, plain_bits = _read_palette(reader)
            if palette is None or zero_bits in (4, 5) or index_bits == 6:
                raise SimulationError("a slice of the weight stream has a bad header")
            plain = index_bits == _UNCOMPRESSED
            runs = 0 if zero_bits == _NO_ZERO_RUNS else length + new_palette
            index_bits = plain_bits if plain else index_bits
            indices, zeros = reader.slice(length, index_bits, plain, truncated, runs, zero_bits)
            if indices.max() >= len(palette):
                raise SimulationError("the weight stream holds a weight of more than 9 bits")
            end = done + length + int(zeros.sum())
            if end > count:
                raise SimulationError(f"the weight stream holds more than the {count} weights that are needed")
            if runs:  # Zeros follow each weight, and may lead a slice that has a new palette.
                before = np.concatenate(([0], zeros.cumsum()))[new_palette : new_palette + length]
                weights[done + before + np.arange(length)] = palette[indices]
            else:
                weights[done:end] = palette[indices]
            done = end
    except IndexError:
        raise SimulationError("the weight stream ends in the middle of a slice") from None
    if done < count or reader.at > 8 * len(stream):
        raise SimulationError(f"the weight stream ends after {done} of {count} weights")
    return weights


def chunks(size: int, step: int) -> list[tuple[int, int]]:
    """The start and the size of each part, when an axis of the weights is cut up."""
    return [(start, min(step, size - start)) for start in range(0, size, step)]


def _read_palette(reader: "_Reader") -> tuple[Array, int]:
    """The weight for each index, and the width of an index that is not compressed."""
    direct_offset, size, bits = reader.take(5), reader.take(5), reader.take(3) + 2
    listed = np.array([reader.take(bits) for _ in range(size + 1 if size else 0)], np.int16)
    codes = np.concatenate((listed, np.arange(direct_offset, 512, dtype=np.int16)))
    return np.where(codes & 1, -(codes >> 1), codes >> 1), size.bit_length() if size else bits


class _Reader:
    def __init__(self, stream: bytes) -> None:
        self.at = 0  # In bits.
        # The 32 bits that start at each byte. Reading past the end is an IndexError.
        self._windows = np.ndarray(len(stream) + 1, "<u4", stream + bytes(4), strides=(1,)).astype(np.uint32)
        self._window = self._windows.data

    def take(self, bits: int) -> int:
        value = self._window[self.at >> 3] >> (self.at & 7) & (1 << bits) - 1
        self.at += bits
        return value

    def slice(
        self, length: int, index_bits: int, plain: bool, truncated: int, runs: int, zero_bits: int
    ) -> tuple[Array, Array]:
        """The palette indices and the lengths of the zero runs."""
        index_width, zero_width = 8 if plain and index_bits > 5 else 12, 12 if zero_bits < 3 else 8
        window, ones, at, zero_mask = self._window, _ONES, self.at, (1 << zero_width) - 1
        # For each chunk: its unary fields, the codes that end in it, and where their remainders are.
        firsts, seconds, index_counts, index_starts = [], [], [], []
        unaries, zero_counts, zero_starts = [], [], []
        indices = zeros = 0  # Quotients so far.
        index_due = zero_due = -1  # Remainders owed for the chunk before; -1 if there was none.
        while True:
            index_count = zero_count = -1
            wants_index = indices < length and (not runs or indices - zeros < 8)
            first = second = 0
            if wants_index and not plain:
                first = window[at >> 3] >> (at & 7) & 0xFFF
                at += 12
            if zeros < runs and zeros <= indices:
                unary = window[at >> 3] >> (at & 7) & zero_mask
                at += zero_width
                zero_count = zero_width - ones[unary]
                zeros += zero_count
                if zeros > runs:
                    zero_count -= zeros - runs
                unaries.append(unary)
                zero_counts.append(zero_count)
            if wants_index:
                if first:
                    second = window[at >> 3] >> (at & 7) & (1 << ones[first]) - 1
                    at += ones[first]
                index_count = index_width if truncated else index_width - ones[second]
                indices += index_count
                if indices > length:
                    index_count -= indices - length
                firsts.append(first)
                seconds.append(second)
                index_counts.append(index_count)
            if index_due >= 0:
                index_starts.append(at)
                at += index_due * index_bits
            if zero_due >= 0:
                zero_starts.append(at)
                at += zero_due * zero_bits
            if index_count < 0 and zero_count < 0:
                break
            index_due, zero_due = index_count, zero_count
        self.at = at
        if indices < length or zeros < runs:
            raise SimulationError("the weights and the zero runs of a slice are out of step")

        values = self._remainders(index_starts, index_counts, index_bits)
        if not plain:  # A step of the unary code is 0 or 1 and ends it, or 2 and goes on.
            first_fields = np.array(firsts)
            steps = _BITS.take(first_fields, 0).ravel()
            twos = (_SECOND_BIT.take(first_fields, 0) & np.array(seconds, np.int16)[:, None]).ravel() != 0
            if truncated:
                values += (steps + twos)[:length].astype(np.int64) << index_bits
            else:
                ends = np.flatnonzero(~twos)[:length]
                values += 2 * _gaps(ends) + steps[ends] << index_bits
        if not runs:
            return values, values[:0]
        ends = np.flatnonzero(_BITS[unaries, :zero_width] == 0)[:runs]
        return values, self._remainders(zero_starts, zero_counts, zero_bits) + (_gaps(ends) << zero_bits)

    def _remainders(self, starts: list[int], counts: list[int], bits: int) -> Array:
        sizes = np.array(counts)
        at = np.repeat(np.array(starts) - (sizes.cumsum() - sizes) * bits, sizes)
        at += np.arange(len(at)) * bits
        return np.asarray(self._windows.take(at >> 3) >> (at & 7) & (1 << bits) - 1)


def _gaps(ends: Array) -> Array:
    """How many places lie between each end and the one before."""
    gaps = ends.copy()
    gaps[1:] -= ends[:-1] + 1
    return gaps
