"""The NPU's memory regions, which know what has been written and what an operation has touched."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arm.simulator.errors import SimulationError

Array = NDArray[Any]  # The registers choose the type of the elements.
Buffer = bytes | bytearray | memoryview | Array
BYTE = np.dtype(np.uint8)


class Region:
    """The memory at one base address. It is read-only if its buffer is."""

    def __init__(self, name: str, buffer: Buffer, unwritten: Iterable[tuple[int, int]] = ()) -> None:
        self.name = name
        self.data = np.frombuffer(buffer, BYTE)
        self.unwritten = np.zeros(self.data.size, BYTE)  # All bits are set in a byte that nothing wrote.
        for offset, size in unwritten:
            self.unwritten[offset : offset + size] = 0xFF


class Strided(NamedTuple):
    """Where an array lies in a region. The offset and the strides are in bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] = (1,)
    dtype: np.dtype[Any] = BYTE


class Access(NamedTuple):
    region: Region
    start: int
    end: int
    writes: bool

    def conflicts(self, other: "Access") -> bool:
        overlaps = self.region is other.region and self.start < other.end and other.start < self.end
        return overlaps and (self.writes or other.writes)


class Memory:
    def __init__(self, regions: Sequence[Region | None], shram_bytes: int) -> None:
        self._regions = dict(enumerate(regions))
        self.shram = Region("the NPU's own RAM", bytearray(shram_bytes), [(0, shram_bytes)])
        self.accesses: list[Access] = []

    def region(self, index: int) -> Region:
        if (region := self._regions.get(index)) is None:
            raise SimulationError(f"there is no region {index}")
        return region

    def view(
        self, what: str, region: Region, at: Strided, writes: bool = False, may_repeat: bool = False
    ) -> tuple[Array, Array]:
        """A part of a region, and beside it an array that is not zero where nothing was written."""
        offset, shape, strides, dtype = at
        start, end, size = offset, offset + dtype.itemsize, dtype.itemsize
        for count, stride in zip(shape, strides):
            size *= count
            start += (count - 1) * min(stride, 0)
            end += (count - 1) * max(stride, 0)
        if start < 0 or end > region.data.size:
            bounds = f"the {region.data.size} bytes of {region.name}"
            raise SimulationError(f"the {what} spans bytes {start} to {end}, outside {bounds}")
        if size > end - start and not may_repeat:
            raise SimulationError(f"the strides of the {what} make its elements overlap")
        if writes and not region.data.flags.writeable:
            raise SimulationError(f"the {what} is in {region.name}, which is read-only")
        self.accesses.append(Access(region, start, end, writes))
        values: Array = np.ndarray(shape, dtype, region.data, offset, strides)
        return values, np.ndarray(shape, dtype, region.unwritten, offset, strides)

    def read(self, what: str, region: Region, at: Strided) -> Array:
        values, unwritten = self.view(what, region, at)
        if np.count_nonzero(unwritten):
            address = at.offset + int(np.argwhere(unwritten)[0] @ at.strides)
            raise SimulationError(f"the {what} takes in byte {address} of {region.name}, which nothing wrote")
        return values
