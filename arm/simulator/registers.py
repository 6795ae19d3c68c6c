"""The registers, and the feature maps that they describe."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array, Memory, Region, Strided

Shape = tuple[int, int, int]  # Height, width, channels.
_BRICK = 16  # Channels that are stored together in the NHCWB16 layout.
_TYPES = [np.dtype(name) for name in ("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8")]


class Registers(dict[str, int]):
    def __missing__(self, name: str) -> int:
        raise SimulationError(f"it needs {name}, which no command has set")

    def bits(self, name: str, low: int, count: int = 1) -> int:
        return self[name] >> low & (1 << count) - 1

    def signed(self, name: str, width: int) -> int:
        return self[name] - (self.bits(name, width - 1) << width)

    def number(self, name: str, dtype: np.dtype[Any]) -> int:
        """A 16-bit register that holds a value of a feature map."""
        return self.signed(name, 16) if dtype.kind == "i" else self[name]

    def scale(self, name: str) -> tuple[int, int]:
        """The multiplier and the shift."""
        return self.bits(name, 0, 32), self.bits(name, 32, 6)

    @property
    def output_shape(self) -> Shape:
        return self["OFM_HEIGHT_M1"] + 1, self["OFM_WIDTH_M1"] + 1, self["OFM_DEPTH_M1"] + 1


class FeatureMap:
    """IFM, IFM2 or OFM: up to four tiles, each in the NHWC or the NHCWB16 layout."""

    def __init__(self, name: str, registers: Registers, memory: Memory) -> None:
        self.name, self._registers, self._memory = name, registers, memory
        precision = registers.bits(f"{name}_PRECISION", 1 if name == "OFM" else 2, 2)
        self.dtype = _TYPES[2 * precision + registers.bits(f"{name}_PRECISION", 0)]
        self.bits = 8 * self.dtype.itemsize
        self.zero_point = registers.number(f"{name}_ZERO_POINT", self.dtype)

    def read(self, shape: Shape) -> Array:
        """The values less the zero point."""
        if self.bits >= 32 and self.zero_point:
            raise SimulationError(f"the {self.bits}-bit {self.name} has a zero point")
        values = self._load(shape, np.int64 if self.bits >= 32 else np.int32)
        if self.zero_point:
            values -= self.zero_point
        return values

    def write(self, values: Array) -> None:
        for index, at in self._parts(values.shape):
            part, unwritten = self._memory.view(self.name, self._region, at, writes=True)
            part[...] = values[index].reshape(part.shape)
            unwritten[...] = 0

    def check_fits(self, shape: Shape) -> None:
        """Before any work is done, so that a wrong size cannot ask for all of the host's memory."""
        if shape[0] * shape[1] * shape[2] * self.dtype.itemsize > self._region.data.size:
            raise SimulationError(f"the {self.name} of {shape} is larger than {self._region.name}")

    def _load(self, shape: Shape, dtype: type) -> Array:
        parts = [(index, self._memory.read(self.name, self._region, at)) for index, at in self._parts(shape)]
        values: Array = np.empty(shape, dtype)
        for index, part in parts:
            values[index] = part.reshape(*part.shape[:2], -1)
        return values

    @property
    def _region(self) -> Region:
        return self._memory.region(self._registers[f"{self.name}_REGION"])

    def _parts(self, shape: tuple[int, ...]) -> Iterator[tuple[tuple[slice, ...], Strided]]:
        """Each part that is one strided array: its index in the whole, and where it lies."""
        registers, name, size = self._registers, self.name, self.dtype.itemsize
        height, width, depth = shape
        step_y, step_x = registers.signed(f"{name}_STRIDE_Y", 40), registers.signed(f"{name}_STRIDE_X", 40)
        left = min(width, registers[f"{name}_WIDTH0_M1"] + 1)
        for column, (x0, x1) in enumerate(((0, left), (left, width))):
            top = min(height, registers[f"{name}_HEIGHT{column}_M1"] + 1)
            for row, (y0, y1) in enumerate(((0, top), (top, height))):
                if x0 == x1 or y0 == y1:
                    continue
                base = registers[f"{name}_BASE{2 * row + column}"]
                area, rows, columns = (slice(y0, y1), slice(x0, x1)), y1 - y0, x1 - x0
                if not registers.bits(f"{name}_PRECISION", 6):
                    if (base | step_y | step_x) % size:
                        raise SimulationError(f"the {name} is not aligned to its elements")
                    yield area, Strided(base, (rows, columns, depth), (step_y, step_x, size), self.dtype)
                    continue
                step_c = registers.signed(f"{name}_STRIDE_C", 40)
                if (base | step_y | step_c) % 16 or (columns > 1 and step_x != _BRICK * size):
                    raise SimulationError(f"the address or the strides of the {name} do not suit NHCWB16")
                bricks, rest = divmod(depth, _BRICK)
                if bricks:
                    whole = Strided(base, (rows, columns, bricks, _BRICK), (step_y, step_x, step_c, size), self.dtype)
                    yield (*area, slice(depth - rest)), whole
                if rest:
                    last = Strided(base + bricks * step_c, (rows, columns, rest), (step_y, step_x, size), self.dtype)
                    yield (*area, slice(depth - rest, depth)), last
