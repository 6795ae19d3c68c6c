"""Operators that only move elements."""

from collections.abc import Sequence
from typing import Any

import torch

from arm.compiler.lowering.indexing import take
from arm.compiler.lowering.rules import Lowering, aten, rule
from arm.ir.builder import Number
from arm.ir.graph import Value


@rule(aten.view.default, aten.alias.default, aten.clone.default)
def unchanged(b: Lowering, x: Value, *_: Any) -> Value:
    return x


@rule(aten.permute.default)
def permute(b: Lowering, x: Value, dims: Sequence[int]) -> Value:
    return b.transpose(x, dims)


@rule(aten.expand.default)
def expand(b: Lowering, x: Value, *_: Any) -> Value:
    return b.broadcast(x, b.shape)


@rule(aten.repeat.default)
def repeat(b: Lowering, x: Value, repeats: Sequence[int]) -> Value:
    return b.tile(b.with_rank(x, len(repeats)), repeats)


@rule(aten.slice.Tensor)
def slice_(b: Lowering, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return b.slice(x, dim, *slice(start, end, step).indices(x.shape[dim]))


@rule(aten.select.int)
def select(b: Lowering, x: Value, dim: int, index: int) -> Value:
    return b.slice(x, dim, index % x.shape[dim], index % x.shape[dim] + 1)


@rule(aten.cat.default)
def cat(b: Lowering, parts: Sequence[Value], dim: int) -> Value:
    return b.concat([b.convert(part, b.dtype) for part in parts], dim)


@rule(aten.stack.default)
def stack(b: Lowering, parts: Sequence[Value], dim: int) -> Value:
    dim %= len(b.shape)
    return cat(b, [b.reshape(part, (*part.shape[:dim], 1, *part.shape[dim:])) for part in parts], dim)


@rule(aten.slice_scatter.default)
def slice_scatter(b: Lowering, x: Value, new: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    size = x.shape[dim]
    start, end, step = slice(start, end, step).indices(size)
    if step == 1:
        return cat(b, [b.slice(x, dim, 0, start), new, b.slice(x, dim, max(start, end), size)], dim)
    order = torch.arange(size)
    order[start:end:step] = size + torch.arange(new.shape[dim])
    return take(b, cat(b, [x, new], dim), dim, order)


@rule(aten.select_scatter.default)
def select_scatter(b: Lowering, x: Value, new: Value, dim: int, index: int) -> Value:
    dim, index = dim % x.rank, index % x.shape[dim]
    return slice_scatter(b, x, b.reshape(new, (*x.shape[:dim], 1, *x.shape[dim + 1 :])), dim, index, index + 1, 1)


@rule(aten.flip.default)
def flip(b: Lowering, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = b.reverse(x, dim)
    return x


@rule(aten.roll.default)
def roll(b: Lowering, x: Value, shifts: Sequence[int], dims: Sequence[int] | None) -> Value:
    x = x if dims else b.reshape(x, (-1,))
    for shift, dim in zip(shifts, dims or [0]):
        cut = -shift % x.shape[dim]
        x = b.concat([b.slice(x, dim, cut, x.shape[dim]), b.slice(x, dim, 0, cut)], dim) if cut else x
    return x


def _padding_by_axis(x: Value, pad: Sequence[int]) -> list[tuple[int, int]]:
    pairs = list(zip(pad[::2], pad[1::2]))
    return [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1]


@rule(aten.constant_pad_nd.default)
def constant_pad(b: Lowering, x: Value, pad: Sequence[int], value: Number) -> Value:
    return b.pad(x, _padding_by_axis(x, pad), value)


@rule(aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default)
def reflection_pad(b: Lowering, x: Value, pad: Sequence[int]) -> Value:
    for axis, (before, after) in enumerate(_padding_by_axis(x, pad)):
        last = x.shape[axis] - 1
        if min(before, after) > 1:  # Such as half a frame of sound, which would take a slice for each sample.
            first, second = (
                b.reverse(b.slice(x, axis, *ends), axis) for ends in ((1, before + 1), (last - after, last))
            )
            x = b.concat([first, x, second], axis)
        else:
            x = take(b, x, axis, last - (last - torch.arange(-before, last + 1 + after).abs()).abs())
    return x


@rule(aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default)
def replication_pad(b: Lowering, x: Value, pad: Sequence[int]) -> Value:
    for axis, (before, after) in enumerate(_padding_by_axis(x, pad)):
        x = take(b, x, axis, torch.arange(-before, x.shape[axis] + after).clamp(0, x.shape[axis] - 1))
    return x


@rule(aten.pixel_shuffle.default)
def pixel_shuffle(b: Lowering, x: Value, factor: int) -> Value:
    channels, height, width = x.shape[-3:]
    return b.transpose(b.reshape(x, (-1, channels // factor**2, factor, factor, height, width)), (0, 1, 4, 2, 5, 3))


@rule(aten.pixel_unshuffle.default)
def pixel_unshuffle(b: Lowering, x: Value, factor: int) -> Value:
    channels, height, width = x.shape[-3:]
    blocks = b.reshape(x, (-1, channels, height // factor, factor, width // factor, factor))
    return b.transpose(blocks, (0, 1, 3, 5, 2, 4))


@rule(aten.unfold.default)
def unfold(b: Lowering, x: Value, dim: int, size: int, step: int) -> Value:
    x = b.with_rank(x, max(1, x.rank))
    dim %= x.rank
    windows = torch.arange(x.shape[dim]).unfold(0, size, step)
    taken = take(b, x, dim, windows.flatten())
    return b.move_axis(b.reshape(taken, (*x.shape[:dim], *windows.shape, *x.shape[dim + 1 :])), dim + 1, -1)


@rule(aten.as_strided.default)
def as_strided(b: Lowering, x: Value, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Value:
    return take(b, b.reshape(x, (-1,)), 0, torch.arange(x.numel).as_strided(size, stride, offset).flatten())


@rule(aten.diagonal.default)
def diagonal(b: Lowering, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    dim1, dim2 = dim1 % x.rank, dim2 % x.rank
    rows, columns = x.shape[dim1], x.shape[dim2]
    others = [axis for axis in range(x.rank) if axis not in (dim1, dim2)]
    planes = b.reshape(b.transpose(x, (*others, dim1, dim2)), (-1, rows * columns))
    return take(b, planes, 1, torch.arange(rows * columns).view(rows, columns).diagonal(offset))
