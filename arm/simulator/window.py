"""The kernel of a convolution or a pool."""

import functools
from typing import NamedTuple

import numpy as np

from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array
from arm.simulator.registers import FeatureMap, Registers
from arm.simulator.scaling import magnitude

_SIDES = ("TOP", "BOTTOM"), ("LEFT", "RIGHT")
_ZEROS = 2  # Upscale mode 1 repeats each element, and this one puts zeros between them.


class Weights(NamedTuple):
    values: Array  # Outputs x height x width x inputs, of which a depthwise convolution has one.
    gain: int  # The largest sum of one output's magnitudes.

    @classmethod
    def of(cls, values: Array) -> "Weights":
        return cls(values, int(np.abs(values).sum((1, 2, 3), np.int64).max()))


class KernelWindow:
    """How the kernel moves over the IFM. The IFM's size is in no register: it follows from the rest."""

    def __init__(self, registers: Registers) -> None:
        bits = functools.partial(registers.bits, "KERNEL_STRIDE")
        self.stride = 1 + bits(1) + 2 * bits(9), 1 + bits(0) + 2 * bits(6)
        self.dilation = 1 + bits(4), 1 + bits(3)
        self.size = registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1  # With the dilation.
        self.taps = (self.size[0] - 1) // self.dilation[0] + 1, (self.size[1] - 1) // self.dilation[1] + 1
        part = 4 if bits(5) else 8
        self.part = part // self.dilation[0], part // self.dilation[1]  # Weights are stored for so many taps at a time.
        self.part_first = bool(bits(2))
        self.padding = [(registers[f"IFM_PAD_{a}"], registers[f"IFM_PAD_{b}"]) for a, b in _SIDES]
        self.padded = any(map(any, self.padding))
        self.upscale = registers["IFM_UPSCALE"]
        self.steps = registers.output_shape[:2]
        self.extent = [(self.steps[i] - 1) * self.stride[i] + self.size[i] - sum(self.padding[i]) for i in (0, 1)]
        if min(self.extent) < 1 or self.upscale > _ZEROS or max(self.stride) > 3:
            raise SimulationError("the kernel, its stride, the padding and the upscaling do not suit each other")

    def read(self, ifm: FeatureMap, depth: int) -> Array:
        height, width = self.extent
        if not self.upscale:
            return ifm.read((height, width, depth))
        values = ifm.read(((height + 1) // 2, (width + 1) // 2, depth)).repeat(2, 0).repeat(2, 1)[:height, :width]
        if self.upscale == _ZEROS:
            values[1::2] = values[:, 1::2] = 0
        return values

    def pad(self, values: Array, fill: int = 0) -> Array:
        if not self.padded:
            return values
        (top, bottom), (left, right), (height, width) = *self.padding, self.extent
        padded = np.full((top + height + bottom, left + width + right, values.shape[2]), fill, values.dtype)
        padded[top : top + height, left : left + width] = values
        return padded

    def convolve(self, values: Array, weights: Weights, depthwise: bool) -> Array:
        # Floats are much the fastest, and exact while no partial sum outgrows their mantissa.
        exact = np.float32 if magnitude(values) * weights.gain < 1 << 24 else np.float64
        patches = self._patches(self.pad(values.astype(exact)))
        if depthwise:
            kernel: Array = weights.values[..., 0].transpose(1, 2, 0).astype(exact, order="C")
            return np.asarray(np.einsum("hwyxc,yxc->hwc", patches, kernel), np.int64)
        matrix = weights.values.astype(exact).reshape(len(weights.values), -1).T
        rows = max(1, (1 << 20) // patches[0].size)  # Keeps the copy of the patches small.
        products = [patches[y : y + rows].reshape(-1, len(matrix)) @ matrix for y in range(0, len(patches), rows)]
        return np.asarray(np.concatenate(products).reshape(*self.steps, -1), np.int64)

    def average(self, values: Array) -> Array:
        """Over the elements that are not padding, rounded half away from zero."""
        sums = self.reduce(np.add, self.pad(values.astype(np.int64)))
        counts = self.reduce(np.add, self.pad(np.ones((*values.shape[:2], 1), np.int64)))
        if max(self.size) > 8 or not counts.all():
            raise SimulationError("the result of this average is not known")
        return np.asarray(np.sign(sums) * ((2 * np.abs(sums) + counts) // (2 * counts)))

    def _patches(self, padded: Array) -> Array:
        """A view as output rows x output columns x kernel rows x kernel columns x channels."""
        y, x, c = padded.strides
        strides = y * self.stride[0], x * self.stride[1], y * self.dilation[0], x * self.dilation[1], c
        return np.lib.stride_tricks.as_strided(padded, (*self.steps, *self.taps, padded.shape[2]), strides)

    def reduce(self, combine: np.ufunc, padded: Array) -> Array:
        if self.size == (1, 1):
            return padded[:: self.stride[0], :: self.stride[1]]
        if max(self.dilation) > 1:
            raise SimulationError("a pool cannot be dilated")
        for axis in (0, 1):  # One axis at a time, so that the work does not grow with the kernel's area.
            windows = np.lib.stride_tricks.sliding_window_view(padded, self.size[axis], axis)
            padded = combine.reduce(windows[(slice(None),) * axis + (slice(None, None, self.stride[axis]),)], -1)
        return padded
