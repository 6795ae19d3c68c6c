"""Relocates the constants that command streams read from region 0, so that several streams can share them."""

import struct
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from arm.base.errors import Unsupported
from arm.formats.ethos_u_payload import ALIGNMENT, END_BYTES, pack, unpack
from arm.formats.layout import Span, pooled

# Command codes. A wide command has a second word, and a stream's length is in the register after its base.
_WIDE = 0x4000
_CONV, _DEPTHWISE, _POOL, _ELEMENTWISE, _RESIZE, _DMA = 2, 3, 5, 6, 7, 16
_IFM_DEPTH, _OFM_DEPTH, _OFM_REGION, _ACC_FORMAT = 0x104, 0x113, 0x11F, 0x124
_WEIGHT_REGION, _SCALE_REGION, _WEIGHTS, _SCALES = 0x128, 0x129, 0x4020, 0x4022
_SOURCE_REGION, _TARGET_REGION, _ROWS, _PLANES, _INDEX_REGION = range(0x130, 0x135)
_SOURCE, _TARGET, _LENGTH, _ROW_STRIDE, _PLANE_STRIDE, _, _, _INDEX, _MAX_INDEX, _INDEX_SKIP = range(0x4030, 0x403A)
# Precision, broadcast, tile width and height, region, and the first of four bases, which the three strides follow.
_IFM, _IFM2 = (0x105, 0x108, 0x10A, 0x10B, 0x10F, 0x4000), (0x185, 0x180, 0x18A, 0x18B, 0x18F, 0x4080)
_KNOWN = {*range(8), *range(16, 20), *range(0x100, 0x135), *range(0x180, 0x190), *range(0x4000, 0x4098)}  # No branch.
_INDEXED = 0x800  # In a DMA's region register.
_WORTH_A_DMA = 256  # Bytes of weights.


def share_weights(payloads: Sequence[bytes]) -> list[bytes]:
    """Equivalent payloads that end in one pool of constants, each a suffix of the one before it.

    A payload that cannot be relocated, such as one with a branch, stays as it is. So do all if nothing is saved.
    """
    streams = {}
    for payload in dict.fromkeys(payloads):
        with suppress(Unsupported):
            streams[payload] = _Stream(payload)
    pool, places = pooled(((stream.payload.weights, stream.spans()) for stream in streams.values()), ALIGNMENT)
    if not pool:
        return list(payloads)
    linked, weights = {}, pool
    for (payload, stream), place in reversed([*zip(streams.items(), places)]):
        commands = stream.relocated({old: new + len(weights) - len(pool) for old, new in place.items()})
        linked[payload] = pack(replace(stream.payload, commands=commands, weights=weights), weights_last=True)
        weights = linked[payload][:-END_BYTES]
    saves = len(weights) + END_BYTES < sum(map(len, streams))
    return [linked.get(payload, payload) if saves else payload for payload in payloads]


