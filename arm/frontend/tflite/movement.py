"""The operators that pick and arrange elements, where PyTorch has no direct match."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.frontend.tflite.graph import limited
from arm.frontend.tflite.running import Call
from arm.frontend.tflite.windows import padded


def reshape(call: Call) -> Tensor:
    """The shape is an input, or in old files an option, where [0] stands for a scalar's."""
    shape = call.numbers(1) if call.slot(1) and call.stored(1).dim() == 1 else call.newShape or []
    x: Tensor = call[0]
    return x.reshape([] if shape == [0] and x.numel() else shape)


def _sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    places = range(x.shape[axis])[part]
    if places == range(x.shape[axis]) or not places:
        return x if places else x.narrow(axis, 0, 0)
    ends = sorted((places[0], places[-1]))
    y: Tensor = torch.ops.aten.slice(x, axis, ends[0], ends[1] + 1, abs(places.step))
    return y.flip(axis) if places.step < 0 else y


def plain_slice(call: Call) -> Tensor:
    x: Tensor = call[0]
    for axis, (start, size) in enumerate(zip(call.numbers(1), call.numbers(2), strict=True)):
        x = x if size == x.shape[axis] else x.narrow(axis, start, x.shape[axis] - start if size == -1 else size)
    return x


def strided_slice(call: Call) -> Tensor:
    """Each mask has a bit for each entry of the indices, which mean what they do in Python."""
    x: Tensor = call[0]
    entries, axis = list(zip(*map(call.numbers, (1, 2, 3)), strict=True)), 0
    for at, (start, stop, step) in enumerate(entries):
        if call.ellipsisMask >> at & 1:
            axis = x.dim() - sum(not call.newAxisMask >> later & 1 for later in range(at + 1, len(entries)))
        elif call.newAxisMask >> at & 1:
            x, axis = x.unsqueeze(axis), axis + 1
        elif call.shrinkAxisMask >> at & 1:
            x = x.select(axis, 0 if call.beginMask >> at & 1 else start)
        else:
            stop = None if call.endMask >> at & 1 else stop + start * call.offset
            x, axis = _sliced(x, axis, slice(None if call.beginMask >> at & 1 else start, stop, step)), axis + 1
    return x


def split_by_sizes(call: Call) -> Sequence[Tensor]:
    x: Tensor = call[0]
    sizes, axis = call.numbers(1), call.number(2)
    return torch.split(x, [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes], axis)


def mirror_pad(call: Call) -> Tensor:
    x: Tensor = call[0]
    amounts, skipped = call.numbers(1), 1 - call.mode  # REFLECT leaves the edge out, and SYMMETRIC repeats it.
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2])):
        first, last = x.narrow(axis, skipped, before), x.narrow(axis, x.shape[axis] - skipped - after, after)
        parts = [first.flip(axis)] * bool(before) + [x] + [last.flip(axis)] * bool(after)
        x = torch.cat(parts, axis) if before or after else x
    return x


def tile(call: Call) -> Tensor:
    x: Tensor = call[0]
    limited([size * times for size, times in zip(x.shape, call.numbers(1), strict=True)])
    return x.repeat(call.numbers(1))


def gather(x: Tensor, indices: Tensor, axis: int, batch_axes: int = 0) -> Tensor:
    axis, batch_axes = axis % x.dim(), batch_axes + indices.dim() * (batch_axes < 0)
    shape = limited([*x.shape[:axis], *indices.shape[batch_axes:], *x.shape[axis + 1 :]])
    if batch_axes:
        pairs = zip(x.flatten(0, batch_axes - 1), indices.flatten(0, batch_axes - 1), strict=True)
        return torch.stack([gather(*pair, axis - batch_axes) for pair in pairs]).reshape(shape)
    if axis == 0 and x.dim() == 2:
        return F.embedding(indices, x)
    return x.index_select(axis, indices.flatten()).reshape(shape)


def gather_nd(call: Call) -> Tensor:
    x, indices = call.inputs
    depth = indices.shape[-1]
    strides = torch.tensor([math.prod(x.shape[axis + 1 : depth]) for axis in range(depth)], dtype=indices.dtype)
    return gather(x.flatten(0, depth - 1), (indices * strides).sum(-1), 0)


def one_hot(call: Call) -> Tensor:
    limited([call[0].numel(), call.number(1)])
    is_on = call[0][..., None] == torch.arange(call.number(1), dtype=call[0].dtype)
    return torch.where(is_on, call[2], call[3]).movedim(-1, call.axis)


def update_slice(call: Call) -> Tensor:
    """A start that would put a part of the update outside is moved in."""
    x, update, starts = call.inputs
    is_inside = torch.tensor(True)
    for axis, (size, count) in enumerate(zip(x.shape, update.shape, strict=True)):
        if count != size:
            places = torch.arange(size, dtype=starts.dtype) - starts[axis].clamp(0, size - count)
            is_inside = is_inside & ((places >= 0) & (places < count)).view(-1, *[1] * (x.dim() - axis - 1))
            update = update if count == 1 else update.index_select(axis, places.clamp(0, count - 1))
    return torch.where(is_inside, update, x)


def depth_to_space(call: Call) -> Tensor:
    x: Tensor = call[0]
    (batch, height, width, _), side = x.shape, call.blockSize
    return x.reshape(batch, height, width, side, -1).transpose(2, 3).reshape(batch, height * side, width * side, -1)


def space_to_depth(call: Call) -> Tensor:
    x: Tensor = call[0]
    (batch, height, width, _), side = x.shape, call.blockSize
    blocks: Tensor = x.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
    return blocks.reshape(batch, height // side, width // side, -1)


def space_to_batch(call: Call) -> Tensor:
    block = call.numbers(1)
    x = padded(call[0], call.numbers(2) + [0, 0] * (call[0].dim() - 1 - len(block)))
    for axis, side in reversed(list(enumerate(block, 1))):
        x = x.unflatten(axis, (-1, side)).movedim(axis + 1, 0).flatten(0, 1)
    return x


def batch_to_space(call: Call) -> Tensor:
    x: Tensor = call[0]
    crops = call.numbers(2)
    for axis, (side, before, after) in enumerate(zip(call.numbers(1), crops[::2], crops[1::2], strict=True), 1):
        x = x.unflatten(0, (side, -1)).movedim(0, axis + 1).flatten(axis, axis + 1)
        x = _sliced(x, axis, slice(before, x.shape[axis] - after))
    return x
