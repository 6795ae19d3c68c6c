"""Vela's command streams, for the edits that are made after it has run."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# Command codes. A wide command has a second word, and a stream's length is in the register after its base.
WIDE, BRANCH = 0x4000, 0x4100
CONV, DEPTHWISE, POOL, ELEMENTWISE, RESIZE, DMA, DMA_WAIT, KERNEL_WAIT = 2, 3, 5, 6, 7, 16, 17, 18
IFM_DEPTH, OFM_WIDTH, OFM_HEIGHT, OFM_DEPTH, ACC_FORMAT = 0x104, 0x111, 0x112, 0x113, 0x124
WEIGHT_REGION, SCALE_REGION, WEIGHTS, SCALES = 0x128, 0x129, 0x4020, 0x4022
SOURCE_REGION, TARGET_REGION, _ROWS, _PLANES, _INDEX_REGION = range(0x130, 0x135)
SOURCE, TARGET, LENGTH, _SOURCE_STRIDES, _, _TARGET_STRIDES, _, _INDEX, _MAX_INDEX, _INDEX_SKIP = range(0x4030, 0x403A)
_REGION_BITS, _INDEXED = 0x107, 0x800  # In a DMA's region register.
_INNERMOST = {2: OFM_WIDTH, 3: OFM_HEIGHT, 6: OFM_WIDTH, 7: OFM_HEIGHT}  # By the transposes that move the channels.

Command = tuple[int, int]  # A code and a parameter.
Registers = Counter[int]


class _FeatureMap(NamedTuple):
    """Its registers."""

    precision: int
    width: int  # Of the first tile, as is the height that follows.
    region: int
    base: int  # The first of four, which the three strides follow.
    broadcast: int = -1


_IFM, _IFM2 = _FeatureMap(0x105, 0x10A, 0x10F, 0x4000, 0x108), _FeatureMap(0x185, 0x18A, 0x18F, 0x4080, 0x180)
_OFM = _FeatureMap(0x114, 0x11A, 0x11F, 0x4010)


class Access(NamedTuple):
    region: int
    base: int  # The register that has the address.
    size: int
    writes: bool = False


class Stream:
    def __init__(self, data: bytes) -> None:
        self._is_cop1 = data[:4] == b"COP1"
        self._header, body = data[: 32 if self._is_cop1 else 64], data[32 if self._is_cop1 else 64 :]
        self.product = self._header[11 if self._is_cop1 else 43] >> 4  # Of CONFIG: U55, U65 or U85.
        self.is_u85 = self.product == 2
        self.commands: list[Command] = []
        words = (word for (word,) in struct.iter_unpack("<I", body))
        for word in words:
            self.commands.append((word & 0xFFFF, word >> 16 << 32 | next(words, 0) if word & WIDE else word >> 16))

    def encoded(self, commands: Iterable[Command]) -> bytes:
        """Behind this stream's header."""
        body = b"".join(
            struct.pack("<HHI", code, *divmod(value, 1 << 32)) if code & WIDE else struct.pack("<HH", code, value)
            for code, value in commands
        )
        if self._is_cop1:
            return self._header[:28] + struct.pack("<BBH", 2, *divmod(len(body) // 4, 1 << 16)) + body
        return b"COP2" + struct.pack("<IQIII", 1, len(body) + 48, 1, len(body) + 40, 36) + self._header[28:] + body

    def accesses(self, code: int, parameter: int, r: Registers) -> Iterator[Access]:
        """What a command may touch, but for weights, scales, tables, and the tiles after a feature map's first."""
        if code == DMA:
            yield from _transferred(r)
        elif CONV <= code <= RESIZE:
            if code == ELEMENTWISE:
                has_ifm2 = parameter not in (5, 6, 7, 36) and not r[_IFM2.broadcast] & 0x80  # Not unary, no U55 scalar.
            else:  # A matrix product, or accumulators that start from IFM2.
                has_ifm2 = (code, parameter) == (CONV, 1) or r[ACC_FORMAT] >> 4 & 3 == 2
            sums_depth = code == CONV or (code, parameter) == (POOL, 2)
            for each in (_OFM, _IFM, _IFM2)[: 2 + has_ifm2]:
                if each is _OFM:
                    depth = r[_INNERMOST.get(r[_OFM.precision] >> 11 & 7, OFM_DEPTH)]
                elif code == ELEMENTWISE and r[each.broadcast] & 4:
                    depth = 0
                else:
                    depth = r[IFM_DEPTH if sums_depth and (each is _IFM or (code == CONV and parameter)) else OFM_DEPTH]
                if not (self.is_u85 and r[each.precision] >> 14 > 1):  # Neither chained nor a scalar.
                    yield Access(r[each.region], each.base, _size(each, depth + 1, r), each is _OFM)

    def continues_chain(self, r: Registers) -> bool:
        """Whether an operation leaves its result to the next one."""
        return self.is_u85 and r[_OFM.precision] >> 14 == 2


def _size(each: _FeatureMap, depth: int, r: Registers) -> int:
    item = 1 << (r[each.precision] >> (1 if each is _OFM else 2) & 3)
    step_x, step_y, step_c = (r[each.base + at] for at in (4, 5, 6))
    if r[each.precision] & 0x40:  # NHCWB16.
        row = (depth - 1) // 16 * step_c + (r[each.width] + 1) * max(step_x, 16 * item)
    else:
        row = r[each.width] * step_x + depth * item
    return r[each.width + 1] * step_y + row


def _transferred(r: Registers) -> Iterator[Access]:
    rank = r[SOURCE_REGION] >> 9 & 3
    rows, planes = r[_ROWS] if rank else 1, r[_PLANES] if rank > 1 else 1
    for region, base, strides in ((SOURCE_REGION, SOURCE, _SOURCE_STRIDES), (TARGET_REGION, TARGET, _TARGET_STRIDES)):
        last_row = r[_MAX_INDEX] if r[region] & _INDEXED else rows - 1
        size = r[LENGTH] + last_row * r[strides] + (planes - 1) * r[strides + 1]
        yield Access(r[region] & _REGION_BITS, base, size, base == TARGET)
    if (r[SOURCE_REGION] | r[TARGET_REGION]) & _INDEXED:
        yield Access(r[_INDEX_REGION], _INDEX, 4 * rows * planes + (planes - 1) * r[_INDEX_SKIP])
