"""The shape of each operator's result, from its node and its inputs' shapes. Each function checks the attributes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from arm.base.errors import Unsupported
from arm.base.target import TOSA_MAX_WINDOW
from arm.ir import attributes as attrs
from arm.ir.graph import INT48, Node, Shape

UNSIGNED = {torch.uint8: torch.int8, torch.uint16: torch.int16}  # Only RESCALE knows them from the signed types.
_MAX_SCALE = 256


class InvalidIR(Exception):
    """No target could run this, so whatever made it has a bug."""


def need(condition: object, fault: str) -> None:
    if not condition:
        raise InvalidIR(fault)


def limit(condition: object, reason: str) -> None:
    """For what is well formed, but beyond TOSA at level 8K."""
    if not condition:
        raise Unsupported(reason)


def unsigned_ends(node: Node[attrs.Rescale]) -> tuple[bool, bool]:
    """Whether a RESCALE reads and writes unsigned integers."""
    reads, writes = node.inputs[0].dtype in UNSIGNED, node.output.dtype in UNSIGNED
    return reads or node.attrs.input_unsigned, writes or node.attrs.output_unsigned


def _ranks(rank: int, *shapes: Shape) -> None:
    need(all(len(shape) == rank for shape in shapes), f"needs tensors of {rank} dimensions")


def broadcast(node: Node, *shapes: Shape) -> Shape:
    _ranks(len(shapes[0]), *shapes)
    need(all(len(set(sizes) - {1}) <= 1 for sizes in zip(*shapes, strict=True)), f"cannot broadcast {shapes}")
    return tuple(max(sizes) for sizes in zip(*shapes, strict=True))


def _slide(node: Node[attrs.Window], sizes: Shape, kernel: Sequence[int]) -> list[int]:
    """How many places a window takes along each axis."""
    pad, stride, dilation = node.attrs.pad, node.attrs.stride, node.attrs.dilation
    need(len(pad) == 2 * len(sizes) and min(pad) >= 0 < min(stride), f"takes no padding {pad} with stride {stride}")
    limit(max(*pad, *stride) <= TOSA_MAX_WINDOW, f"takes no padding {pad} with stride {stride}")
    places = []
    for axis, (size, taps, step, gap) in enumerate(zip(sizes, kernel, stride, dilation, strict=True)):
        limit(taps * gap <= TOSA_MAX_WINDOW, f"takes no kernel of {taps} with dilation {gap}")
        travel = size + pad[2 * axis] + pad[2 * axis + 1] - (taps - 1) * gap - 1
        need(travel >= 0 and travel % step == 0, "needs its last window to end where the padded input ends")
        places.append(travel // step + 1)
    return places


def _channels(given: int, taken: int, made: int, bias: Shape) -> int:
    need(given == taken, f"has weights for {taken} channels, not {given}")
    need(tuple(bias) in ((made,), (1,)), f"has a bias of shape {bias} for {made} channels")
    return made


def conv(node: Node[attrs.Window], x: Shape, w: Shape, bias: Shape) -> Shape:
    _ranks(5 if node.op == "conv3d" else 4, x, w)
    return (x[0], *_slide(node, x[1:-1], w[1:-1]), _channels(x[-1], w[-1], w[0], bias))


def depthwise(node: Node[attrs.Window], x: Shape, w: Shape, bias: Shape) -> Shape:
    _ranks(4, x, w)
    return (x[0], *_slide(node, x[1:3], w[:2]), _channels(x[3], w[2], w[2] * w[3], bias))


def transpose_conv(node: Node[attrs.TransposedWindow], x: Shape, w: Shape, bias: Shape) -> Shape:
    _ranks(4, x, w)
    pad, stride = node.attrs.out_pad, node.attrs.stride
    limit(all(-w[1 + i // 2] < amount <= TOSA_MAX_WINDOW for i, amount in enumerate(pad)), f"takes no padding of {pad}")
    limit(max(*w[1:3], *stride) <= TOSA_MAX_WINDOW, f"takes no kernel {w[1:3]} with stride {stride}")
    sizes = [(x[1 + i] - 1) * stride[i] + pad[2 * i] + pad[2 * i + 1] + w[1 + i] for i in (0, 1)]
    return (x[0], *sizes, _channels(x[3], w[3], w[0], bias))


def pool(node: Node[attrs.Pool], x: Shape) -> Shape:
    _ranks(4, x)
    kernel = node.attrs.kernel
    limit(all(amount < kernel[i // 2] for i, amount in enumerate(node.attrs.pad)), "pads less than its kernel")
    return (x[0], *_slide(node, x[1:3], kernel), x[3])


def matmul(node: Node, a: Shape, b: Shape) -> Shape:
    _ranks(3, a, b)
    need(a[0] == b[0] and a[2] == b[1], f"cannot multiply {a} by {b}")
    return (*a[:2], b[2])


def fft(node: Node, x: Shape, *imaginary: Shape) -> Shape:
    _ranks(3, x)
    limit(all(n.bit_count() == 1 and n <= TOSA_MAX_WINDOW for n in x[1:]), f"needs powers of two to {TOSA_MAX_WINDOW}")
    need(all(shape == x for shape in imaginary), "needs real and imaginary parts of one shape")
    return x if imaginary else (*x[:2], x[2] // 2 + 1)


def along_axis(node: Node[attrs.Axis], x: Shape, *size: int) -> Shape:
    axis = node.attrs.axis
    need(0 <= axis < len(x), f"has no axis {axis} in {x}")
    return (*x[:axis], *size, *x[axis + 1 :])


def reverse(node: Node[attrs.Axis], x: Shape) -> Shape:
    along_axis(node, x)
    return x


def concat(node: Node[attrs.Axis], *parts: Shape) -> Shape:
    need(len({along_axis(node, part) for part in parts}) == 1, f"cannot join {parts}")
    return along_axis(node, parts[0], sum(part[node.attrs.axis] for part in parts))


def _per_axis(items: Sequence[Any], x: Shape) -> list[tuple[int, Any]]:
    need(x and len(items) == len(x), f"needs a dimension or more, and one of {items} for each")
    return list(zip(x, items))


def tile(node: Node[attrs.Tile], x: Shape) -> list[int]:
    return [size * times for size, times in _per_axis(node.attrs.multiples, x)]


def pad(node: Node[attrs.Pad], x: Shape) -> list[int]:
    need(all(min(pair) >= 0 for pair in node.attrs.padding), "takes no negative padding")
    return [size + sum(pair) for size, pair in _per_axis(node.attrs.padding, x)]


def slice_(node: Node[attrs.Slice], x: Shape) -> Shape:
    _ranks(len(x), node.output.shape)
    spans = zip(_per_axis(node.attrs.start, x), node.output.shape, strict=True)
    need(all(0 <= start <= size - length for (size, start), length in spans), "reaches outside its input")
    return node.output.shape


def transpose(node: Node[attrs.Transpose], x: Shape) -> list[int]:
    perms = [axis for _, axis in _per_axis(node.attrs.perms, x)]
    need(sorted(perms) == list(range(len(x))), f"takes no order {perms}")
    return [x[axis] for axis in perms]


def reshape(node: Node, x: Shape) -> Shape:
    need(math.prod(x) == node.output.numel, f"cannot turn {x} into {node.output.shape}")
    return node.output.shape


def gather(node: Node, values: Shape, indices: Shape, *updates: Shape) -> Shape:
    need(len(values) == 3 and len(indices) == 2 and values[0] == indices[0], "needs values NKC and indices NW")
    picked = (*indices, values[2])
    need(all(shape == picked and indices[1] <= values[1] for shape in updates), "needs updates NWC, with W <= K")
    return values if updates else picked


def resize(node: Node[attrs.Resize], x: Shape) -> Shape:
    _ranks(4, x)
    sizes = []
    for i in (0, 1):
        up, down = node.attrs.scale[2 * i : 2 * i + 2]
        offset, border = node.attrs.offset[i], node.attrs.border[i]
        limit(0 < up <= 2048 and 0 < down < 16 * up and up // down <= _MAX_SCALE, f"takes no scale of {up}/{down}")
        limit(-up <= offset < 16 * up and -16 * up <= border < up, f"takes no offset {offset} with border {border}")
        travel = (x[1 + i] - 1) * up - offset + border
        need(travel % down == 0, "needs a whole number of steps")
        sizes.append(travel // down + 1)
    limit(max(*x[1:3], *sizes) < 16384, "takes sides below 16384")
    accumulates = node.attrs.mode == "bilinear" and not node.output.dtype.is_floating_point
    need(accumulates == (node.output.dtype != node.inputs[0].dtype), "changes type only for bilinear integers")
    return (x[0], *sizes, x[3])


def rescale(node: Node[attrs.Rescale], x: Shape) -> Shape:
    multiplier, shift = node.attrs.multiplier, node.attrs.shift
    wide, unsigned = node.inputs[0].dtype == INT48, unsigned_ends(node)
    need(len(multiplier) == len(shift) and len(shift) in (1, *x[-1:]), "needs one scale, or one for each channel")
    need(min(multiplier) >= 0 and max(multiplier) < 1 << (15 if wide else 31), "has a multiplier out of range")
    need(2 <= min(shift) <= max(shift) <= 62, "takes shifts from 2 to 62")
    need(not (wide and node.attrs.double_round), "cannot round int48 twice")
    ends = (node.inputs[0], node.output)
    narrow = all(value.dtype.itemsize <= 2 for value in ends)
    limit(not any(unsigned) or (narrow and not all(unsigned)), "converts unsigned types only to or from int8 and int16")
    for name, value, is_unsigned in zip(("input_zp", "output_zp"), ends, unsigned, strict=True):
        zero_point = getattr(node.attrs, name)
        if value.dtype.itemsize == 1:
            need(0 <= zero_point + 128 * (not is_unsigned) <= 255, f"takes no {name} of {zero_point}")
        else:
            need(zero_point in (0, 32768 * is_unsigned), f"takes no {name} of {zero_point}")
    return x


def table(node: Node[attrs.Table], x: Shape) -> Shape:
    table, dtype = node.attrs.table, node.inputs[0].dtype
    length = 256 if dtype == torch.int8 else 513
    need(table.dtype == dtype and table.shape == (length,), f"needs {length} entries of its input's type")
    steps = table.int().diff()
    need(steps.min() >= -32768 and steps.max() <= 32767, "needs neighbouring entries that differ by an int16")
    return x


def clamp(node: Node[attrs.Clamp], x: Shape) -> Shape:
    low, high, dtype = node.attrs.min, node.attrs.max, node.output.dtype
    fits = dtype.is_floating_point or (torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)
    need(low <= high and fits, f"takes no range from {low} to {high}")
    return x


def mul(node: Node[attrs.Mul], a: Shape, b: Shape) -> Shape:
    shift = node.attrs.shift
    need(0 <= shift <= (63 if node.inputs[0].dtype == torch.int32 else 0), f"takes no shift of {shift}")
    return broadcast(node, a, b)


def sum_(node: Node[attrs.Sum], x: Shape) -> list[int]:
    need(set(node.attrs.axes) <= set(range(len(x))), f"has no axes {node.attrs.axes} in {x}")
    return [1 if axis in node.attrs.axes else size for axis, size in enumerate(x)]
