"""Relocates the constants that command streams read from region 0, so that several streams can share them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from arm.base.errors import Unsupported
from arm.compiler.backends.ethos_u.commands import (
    CONV,
    DEPTHWISE,
    DMA,
    LENGTH,
    RESIZE,
    SCALE_REGION,
    SCALES,
    SOURCE,
    SOURCE_REGION,
    TARGET,
    TARGET_REGION,
    WEIGHT_REGION,
    WEIGHTS,
    Command,
    Registers,
    Stream,
)
from arm.formats.ethos_u_payload import ALIGNMENT, END_BYTES, pack, unpack
from arm.formats.layout import Span, pooled

_KNOWN = {*range(8), *range(16, 20), *range(0x100, 0x135), *range(0x180, 0x190), *range(0x4000, 0x4098)}  # No branch.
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


class _Stream(Stream):
    def __init__(self, data: bytes) -> None:
        self.payload = payload = unpack(data)
        _require(len(payload.commands) > (32 if payload.commands[:4] == b"COP1" else 64))
        _require(not len(payload.commands) % 4)
        super().__init__(payload.commands)
        _require(self.encoded(self.commands) == payload.commands)
        _require(self.product < 3 and all(port.region for port in (*payload.inputs, *payload.outputs)))
        _require(self.commands[-1][0] == 0 and all(code in _KNOWN for code, _ in self.commands))
        self.cuts = sorted(set(self._cuts()))
        _require(all(end < len(payload.weights) + ALIGNMENT for _, end in self.spans()))

    def spans(self) -> Iterator[Span]:
        for code, parameter, registers, _ in self._operations():
            for base, size in self._reads(code, parameter, registers):
                yield from self._parts(base, size, registers) if size else ()

    def relocated(self, place: dict[int, int]) -> bytes:
        """Keeps each of Vela's register writes, and adds those that it left out because the value was the same."""
        commands, held = list[Command](), dict[int, int]()
        for code, parameter, registers, writes in self._operations():
            wanted = {base: registers[base] for base in ((TARGET, LENGTH) if code == DMA else ())}
            transfers: list[dict[int, int]] = []
            for base, size in self._reads(code, parameter, registers):
                wanted[base] = place[registers[base]] if size else registers[base]
                if size and len(parts := self._parts(base, size, registers)) > 1:
                    transfers = _transfers(parts, place, registers[TARGET])
            for values in transfers or [wanted]:
                writes |= {key: value for key, value in values.items() if key in writes or held.get(key, 0) != value}
                commands += [*writes.items(), (code, parameter)]
                held |= writes
                writes = {}
        return self.encoded(commands)

    def _operations(self) -> Iterator[tuple[int, int, Registers, dict[int, int]]]:
        """Each one's code and parameter, the registers as it finds them, and the writes since the one before."""
        registers, writes = Registers(), {}
        for code, parameter in self.commands:
            if code > 0xFF:
                registers[code] = writes[code] = parameter
            else:
                yield code, parameter, registers, writes
                writes = {}

    def _reads(self, code: int, parameter: int, r: Registers) -> Iterator[tuple[int, int]]:
        """The address registers of an operation, and how many bytes it may read there, or 0 outside region 0."""
        for region, base, size, writes in self.accesses(code, parameter, r):
            if writes:
                _require(bool(region))
                continue
            _require(bool(region) or code == DMA or not (r[base + 1] or r[base + 2] or r[base + 3]))  # One tile.
            yield base, 0 if region else size
        if code == DMA:
            _require(self.is_u85 or not r[SOURCE_REGION] >> 9)
        elif CONV <= code <= RESIZE:
            # Left over from an earlier operation, a stream does no harm: it is relocated as it was then.
            for base in (WEIGHTS, SCALES, 0x4090, 0x4092, 0x4094):
                is_scales = base == SCALES or (base == 0x4092 and not self.is_u85)
                if r[base + 1]:
                    yield base, 0 if r[SCALE_REGION if is_scales else WEIGHT_REGION] else r[base + 1]

    def _cuts(self) -> Iterator[int]:
        """Where scales meet weights in what is fetched by DMA. Only the scales depend on the calibration."""
        sources: dict[tuple[int, int], int | None] = {}
        for code, _, r, _ in self._operations():
            source = sources.get((r[SCALE_REGION], r[SCALES]))
            if code == DMA:
                sources[r[TARGET_REGION], r[TARGET]] = None if r[SOURCE_REGION] else r[SOURCE]
            elif code in (CONV, DEPTHWISE) and source is not None and r[WEIGHTS + 1] >= _WORTH_A_DMA:
                second_core = (0x4092, 0x4090) if r[0x4093] and not self.is_u85 else ()
                yield from (source + r[base] - r[SCALES] for base in (WEIGHTS, *second_core))

    def _parts(self, base: int, size: int, r: Registers) -> list[Span]:
        start, end = r[base], r[base] + size
        is_linear = base == SOURCE and not r[SOURCE_REGION] and r[TARGET_REGION] < 8
        cuts = self.cuts[bisect_right(self.cuts, start) : bisect_left(self.cuts, end)] if is_linear else []
        return [*pairwise([start, *cuts, end])]


def _transfers(parts: list[Span], place: dict[int, int], target: int) -> list[dict[int, int]]:
    """The DMAs that bring the same bytes to the same buffer. A wait counts back from the last, so it still holds."""
    runs: list[dict[int, int]] = []
    for start, end in parts:
        if not runs or place[start] != runs[-1][SOURCE] + runs[-1][LENGTH]:
            runs.append({SOURCE: place[start], TARGET: target + start - parts[0][0], LENGTH: 0})
        runs[-1][LENGTH] += end - start
    return sorted(runs, key=lambda run: run[LENGTH])  # The longest goes on beside the commands that follow.


def _require(understood: bool) -> None:
    if not understood:
        raise Unsupported("the command stream cannot be relocated")