class _Stream:
    def __init__(self, data: bytes) -> None:
        self.payload = payload = unpack(data)
        is_cop1 = payload.commands[:4] == b"COP1"
        self.header, body = payload.commands[: 32 if is_cop1 else 64], payload.commands[32 if is_cop1 else 64 :]
        _require(bool(body) and not len(body) % 4 and self._framed(body) == payload.commands)
        product = self.header[11 if is_cop1 else 43] >> 4  # Of CONFIG: U55, U65 or U85.
        _require(product < 3 and all(port.region for port in (*payload.inputs, *payload.outputs)))
        self.is_u85 = product == 2
        self.commands: list[tuple[int, int]] = []
        words = (word for (word,) in struct.iter_unpack("<I", body))
        for word in words:
            self.commands.append((word & 0xFFFF, word >> 16 << 32 | next(words, 0) if word & _WIDE else word >> 16))
        _require(self.commands[-1][0] == 0 and all(code in _KNOWN for code, _ in self.commands))
        self.cuts = sorted(set(self._cuts()))
        _require(all(end < len(payload.weights) + ALIGNMENT for _, end in self.spans()))

    def spans(self) -> Iterator[Span]:
        for code, parameter, registers, _ in self._operations():
            for base, size in self._reads(code, parameter, registers):
                yield from self._parts(base, size, registers) if size else ()

    def relocated(self, place: dict[int, int]) -> bytes:
        """Keeps each of Vela's register writes, and adds those that it left out because the value was the same."""
        body, held = bytearray(), dict[int, int]()
        for code, parameter, registers, writes in self._operations():
            wanted = {base: registers[base] for base in ((_TARGET, _LENGTH) if code == _DMA else ())}
            transfers: list[dict[int, int]] = []
            for base, size in self._reads(code, parameter, registers):
                wanted[base] = place[registers[base]] if size else registers[base]
                if size and len(parts := self._parts(base, size, registers)) > 1:
                    transfers = _transfers(parts, place, registers[_TARGET])
            for values in transfers or [wanted]:
                writes |= {key: value for key, value in values.items() if key in writes or held.get(key, 0) != value}
                for key, value in (*writes.items(), (code, parameter)):
                    fields = divmod(value, 1 << 32) if key & _WIDE else (value,)
                    body += struct.pack("<HHI" if key & _WIDE else "<HH", key, *fields)
                held |= writes
                writes = {}
        return self._framed(bytes(body))

    def _framed(self, body: bytes) -> bytes:
        if self.header[:4] == b"COP1":
            return self.header[:28] + struct.pack("<BBH", 2, *divmod(len(body) // 4, 1 << 16)) + body
        return b"COP2" + struct.pack("<IQIII", 1, len(body) + 48, 1, len(body) + 40, 36) + self.header[28:] + body

    def _operations(self) -> Iterator[tuple[int, int, Counter[int], dict[int, int]]]:
        """Each one's code and parameter, the registers as it finds them, and the writes since the one before."""
        registers, writes = Counter[int](), {}
        for code, parameter in self.commands:
            if code > 0xFF:
                registers[code] = writes[code] = parameter
            else:
                yield code, parameter, registers, writes
                writes = {}

    def _reads(self, code: int, parameter: int, r: Counter[int]) -> Iterator[tuple[int, int]]:
        """The address registers of an operation, and how many bytes it may read there, or 0 outside region 0."""
        if code == _DMA:
            source, rank = r[_SOURCE_REGION], r[_SOURCE_REGION] >> 9 & 3
            _require(bool(r[_TARGET_REGION] & 0x107) and (self.is_u85 or not rank))
            rows, planes = r[_ROWS] if rank else 1, r[_PLANES] if rank > 1 else 1
            last_row = r[_MAX_INDEX] if source & _INDEXED else rows - 1
            size = r[_LENGTH] + last_row * r[_ROW_STRIDE] + (planes - 1) * r[_PLANE_STRIDE]
            yield _SOURCE, 0 if source & 0x107 else size
            if (source | r[_TARGET_REGION]) & _INDEXED:
                yield _INDEX, 0 if r[_INDEX_REGION] else 4 * rows * planes + (planes - 1) * r[_INDEX_SKIP]
        elif _CONV <= code <= _RESIZE:
            _require(bool(r[_OFM_REGION]) or (self.is_u85 and r[0x114] >> 14 > 1))
            # Left over from an earlier operation, a stream does no harm: it is relocated as it was then.
            for base in (_WEIGHTS, _SCALES, 0x4090, 0x4092, 0x4094):
                is_scales = base == _SCALES or (base == 0x4092 and not self.is_u85)
                if r[base + 1]:
                    yield base, 0 if r[_SCALE_REGION if is_scales else _WEIGHT_REGION] else r[base + 1]
            if code == _ELEMENTWISE:
                has_ifm2 = parameter not in (5, 6, 7, 36) and not r[0x180] & 0x80  # Not unary, and no U55 scalar.
            else:  # A matrix product, or accumulators that start from IFM2.
                has_ifm2 = (code, parameter) == (_CONV, 1) or r[_ACC_FORMAT] >> 4 & 3 == 2
            sums_depth = code == _CONV or (code, parameter) == (_POOL, 2)
            depth = 1 + (max(r[_IFM_DEPTH], r[_OFM_DEPTH] * has_ifm2) if sums_depth else r[_OFM_DEPTH])
            for precision, broadcast, width, height, region, base in (_IFM, _IFM2)[: 1 + has_ifm2]:
                if self.is_u85 and r[precision] >> 14 > 1:  # It is chained or a scalar.
                    continue
                _require(bool(r[region]) or not (r[base + 1] or r[base + 2] or r[base + 3]))  # A constant has one tile.
                channels, item = 1 if code == _ELEMENTWISE and r[broadcast] & 4 else depth, 1 << (r[precision] >> 2 & 3)
                if r[precision] & 0x40:  # NHCWB16.
                    row = (channels - 1) // 16 * r[base + 6] + (r[width] + 1) * max(r[base + 4], 16 * item)
                else:
                    row = r[width] * r[base + 4] + channels * item
                yield base, 0 if r[region] else r[height] * r[base + 5] + row

    def _cuts(self) -> Iterator[int]:
        """Where scales meet weights in what is fetched by DMA. Only the scales depend on the calibration."""
        sources: dict[tuple[int, int], int | None] = {}
        for code, _, r, _ in self._operations():
            source = sources.get((r[_SCALE_REGION], r[_SCALES]))
            if code == _DMA:
                sources[r[_TARGET_REGION], r[_TARGET]] = None if r[_SOURCE_REGION] else r[_SOURCE]
            elif code in (_CONV, _DEPTHWISE) and source is not None and r[_WEIGHTS + 1] >= _WORTH_A_DMA:
                second_core = (0x4092, 0x4090) if r[0x4093] and not self.is_u85 else ()
                yield from (source + r[base] - r[_SCALES] for base in (_WEIGHTS, *second_core))

    def _parts(self, base: int, size: int, r: Counter[int]) -> list[Span]:
        start, end = r[base], r[base] + size
        is_linear = base == _SOURCE and not r[_SOURCE_REGION] and r[_TARGET_REGION] < 8
        cuts = self.cuts[bisect_right(self.cuts, start) : bisect_left(self.cuts, end)] if is_linear else []
        return [*pairwise([start, *cuts, end])]


def _transfers(parts: list[Span], place: dict[int, int], target: int) -> list[dict[int, int]]:
    """The DMAs that bring the same bytes to the same buffer. A wait counts back from the last, so it still holds."""
    runs: list[dict[int, int]] = []
    for start, end in parts:
        if not runs or place[start] != runs[-1][_SOURCE] + runs[-1][_LENGTH]:
            runs.append({_SOURCE: place[start], _TARGET: target + start - parts[0][0], _LENGTH: 0})
        runs[-1][_LENGTH] += end - start
    return sorted(runs, key=lambda run: run[_LENGTH])  # The longest goes on beside the commands that follow.


def _require(understood: bool) -> None:
    if not understood:
        raise Unsupported("the command stream cannot be relocated")
