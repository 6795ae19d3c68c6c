"""The convolutions, MATMUL and the pools: all that slides a window. Weights are packed as the kernels read them."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from arm.compiler.backends.cortex_m.elementwise import BLOCK_BYTES
from arm.compiler.backends.cortex_m.layers import Layer, Selection
from arm.compiler.backends.cortex_m.movement import Strided, gathered, view_of
from arm.compiler.backends.cortex_m.scaling import Scaling
from arm.formats.cortex_m_payload import Isa
from arm.formats.layout import aligned
from arm.ir import attributes
from arm.ir.builder import producer
from arm.ir.graph import INT48, Node, Value

Array = NDArray[np.integer[Any]]
_NO_BIAS = Value.constant(torch.zeros(1, dtype=INT48))
_PATCH_BYTES = 1280


@dataclass(frozen=True)
class Extent:
    input: int
    output: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_never_empty(self) -> bool:
        return self.dilation == 1 and self.pad < self.kernel and self.starts[-1] < self.input

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.arange(self.output) * self.stride - self.pad


@dataclass(frozen=True)
class Geometry:
    batches: int
    y: Extent
    x: Extent
    channels: int

    @classmethod
    def of(cls, node: Node[attributes.Window], kernel: Sequence[int]) -> "Geometry":
        """Over the last two axes before the channels."""
        source, result, attrs = node.inputs[0].shape, node.output.shape, node.attrs
        y, x = (
            Extent(source[i - 1], result[i - 1], kernel[i], attrs.stride[i], attrs.dilation[i], attrs.pad[2 * i])
            for i in (-2, -1)
        )
        return cls(source[0], y, x, source[-1])

    @property
    def parameters(self) -> list[int]:
        return [self.batches, *astuple(self.y), *astuple(self.x), self.channels]

    @property
    def depth(self) -> int:
        return self.y.kernel * self.x.kernel * self.channels

    @property
    def pixels(self) -> int:
        return self.batches * self.y.output * self.x.output

    @property
    def is_direct(self) -> bool:
        """Whether the patches already lie one after the other in the input."""
        axes = (self.y, self.x)
        is_pointwise = all(axis == Extent(axis.input, axis.input, dilation=axis.dilation) for axis in axes)
        return is_pointwise or all(axis == Extent(axis.input, 1, axis.input, axis.stride) for axis in axes)

    def lead(self, x: Value, output: Value, batch: int = 1, copies: bool = False) -> int:
        """For a kernel that writes `batch` pixels at a time, and first `copies` their patches or not."""
        rows, columns = (np.clip(axis.starts, 0, axis.input) for axis in (self.y, self.x))
        first = (np.arange(self.batches)[:, None] * self.y.input + rows)[..., None] * self.x.input + columns
        unread = np.append(first * self.channels * x.dtype.itemsize, x.nbytes)
        unread = np.minimum.accumulate(unread[::-1])[::-1]
        starts = np.arange(0, self.pixels, batch)
        ends = np.minimum(starts + batch, self.pixels)
        return int((ends * (output.nbytes // self.pixels) - unread[ends if copies else starts]).max())


@dataclass(frozen=True)
class Product:
    """One convolution, whatever operator it comes from, with all that is fused into it."""

    output: Value
    x: Value
    weights: Value  # OHWI, or HWC if it is depthwise.
    bias: Value
    window: Geometry
    scaling: Scaling
    input_zp: int
    weight_zp: int = 0
    weight_batches: int = 1

    @property
    def channels(self) -> int:
        return self.output.numel // self.window.pixels

    @property
    def is_packable(self) -> bool:
        is_plain = self.output.dtype.itemsize <= 2 and (self.weight_zp, self.weight_batches) == (0, 1)
        has_kernel = not self.scaling.double_round or self.x.dtype == self.output.dtype == torch.int8
        return is_plain and has_kernel and self.weights.data is not None and self.bias.data is not None

    def kernel(self, name: str) -> str:
        return name + "_twice" * self.scaling.double_round

    def wide(self, kernel: str, work_bytes: int, lead: int) -> Layer:
        parameters = [self.channels, self.input_zp, self.weight_zp, self.weight_batches, *self.scaling.parameters]
        inputs = [self.x, self.weights, self.bias, self.scaling.table]
        return Layer(kernel, self.output, inputs, [*self.window.parameters, *parameters], work_bytes, {0: lead})


def select_pool(selection: Selection, node: Node[attributes.Pool]) -> list[Layer]:
    x, window = _windowed(node, node.attrs.kernel)
    zero_points = [node.attrs.input_zp, node.attrs.output_zp]
    return [_pool(node.op.removesuffix("2d"), node.output, x, window, [*zero_points, 0, 0, 0])]


def select_conv2d(selection: Selection, node: Node, output: Value, scaling: Scaling) -> list[Layer]:
    _, weights, bias = node.inputs
    x, window = _windowed(node, weights.shape[1:3])
    return [_conv(selection.isa, Product(output, x, weights, bias, window, scaling, node.attrs.input_zp))]


def select_depthwise(selection: Selection, node: Node, output: Value, scaling: Scaling) -> list[Layer]:
    _, weights, bias = node.inputs
    x, window = _windowed(node, weights.shape[:2])
    layers: list[Layer] = []
    x = gathered(selection, Strided.of(x).repeated(4, weights.shape[3]), (*x.shape[:3], output.shape[3]), layers)
    window = replace(window, channels=x.shape[3])
    product = Product(output, x, weights, bias, window, scaling, node.attrs.input_zp)
    return [*layers, _as_pool(product) or _depthwise(selection.isa, product)]


def select_matmul(selection: Selection, node: Node, output: Value, scaling: Scaling) -> list[Layer]:
    a, b = node.inputs
    batches, rows, depth = a.shape
    layers: list[Layer] = []
    weights = gathered(selection, view_of(selection, b).permuted((0, 2, 1)), (b.numel,), layers)
    window = Geometry(batches, Extent(rows, rows), Extent(1, 1), depth)
    zero_points = (node.attrs.a_zp, node.attrs.b_zp)
    product = Product(output, a, weights, _NO_BIAS, window, scaling, *zero_points, batches)
    if a.dtype != torch.int8 or not scaling.is_simple or product.is_packable:
        return [*layers, _conv(selection.isa, product)]
    parameters = [batches, rows, b.shape[2], depth, *zero_points, *scaling.multiplier, *scaling.shift, *scaling.range]
    return [*layers, Layer("matmul", output, [a, weights], parameters, 2 * BLOCK_BYTES + depth)]


def _windowed(node: Node, kernel: Sequence[int]) -> tuple[Value, Geometry]:
    """TOSA needs the rows and columns that a stride never reaches to be sliced off. The kernels do not."""
    x, window, crop = node.inputs[0], Geometry.of(node, kernel), producer(node.inputs[0], "slice")
    if crop and not any(crop.attrs.start) and (whole := crop.inputs[0]).shape[::3] == x.shape[::3]:
        pairs = list(zip((window.y, window.x), whole.shape[1:3]))
        if all(axis.input == size or axis.starts[-1] + axis.extent <= axis.input for axis, size in pairs):
            rows, columns = (replace(axis, input=size) for axis, size in pairs)
            return whole, replace(window, y=rows, x=columns)
    return x, window


def _pool(kernel: str, output: Value, x: Value, window: Geometry, parameters: list[int]) -> Layer:
    return Layer(kernel, output, [x], [*window.parameters, *parameters], leads={0: window.lead(x, output)})


def _as_pool(product: Product) -> Layer | None:
    """A mean comes as a depthwise convolution with weights of 1."""
    window, x, scaling, weights, bias = product.window, product.x, product.scaling, product.weights, product.bias
    if weights.data is None or bias.data is None or (weights.data != 1).any() or bias.data.any():
        return None
    limits = torch.iinfo(x.dtype)
    if product.output.dtype != x.dtype or (scaling.low, scaling.high) != (limits.min, limits.max):
        return None
    if not scaling.is_simple or scaling.multiplier == (0,) or not (window.y.is_never_empty and window.x.is_never_empty):
        return None
    if (scales := scaling.in_32_bits(np.array([window.y.kernel * window.x.kernel << limits.bits]))) is None:
        return None
    return _pool("avg_pool", product.output, x, window, [product.input_zp, scaling.output_zp, *scales[0]])


def _conv(isa: Isa, product: Product) -> Layer:
    window, x, output = product.window, product.x, product.output
    depth, size = window.depth, x.dtype.itemsize
    packed = _pack_conv(isa, product) if product.is_packable else None
    if packed is None:
        return product.wide("wide_conv", 2 * depth, window.lead(x, output, copies=True))
    slack = 0 if isa is Isa.HELIUM else -depth % isa.depth_step(size)
    direct = window.is_direct and not slack
    # A larger batch spreads the cost of starting on each group of weights, and takes more memory.
    least, most = {Isa.HELIUM: (4, 16), Isa.DSP: (3, 12), Isa.PORTABLE: (1, 8)}[isa]
    batch = most if direct else min(max(_PATCH_BYTES // (depth * size * least), 1) * least, most)
    batch = min(batch, window.pixels)
    int16_bytes = 2 * (depth + slack) * (3 if batch >= 3 else 1) if isa is Isa.DSP else 0
    work_bytes = int16_bytes + (0 if direct else (batch * depth + slack) * size)
    parameters = [*window.parameters, product.channels, product.input_zp, *product.scaling.range, batch, direct]
    leads = {0: window.lead(x, output, batch, not direct)}
    return Layer(product.kernel("conv"), output, [x, *packed], parameters, work_bytes, leads)


def _depthwise(isa: Isa, product: Product) -> Layer:
    window, x, output = product.window, product.x, product.output
    packed = _pack_depthwise(isa, product) if product.is_packable else None
    if packed is None:
        return product.wide("wide_depthwise", 0, window.lead(x, output))
    pixel = window.channels * x.dtype.itemsize
    y, width = window.y, (window.x.output - 1) * window.x.stride + window.x.extent
    work_bytes = 4 * aligned(y.kernel * window.x.kernel, 3) + y.extent * width * pixel + 16
    rows_read = np.arange(window.batches)[:, None] * y.input + np.clip(y.starts + y.extent, 0, y.input)
    written = np.arange(1, rows_read.size + 1) * (output.nbytes // rows_read.size)
    lead = int((written - rows_read.ravel() * window.x.input * pixel).max())
    parameters = [*window.parameters, product.input_zp, *product.scaling.range]
    return Layer(product.kernel("depthwise"), output, [x, packed], parameters, work_bytes, {0: lead})


def _pack_conv(isa: Isa, product: Product) -> tuple[Value, Value] | None:
    """In the order that gemm.h describes."""
    weights, input_size = np.asarray(product.weights.data).reshape(-1, product.window.depth), product.x.dtype.itemsize
    lanes, step = isa.group_channels, isa.depth_step(input_size)
    if (constants := _constants(product, weights, lanes)) is None:
        return None
    grouped = _padded(weights, lanes, step).reshape(len(constants), lanes, -1)
    if isa is Isa.HELIUM:
        grouped = grouped.reshape(len(grouped), lanes, -1, step).transpose(0, 2, 1, 3)
    elif isa is Isa.DSP and input_size == 1:
        grouped = grouped.reshape(len(grouped), lanes, -1, 2, 2).transpose(0, 2, 4, 3, 1)
    else:
        grouped = grouped.transpose(0, 2, 1)
    return _joined(grouped), _joined(constants[..., 0].astype("<i4"), *_scales(isa, constants))


def _pack_depthwise(isa: Isa, product: Product) -> Value | None:
    """In the order that depthwise.cc describes."""
    weights = np.asarray(product.weights.data).reshape(-1, product.window.channels).T
    lanes = 8 if isa is Isa.HELIUM else 4
    if (constants := _constants(product, weights, lanes)) is None:
        return None
    grouped = _padded(weights, lanes, 3).reshape(len(constants), lanes, -1).transpose(0, 2, 1)
    if isa is not Isa.HELIUM:
        return _joined(constants[..., 0].astype("<i4"), grouped.astype("<i2"), *_scales(isa, constants))
    even, odd = constants[:, 0::2], constants[:, 1::2]
    biases = np.concatenate([even, odd], axis=1)[..., 0].astype("<i4")
    return _joined(biases, grouped, *_scales(isa, even), *_scales(isa, odd))


def _constants(product: Product, weights: Array, lanes: int) -> Array | None:
    """By group and lane: the bias less the zero point's share, the multiplier, and the left and right shifts."""
    bias, zp = np.asarray(product.bias.data, np.int64), product.input_zp
    gains = np.abs(weights, dtype=np.int16).sum(axis=1, dtype=np.int64)
    bounds = np.abs(bias) + gains * ((1 << 8 * product.x.dtype.itemsize - 1) + abs(zp))
    if (scales := product.scaling.in_32_bits(bounds)) is None:
        return None  # 32 bits are too few for the sums and their scaling.
    rows = np.column_stack([bias - zp * weights.sum(axis=1, dtype=np.int64), scales])
    return _padded(rows, lanes, 1).reshape(-1, lanes, 4)


def _scales(isa: Isa, constants: Array) -> list[Array]:
    _, multiplier, left, right = constants.transpose(2, 0, 1)
    return [multiplier.astype("<i4"), left.astype(np.int8), (~right if isa is Isa.HELIUM else right).astype(np.int8)]


def _padded(matrix: Array, row_step: int, column_step: int) -> Array:
    padded = np.zeros((aligned(matrix.shape[0], row_step), aligned(matrix.shape[1], column_step)), matrix.dtype)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded


def _joined(*fields: Array) -> Value:
    """For each group, its part of every field."""
    rows = [np.ascontiguousarray(field).reshape(len(field), -1).view(np.uint8) for field in fields]
    return Value.constant(torch.from_numpy(np.concatenate(rows, axis=1).reshape(-1).view("<i4")))
