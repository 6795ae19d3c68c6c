"""Seeded random TOSA graphs for the tests. Layers come in chains, so that outputs are planned over inputs."""

import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import int8, int16, int32

from arm.ir.graph import INT4, INT48, Value
from arm.testing.sketch import Sketch, random_tensor

CHANNELS = (1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 35)


class RandomSketch(Sketch):
    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        chance = random.Random(seed)
        self.pick, self.between, self.shuffled = chance.choice, chance.randint, chance.sample

    def one_in(self, count: int) -> bool:
        return self.between(1, count) == 1

    def zero_point(self, dtype: torch.dtype) -> int:
        return self.pick((-128, 127, 0, *[self.between(-40, 40)] * 6)) if dtype == int8 else 0

    def image(self, dtype: torch.dtype) -> Value:
        return self.input((self.pick((1, 1, 2)), self.between(1, 11), self.between(1, 11), self.pick(CHANNELS)), dtype)

    def scaled(self, x: Value, dtype: torch.dtype, right: int, channels: int = 1, **attrs: Any) -> Value:
        """Rescaled by about 2**-right."""
        bits = 15 if x.dtype == INT48 else 31
        multiplier = tuple(self.between(1 << (bits - 1), (1 << bits) - 1) for _ in range(channels))
        shift = tuple(bits + right + self.between(0, 1) for _ in multiplier)
        attrs = {"input_zp": self.zero_point(x.dtype), "output_zp": self.zero_point(dtype)} | attrs
        return self.op("rescale", x, dtype=dtype, multiplier=multiplier, shift=shift, **attrs)

    def narrowed(self, x: Value, dtype: torch.dtype, right: int, channels: int = 1) -> Value:
        twice = x.dtype == int32 and self.one_in(10)
        x = self.scaled(x, dtype, right, self.pick((1, channels, channels)), double_round=twice)
        if self.one_in(4):
            x = self.op("clamp", x, min=self.between(-128, -20), max=self.between(20, 127))
        return self.op("table", x, table=random_tensor((256,), int8)) if dtype == int8 and self.one_in(8) else x

    def slide(self, sizes: tuple[int, ...], is_pool: bool = False) -> tuple[list[int], dict[str, Any]]:
        """A kernel's size, and attributes with which its last window ends where the padded input does."""
        kernel, pad, stride, dilation = (list[int]() for _ in range(4))
        shape = self.pick(("pointwise", "whole", "any", "any", "any", "any"))
        for size in sizes:
            taps, step, gap = self.between(1, 5), self.pick((1, 1, 2, 3)), 1 if is_pool else self.pick((1, 1, 2))
            extent = (taps - 1) * gap + 1
            before = self.between(0, extent - is_pool)
            after = max(self.between(0, extent // 2), extent - size - before)
            after += -(size + before + after - extent) % step
            if shape != "any" or (is_pool and after >= taps):
                taps, step, gap, before, after = size if shape == "whole" else 1, 1, 1, 0, 0
            kernel, pad, stride, dilation = [*kernel, taps], [*pad, before, after], [*stride, step], [*dilation, gap]
        return kernel, {"pad": tuple(pad), "stride": tuple(stride)} | ({} if is_pool else {"dilation": tuple(dilation)})

    def convolved(self, op: str, x: Value) -> Value:
        kernel, attrs = self.slide(x.shape[1:-1])
        channels, depth = self.pick(CHANNELS), math.prod(kernel) * x.shape[-1]
        shape = (channels, *kernel, x.shape[-1])
        if op == "depthwise_conv2d":
            shape = (*kernel, x.shape[-1], self.pick((1, 1, 1, 2)))
            channels, depth = shape[2] * shape[3], math.prod(kernel)
        wide = int32 if x.dtype == int8 else INT48
        # Small weights need a scale near 1, and so a shift to the left in the kernels.
        limit = self.pick((127, 127, 127, 7, 1))
        make = self.input if self.one_in(12) and limit != 7 else self.constant
        weights = make(shape, INT4 if limit == 7 and wide == int32 else int8, -limit - 1 * (limit != 7), limit)
        bias = self.constant((self.pick((1, channels, channels)),), wide, -40 * limit, 40 * limit)
        total = self.op(op, x, weights, bias, dtype=wide, input_zp=self.zero_point(x.dtype), **attrs)
        dtype = self.pick((x.dtype, x.dtype, x.dtype, int8, int16))
        right = (limit * math.isqrt(depth)).bit_length() - 1 + 8 * (x.dtype.itemsize - dtype.itemsize)
        return self.narrowed(total, dtype, right, channels)

    def pooled(self, op: str, x: Value) -> Value:
        kernel, attrs = self.slide(x.shape[1:3], is_pool=True)
        if op == "avg_pool2d":
            attrs |= {"input_zp": self.zero_point(x.dtype), "output_zp": self.zero_point(x.dtype)}
        return self.op(op, x, kernel=tuple(kernel), **attrs)

    def averaged(self, x: Value) -> Value:
        (kernel, attrs), wide = self.slide(x.shape[1:3], is_pool=self.one_in(2)), int32 if x.dtype == int8 else INT48
        ones, zero = self.constant((*kernel, x.shape[3], 1), int8, 1, 1), self.constant((1,), wide, 0, 0)
        attrs = {"dilation": (1, 1), "input_zp": self.zero_point(x.dtype), **attrs}
        total = self.op("depthwise_conv2d", x, ones, zero, dtype=wide, **attrs)
        return self.narrowed(total, x.dtype, math.prod(kernel).bit_length() - 2)

    def cropped(self, x: Value) -> Value:
        shape = (x.shape[0], *(max(size - self.between(0, 1), 1) for size in x.shape[1:3]), x.shape[3])
        return self.op("slice", x, start=(0, 0, 0, 0), shape=shape) if self.one_in(4) else x

    def added(self, a: Value, b: Value) -> Value:
        left = self.pick((0, 1, 14) if a.dtype == int16 else (0, 1, 19, 19, 21))
        terms = (self.scaled(x, int32, self.between(0, 2) - left) for x in (a, b))
        return self.narrowed(self.op(self.pick(("add", "add", "add", "sub")), *terms), a.dtype, left)

    def moved(self, x: Value) -> Value:
        axis, rank = self.between(0, x.rank - 1), x.rank
        match self.pick(("transpose", "transpose", "slice", "pad", "tile", "reverse", "concat", "reshape", "reshape")):
            case "transpose":
                return self.op("transpose", x, perms=tuple(self.shuffled(range(rank), rank)))
            case "slice":
                start = tuple(self.pick((0, 0, self.between(0, size - 1))) for size in x.shape)
                return self.op("slice", x, start=start, shape=tuple(n - at for n, at in zip(x.shape, start)))
            case "pad":
                padding = tuple((self.pick((0, 0, 2)), self.pick((0, 0, 1))) for _ in x.shape)
                return self.op("pad", x, padding=padding, value=self.between(-9, 9))
            case "tile":
                return self.op("tile", x, multiples=tuple(self.between(1, 2) for _ in x.shape))
            case "reverse":
                return self.op("reverse", x, axis=axis)
            case "concat":
                return self.op("concat", x, self.constant(x.shape, x.dtype), *[x] * self.one_in(2), axis=axis)
        return self.op("reshape", x, shape=self.pick((x.shape[::-1], (*x.shape[:axis], math.prod(x.shape[axis:])))))


def convolutions(s: RandomSketch) -> None:
    x = s.image(s.pick((int8, int8, int8, int8, int16)))
    for _ in range(3):
        x = s.convolved(s.pick(("conv2d", "depthwise_conv2d")), s.cropped(x))


def pools(s: RandomSketch) -> None:
    x = s.input((1, 18, 17, 6)) if s.one_in(4) else s.image(s.pick((int8, int8, int16)))
    for _ in range(3):
        x = s.averaged(x) if s.one_in(3) else s.pooled(s.pick(("avg_pool2d", "max_pool2d")), s.cropped(x))


def residuals(s: RandomSketch) -> None:
    x = s.image(s.pick((int8, int8, int8, int16)))
    y = s.added(x, s.input(x.shape, x.dtype))
    z = s.added(s.conv(y, x.shape[3]), y)
    s.added(z, s.pick((x, z, s.constant((1, 1, 1, x.shape[3]), x.dtype))))


def products(s: RandomSketch) -> None:
    dtype, batches, depth = s.pick((int8, int8, int16)), s.between(1, 3), s.pick((*CHANNELS, 64))
    x = s.scaled(s.input((batches, s.between(1, 9), depth), dtype), dtype, 0)
    y = s.pick((s.input, s.input, s.constant))((batches, depth, s.pick((*CHANNELS, 131))), dtype)
    y = s.op("transpose", x, perms=(0, 2, 1)) if s.one_in(4) else y
    a_zp, b_zp = s.zero_point(dtype), s.zero_point(dtype)
    total = s.op("matmul", x, y, dtype=int32 if dtype == int8 else INT48, a_zp=a_zp, b_zp=b_zp)
    s.scaled(s.narrowed(total, dtype, 8 * dtype.itemsize + 1), dtype, 0)


def moves(s: RandomSketch) -> None:
    outer = [s.between(1, 4) for _ in range(s.between(0, 4))]
    x = s.input((*outer, s.pick((1, 3, 9))), s.pick((int8, int16, int32)))
    for _ in range(6):
        x = s.moved(x) if x.numel < 2000 else x
        x = s.op("bitwise_not", x) if s.one_in(3) else x


def resizes(s: RandomSketch) -> None:
    x, mode = s.image(s.pick((int8, int8, int16))), s.pick(("nearest", "bilinear", "bilinear"))
    ups, downs = [s.between(3, 8) for _ in "yx"], [s.between(2, 3) for _ in "yx"]
    offset = [s.between(-up, 0) for up in ups]
    border = [(at - (n - 1) * up) % down for n, up, down, at in zip(x.shape[1:3], ups, downs, offset)]
    attrs = {"scale": (ups[0], downs[0], ups[1], downs[1]), "offset": tuple(offset), "border": tuple(border)}
    dtype = x.dtype if mode == "nearest" else int32 if x.dtype == int8 else INT48
    s.narrowed(s.op("resize", x, dtype=dtype, mode=mode, **attrs), x.dtype, 4 * (mode == "bilinear"), x.shape[3])


def reductions(s: RandomSketch) -> None:
    x = s.input((s.pick((1, 3)), s.pick((1, 5, 70)), s.pick((1, 7, 131))), s.pick((int8, int16)))
    x = s.op("concat", x, s.op(s.pick(("reduce_max", "reduce_min")), x, axis=(axis := s.between(0, 2))), axis=axis)
    if s.one_in(4):
        s.op("argmax", x, dtype=int32, axis=s.between(0, 2))
    else:
        attrs: dict[str, Any] = {
            "multiplier": (s.pick((1 << 30, 3 << 29)),),
            "shift": (30,),
            "input_zp": s.zero_point(x.dtype),
        }
        s.op("reduce_sum", s.op("rescale", x, dtype=int32, **attrs), axis=s.between(0, 2))


def expressions(s: RandomSketch) -> None:
    """Every value stays within 16 bits, so that no result is undefined."""
    shape = (s.between(1, 3), s.between(1, 3), s.pick((1, 5, 64, 150)))

    def operand(dtype: torch.dtype, *limits: int) -> Value:
        return s.pick((s.input, s.constant))(tuple(s.pick((1, size, size)) for size in shape), dtype, *limits)

    values = [s.scaled(s.input(shape), int32, -6), s.op("cast", s.input(shape, int16), dtype=int32)]
    for _ in range(s.between(2, 9)):
        a, b = values[-1], s.pick((*values, operand(int32, -30000, 30000)))
        match s.between(0, 8):
            case 0:
                a = s.op(s.pick(("add", "sub", "maximum", "minimum", "bitwise_xor", "bitwise_and", "bitwise_or")), a, b)
            case 1:
                a = s.op("mul", a, operand(int32, -(1 << 30), 1 << 30), shift=s.pick((30, 31, 32, 33, 40)))
            case 2:
                a = s.op("mul", a, b, shift=s.between(12, 15))
            case 3:
                a = s.op("arithmetic_right_shift", a, operand(int32, 0, s.pick((2, 31))), round=s.one_in(2))
            case 4:
                a = s.op(
                    "select",
                    s.op(s.pick(("greater", "greater_equal", "equal")), a, b, dtype=torch.bool),
                    a,
                    b,
                    dtype=int32,
                )
            case 5:
                table = random_tensor((513,), int16, -16000, 16000)
                a = s.scaled(s.op("table", s.op("cast", a, dtype=int16), dtype=int32, table=table), int32, 6)
            case 6:
                a = s.scaled(s.op("table", s.scaled(a, int8, 7), table=random_tensor((256,), int8)), int32, -6)
            case 7:
                a = s.op("logical_left_shift", b, s.op("clz", s.op("bitwise_or", s.op("abs", a), operand(int32, 1, 9))))
            case 8:
                a = s.op("intdiv", s.op("negate", a), operand(int32, 1, 5))
        a = s.op("bitwise_xor", a, s.input(shape, int32, -30000, 30000))  # Many of those leave few different values.
        values.append(s.op("cast", s.op("cast", a, dtype=int16), dtype=int32))


FAMILIES: dict[Callable[[RandomSketch], None], int] = {
    convolutions: 90,
    pools: 40,
    residuals: 20,
    products: 24,
    moves: 40,
    resizes: 20,
    reductions: 20,
    expressions: 40,
}
