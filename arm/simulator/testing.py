"""Seeded random TOSA graphs, one family for each kind of operation that Vela emits."""

import random
from collections.abc import Callable

import torch
from torch import int8, int16, int32, uint8

from arm.graph.ir import INT4, INT48, Shape, Value
from arm.tosa.testing import Sketch, random_tensor

FAMILIES: dict[str, Callable[["RandomSketch"], Value]] = {}


def family(build: Callable[["RandomSketch"], Value]) -> Callable[["RandomSketch"], Value]:
    FAMILIES[build.__name__] = build
    return build


class RandomSketch(Sketch):
    def __init__(self, name: str, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        generator = random.Random(f"{name} {seed}")
        self.between, self.sampled = generator.randint, generator.sample
        self.pick = lambda *choices: generator.choice(choices)
        FAMILIES[name](self)

    def narrow(self) -> torch.dtype:
        return self.pick(int8, int16)

    def tensor(self) -> Shape:
        return tuple(self.pick(1, 2, 3, 5, 8, 18) for _ in range(self.between(1, 4)))

    def broadcast(self, shape: Shape) -> list[Shape]:
        """Two operands' shapes."""
        other = self.pick(shape, shape, (1,) * len(shape), tuple(self.pick(1, size) for size in shape))
        return self.sampled([shape, other], 2)

    def zero_point(self, dtype: torch.dtype) -> int:
        return {int8: self.between(-128, 127), uint8: self.between(0, 255)}.get(dtype, 0)

    def scaled(self, x: Value, dtype: torch.dtype, shift: int, per_channel: bool = False, **attrs: int) -> Value:
        """By about 1 / 2**shift."""
        bits, count = 15 if x.dtype == INT48 else 31, x.shape[-1] if per_channel else 1
        attrs = {"double_round": x.dtype != INT48 and self.pick(False, True), **attrs}
        return self.op(
            "rescale",
            x,
            dtype=dtype,
            multiplier=tuple(self.between(1 << bits - 1, (1 << bits) - 1) for _ in range(count)),
            shift=tuple(bits + shift + self.between(-1, 1) for _ in range(count)),
            output_zp=self.zero_point(dtype) // 2,
            **attrs,
        )

    def activated(self, x: Value) -> Value:
        kind, top = self.pick("none", "clamp", "table"), torch.iinfo(x.dtype).max
        if kind == "clamp":
            return self.op("clamp", x, min=self.between(-top, 0), max=self.between(0, top))
        return self.looked_up(x) if kind == "table" else x

    def looked_up(self, x: Value, wide: bool = False) -> Value:
        if x.dtype == int8:
            return self.op("table", x, table=random_tensor((256,), int8))
        y = self.op("table", x, dtype=int32, table=random_tensor((513,), int16, -16000, 16000))
        return y if wide else self.op("rescale", y, dtype=int16, multiplier=(1 << 30,), shift=(37,))

    def window(self, kernel: Shape, dilation: Shape = (1, 1), padded: bool = True) -> tuple[Shape, dict[str, Shape]]:
        """An input's height and width, and a stride and padding that suit it."""
        stride, pad, sizes = (self.between(1, 3), self.between(1, 3)), [], []
        for taps, gap, step in zip(kernel, dilation, stride):
            span = (taps - 1) * gap + 1
            pad += [self.between(0, (span - 1) // 2) * padded for _ in range(2)]
            sizes.append(self.between(0, 6) * step + span - sum(pad[-2:]))
        return tuple(sizes), {"stride": stride, "pad": tuple(pad)}

    def convolved(self, op: str, x: Value, weights: Shape, channels: int, **attrs: Shape) -> Value:
        wide, limit = int32 if x.dtype == int8 else INT48, self.pick(1, 7, 127, 127)
        w = self.constant(weights, INT4 if limit == 7 and x.dtype == int8 else int8, -limit, limit)
        assert w.data is not None
        w.data *= torch.rand(weights) < self.pick(0.03, 0.4, 1, 1)  # Sparse weights are stored as runs of zeros.
        bias = self.constant((channels,), wide, -50 * limit, 50 * limit)
        total = self.op(op, x, w, bias, dtype=wide, input_zp=self.zero_point(x.dtype), **attrs)
        shift = limit.bit_length() + (w.numel // channels).bit_length() // 2 - 1
        return self.activated(self.scaled(total, x.dtype, shift, self.pick(False, True)))


@family
def convolution(s: RandomSketch) -> Value:
    kernel, dilation = (s.pick(1, 1, 2, 3, 5, 9), s.pick(1, 1, 3, 4, 10)), (s.pick(1, 1, 2), s.pick(1, 1, 2))
    (size, window), inputs, outputs = s.window(kernel, dilation), s.pick(1, 3, 8, 17, 32, 70), s.pick(1, 5, 16, 33, 140)
    x = s.input((s.pick(1, 1, 2), *size, inputs), s.narrow())
    return s.convolved("conv2d", x, (outputs, *kernel, inputs), outputs, dilation=dilation, **window)


@family
def depthwise(s: RandomSketch) -> Value:
    kernel, dilation = (s.pick(1, 2, 3, 5, 9), s.pick(1, 3, 4, 10)), (s.pick(1, 1, 2), s.pick(1, 1, 2))
    (size, window), channels, copies = s.window(kernel, dilation), s.pick(1, 3, 8, 17, 140), s.pick(1, 1, 1, 2)
    x = s.input((1, *size, channels), s.narrow())
    return s.convolved(
        "depthwise_conv2d", x, (*kernel, channels, copies), channels * copies, dilation=dilation, **window
    )


@family
def transposed_convolution(s: RandomSketch) -> Value:
    x = s.input((s.pick(1, 1, 2), s.between(2, 9), s.between(2, 9), s.pick(1, 3, 16, 21)))
    kernel, outputs = (s.between(2, 5), s.between(2, 5)), s.pick(1, 5, 20)
    out_pad = tuple(-s.between(0, (kernel[i // 2] - 1) // 2) for i in range(4))
    stride = s.pick((1, 1), (2, 2), (2, 2))
    return s.convolved("transpose_conv2d", x, (outputs, *kernel, x.shape[3]), outputs, out_pad=out_pad, stride=stride)


@family
def network(s: RandomSketch) -> Value:
    """Large enough that, when Vela saves memory, it runs the layers in stripes through rolling buffers."""
    x = s.input((1, s.between(24, 40), s.between(8, 20), 3), s.narrow())
    for channels in (s.pick(24, 48), s.pick(16, 40), 4):
        window = {"pad": (1, 1, 1, 1), "stride": (1, 1), "dilation": (1, 1)}
        x = s.convolved("conv2d", x, (channels, 3, 3, x.shape[3]), channels, **window)
        if s.pick(False, True):
            x = s.convolved("depthwise_conv2d", x, (3, 3, channels, 1), channels, **window)
    return x


@family
def pool(s: RandomSketch) -> Value:
    op, dtype, padded = s.pick("avg_pool2d", "max_pool2d"), s.narrow(), s.pick(False, True)
    kernel = s.between(1, 8 if padded else 14), s.between(1, 8 if padded else 14)
    size, window = s.window(kernel, padded=padded)
    points = {"input_zp": s.zero_point(dtype), "output_zp": s.zero_point(dtype)} if op == "avg_pool2d" else {}
    return s.activated(s.op(op, s.input((1, *size, s.pick(1, 7, 20)), dtype), kernel=kernel, **window, **points))


@family
def rescale(s: RandomSketch) -> Value:
    source, target = s.pick(
        *[(a, b) for a in (int8, int16, int32) for b in (int8, int16, int32)], (uint8, int8), (int8, uint8)
    )
    shift = {int8: 8, uint8: 8, int16: 16, int32: 21}
    x = s.input(s.tensor(), source)
    return s.scaled(x, target, shift[source] - shift[target], s.pick(False, True), input_zp=s.zero_point(source))


@family
def scaled_sum(s: RandomSketch) -> Value:
    """The form that Vela makes one operation of: the larger operand is shifted left, and the other is scaled."""
    dtype, operands = s.narrow(), []
    headroom = 19 if dtype == int8 else 14
    for shape, multiplier in zip(s.broadcast(s.tensor()), s.sampled([1 << 30, s.between(1 << 27, 1 << 30)], 2)):
        scale = {"multiplier": (multiplier,), "shift": (30 - headroom,), "input_zp": s.zero_point(dtype)}
        operands.append(s.op("rescale", s.input(shape, dtype), dtype=int32, **scale))
    return s.activated(s.scaled(s.op(s.pick("add", "sub"), *operands), dtype, headroom + 1))


@family
def product(s: RandomSketch) -> Value:
    dtype = s.narrow()
    a, b = s.broadcast(s.tensor())
    y = s.op("mul", s.input(a, dtype), s.pick(s.input, s.constant)(b, dtype), dtype=int32)
    return s.scaled(y, dtype, 8 * dtype.itemsize - 1) if s.pick(False, True) else y


@family
def wide_elementwise(s: RandomSketch) -> Value:
    op = s.pick("add", "sub", "mul", "minimum", "maximum", "abs", "clz", "negate")
    if op in ("abs", "clz", "negate"):
        return s.op(op, s.input(s.tensor(), int32))
    attrs = {"shift": s.between(10, 31)} if op == "mul" else {}
    return s.op(op, *(s.input(shape, int32) for shape in s.broadcast(s.tensor())), **attrs)


@family
def shift(s: RandomSketch) -> Value:
    values, amounts = s.broadcast(s.tensor())
    operands = s.input(values, int32), s.input(amounts, int32, 0, 10)
    if s.pick(False, True):
        return s.op("logical_left_shift", *operands)
    return s.op("arithmetic_right_shift", *operands, round=True)


@family
def table(s: RandomSketch) -> Value:
    x = s.input(s.tensor(), s.narrow())
    for _ in range(s.pick(0, 1, 10)):  # More than the shared RAM holds at once.
        x = s.looked_up(x)
    return s.looked_up(x, wide=s.pick(False, True))


@family
def reduction(s: RandomSketch) -> Value:
    op = s.pick("reduce_sum", "reduce_max", "reduce_min", "argmax")
    x = s.input(s.tensor(), {"reduce_sum": s.pick(int8, int16, int32), "argmax": int8}.get(op, s.narrow()))
    if op == "argmax":
        x = s.op("reshape", x, shape=(1, x.numel // x.shape[-1], x.shape[-1]))
        return s.op(op, x, dtype=int32, axis=2)
    if op == "reduce_sum" and x.dtype != int32:
        x = s.op("rescale", x, dtype=int32, multiplier=(1 << 30,), shift=(30,), input_zp=s.zero_point(x.dtype))
    y = s.op(op, x, axis=s.between(0, x.rank - 1))
    return s.scaled(y, s.narrow(), 4) if op == "reduce_sum" and s.pick(False, True) else y


@family
def matmul(s: RandomSketch) -> Value:
    batch, rows, inner, columns = s.between(1, 3), s.between(1, 9), s.pick(1, 5, 16, 40), s.between(1, 9)
    a, b = s.input((batch, rows, inner)), s.input((batch, inner, columns))
    y = s.op("matmul", a, b, dtype=int32, a_zp=s.zero_point(int8), b_zp=s.zero_point(int8))
    return s.scaled(y, s.narrow(), 9) if s.pick(False, True) else y


@family
def movement(s: RandomSketch) -> Value:
    x = s.input(s.tensor(), s.pick(int8, int16, int32))
    for op in s.sampled(["transpose", "concat", "slice", "pad", "tile", "reverse"], s.between(1, 2)):
        axis = s.between(0, x.rank - 1)
        if op == "transpose":
            x = s.op(op, x, perms=tuple(s.sampled(range(x.rank), x.rank)))
        elif op == "concat":
            x = s.op(op, x, s.input((*x.shape[:axis], s.between(1, 5), *x.shape[axis + 1 :]), x.dtype), axis=axis)
        elif op == "slice":
            start = tuple(s.between(0, size - 1) for size in x.shape)
            x = s.op(op, x, start=start, shape=tuple(s.between(1, size - at) for size, at in zip(x.shape, start)))
        elif op == "pad":
            x = s.op(op, x, padding=tuple((s.between(0, 2), s.between(0, 2)) for _ in x.shape), value=s.between(-9, 9))
        elif op == "tile":
            x = s.op(op, x, multiples=tuple(s.pick(1, 1, 2, 3) for _ in x.shape))
        elif axis < x.rank - 1 and x.dtype != int32:
            x = s.op(op, x, axis=axis)
        else:
            x = s.op("identity", x)
    return x


@family
def resize(s: RandomSketch) -> Value:
    x, times = s.input((1, s.between(2, 7), s.between(2, 7), s.pick(1, 5, 20)), s.narrow()), s.pick(2, 4, 8)
    centres = {"scale": (2 * times, 2) * 2, "offset": (1 - times,) * 2, "border": (times - 1,) * 2}
    corners = {"scale": (times, 1) * 2, "offset": (0, 0), "border": (0, 0)}
    return s.op("resize", x, mode="nearest", **s.pick(centres, corners))


@family
def cast(s: RandomSketch) -> Value:
    source, target = s.sampled([int8, int16, int32], 2)
    limit = min(torch.iinfo(source).max, torch.iinfo(target).max)
    return s.op("cast", s.input(s.tensor(), source, -limit - 1, limit), dtype=target)
