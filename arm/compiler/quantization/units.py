"""A tensor as well-spread numbers and the units that they are in, and what each linear operator does to the two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.compiler.quantization.extents import Spread
from arm.compiler.quantization.observer import Range
from arm.ir.builder import Builder
from arm.ir.graph import Node, Value
from arm.ir.interpreter import evaluate

_FINEST = 2.0**-20  # Of a scale, against its offset. A float has few bits below that.
_MIN_GAIN = 4  # What units by channel must save some channel of an output, to be worth their flash and their cycles.


def _compact(x: Tensor) -> Tensor:
    """With size 1 along each axis that makes no difference."""
    for axis in range(x.dim()):
        x = first if bool((x == (first := x.narrow(axis, 0, 1))).all()) else x
    return x.double().clone()


def _over_others(x: Tensor, axis: int) -> Tensor:
    """A row for each index of the axis."""
    return x.movedim(axis, 0).reshape(x.shape[axis], -1)


def along(vector: Tensor, axis: int | None, rank: int) -> Tensor:
    return vector.reshape([-1 if each == axis else 1 for each in range(rank)])


def usable(scale: Tensor, offset: Tensor) -> Tensor:
    return scale.maximum(offset.abs() * _FINEST).clamp(min=1e-20)


def _affine(b: Builder, x: Value, scale: Tensor, offset: Tensor | None = None) -> Value:
    scale = _compact(scale.float())
    x = x if bool((scale == 1).all()) else b.mul(x, scale.float())
    return x if offset is None or not offset.any() else b.add(x, _compact(offset.float()).float())


@dataclass(frozen=True)
class InUnits:
    """numbers * scale + offset. Those two have the rank of the numbers. Where the scale is 0, so are the numbers."""

    numbers: Value
    bounds: Range  # Of the numbers, roughly.
    scale: Tensor
    offset: Tensor

    @classmethod
    def plain(cls, value: Value, bounds: Range) -> "InUnits":
        one = torch.ones((1,) * value.rank, dtype=torch.float64)
        return cls(value, bounds if bounds.span else Range(-1, 1), one, 0 * one)

    @classmethod
    def standard(cls, numbers: Value, spread: Spread, scale: Tensor, axis: int | None) -> "InUnits":
        low, high = ((end - spread.mean) / scale for end in (spread.low, spread.high))
        bounds = Range(min(-1.0, low.min().item()), max(1.0, high.max().item()))
        return cls(numbers, bounds, along(scale, axis, numbers.rank), along(spread.mean, axis, numbers.rank))

    @property
    def peak(self) -> float:
        return max(-self.bounds.low, self.bounds.high)

    def value(self, b: Builder) -> Value:
        return _affine(b, self.numbers, self.scale, self.offset)

    def times(self, scale: Tensor, offset: Tensor) -> "InUnits":
        return replace(self, scale=_compact(self.scale * scale), offset=_compact(self.offset * scale + offset))

    def with_peak(self, b: Builder, peak: float) -> "InUnits":
        """A positive factor costs nothing in integers."""
        if peak / 2 < self.peak <= peak:
            return self
        factor = 2.0 ** math.floor(math.log2(peak / self.peak))
        bounds = Range(*(end * factor for end in self.bounds))
        return InUnits(b.mul(self.numbers, factor), bounds, self.scale / factor, self.offset)

    def moved(self, b: Builder, node: Node, *indices: Value) -> "InUnits | None":
        """Indices that are not constant must choose among equal units."""
        if any(index.data is None for index in indices) and max(self.scale.shape[1], self.offset.shape[1]) > 1:
            return None
        (numbers,) = b.copy(node, [self.numbers, *indices])
        places = [torch.zeros(x.shape, dtype=x.dtype) if x.data is None else x.data for x in indices]

        def move(x: Tensor) -> Tensor:
            if x.numel() == 1:
                return x.reshape((1,) * numbers.rank)
            return _compact(evaluate(node, [x.expand(self.numbers.shape), *places])[0])

        return InUnits(numbers, self.bounds, move(self.scale), move(self.offset))

    def padded(self, b: Builder, node: Node) -> "InUnits":
        amounts, shape = [n for pair in reversed(node.attrs.padding) for n in pair], self.numbers.shape
        grown = [axis for axis, pair in enumerate(node.attrs.padding) if any(pair) and self.scale.shape[axis] > 1]
        scale = _compact(F.pad(self.scale.expand(shape), amounts)) if grown else self.scale
        offset = _compact(F.pad(self.offset.expand(shape), amounts, value=node.attrs.value))
        return InUnits(b.pad(self.numbers, node.attrs.padding), self.bounds, scale, offset)

    def summed(self, b: Builder, axes: Sequence[int], factor: float) -> "InUnits | None":
        if any(self.scale.shape[axis] > 1 for axis in axes):
            return None
        total = factor * math.prod(self.numbers.shape[axis] for axis in axes)
        offset = self.offset.mean(tuple(axes), keepdim=True)
        return InUnits(b.mean(self.numbers, axes), self.bounds, self.scale * total, offset * total)

    def pooled(self, b: Builder, node: Node) -> "InUnits | None":
        """By a maximum, a minimum or an interpolation, which must not mix units."""
        axes = [node.attrs.axis] if node.op.startswith("reduce_") else [1, 2]
        if bool((self.scale < 0).any()) or any(x.shape[axis] > 1 for x in (self.scale, self.offset) for axis in axes):
            return None
        return replace(self, numbers=b.copy(node, [self.numbers])[0])

    def clamped(self, b: Builder, low: float, high: float) -> "InUnits | None":
        if not bool((self.scale > 0).all()):
            return None
        numbers, reach = self.numbers, 4 * self.peak
        for op, end, sign in (("maximum", low, 1), ("minimum", high, -1)):
            limit = _compact((end - self.offset) / self.scale * sign).clamp(min=-reach)
            if bool((limit > reach).any()):
                return None
            if limit.numel() > 1:
                numbers = b.elementwise(op, numbers, (limit * sign).float())
            elif limit > -reach:
                numbers = b.clamp(numbers, low=limit.item()) if sign > 0 else b.clamp(numbers, high=-limit.item())
        return replace(self, numbers=numbers)

    def scale_of_channels(self, axis: int) -> Tensor | None:
        """If it has one for each index of the axis. That of a constant channel is 0."""
        rows = _over_others(self.scale, axis)
        scales = rows.gather(1, rows.abs().argmax(1, keepdim=True))
        return scales.flatten().expand(self.numbers.shape[axis]) if ((rows == scales) | (rows == 0)).all() else None

    @property
    def has_one_axis(self) -> bool:
        return sum(max(sizes) > 1 for sizes in zip(self.scale.shape, self.offset.shape)) <= 1

    def converted(self, b: Builder, scale: Tensor, offset: Tensor) -> "InUnits":
        gain, shift = torch.where(self.scale == 0, 1, self.scale / scale), (self.offset - offset) / scale
        gain, shift = torch.where((gain - 1).abs() < 1e-6, 1, gain), shift * (shift.abs() > 1e-6 * self.peak)
        return InUnits(_affine(b, self.numbers, gain, shift), self.bounds, scale, offset)

    def by_channel(self, b: Builder) -> "InUnits | None":
        """In units that differ along one axis only, if one scale for all of it would be much coarser."""
        low, high = _ends(self.scale, self.offset, self.bounds)
        span = Range(low.min().item(), high.max().item()).span
        if not bool(((high > low) & (_MIN_GAIN * (high - low) < span)).any()):
            return None
        return self if self.has_one_axis else self.converted(b, *_channel_units(low, high, self.bounds))


def _ends(scale: Tensor, offset: Tensor, bounds: Range) -> tuple[Tensor, Tensor]:
    ends = torch.stack([scale * end + offset for end in bounds])
    return ends.amin(0), ends.amax(0)


def _channel_units(low: Tensor, high: Tensor, bounds: Range) -> tuple[Tensor, Tensor]:
    """Those that fit each element's ends into `bounds`, along the axis for which the elements lose least."""

    def ends(axis: int) -> tuple[Tensor, Tensor]:
        least, most = _over_others(low, axis).amin(1), _over_others(high, axis).amax(1)
        return along(least, axis, low.dim()), along(most, axis, low.dim())

    def loss(axis: int) -> float:
        least, most = ends(axis)
        return float(((most - least) / (high - low))[high > low].square().mean() * low.shape[axis] ** 0.1)

    least, most = ends(min(range(low.dim()), key=loss))
    scale = usable((most - least) / (bounds.high - bounds.low), most)
    return _compact(scale), _compact(least - bounds.low * scale)


def _alike(b: Builder, parts: Sequence[InUnits | Value]) -> list[InUnits]:
    """With numbers of one size. The parts that are values are constants."""
    peak = max(part.peak for part in parts if isinstance(part, InUnits))

    def even(part: InUnits | Value) -> InUnits:
        if isinstance(part, InUnits):
            return part.with_peak(b, peak)
        assert part.data is not None
        zeros = torch.zeros_like(part.data)
        return InUnits(Value.constant(zeros), Range(0, 0), _compact(zeros), _compact(part.data))

    return list(map(even, parts))


def joined(b: Builder, operands: Sequence[InUnits | Value], axis: int) -> InUnits:
    """A concatenation whose parts all fill its range."""
    parts = _alike(b, operands)
    bounds, sizes = reduce(or_, (part.bounds for part in parts)), [part.numbers.shape[axis] for part in parts]
    scale = _compact(torch.cat([part.scale.expand(part.numbers.shape) for part in parts], axis))
    offset = _compact(torch.cat([part.offset.expand(part.numbers.shape) for part in parts], axis))
    whole = InUnits(b.concat([part.numbers for part in parts], axis), bounds, scale, offset)
    if whole.has_one_axis:
        return whole
    # Such as a grid that is added to one part. It must not become a constant as large as all of them.
    scale, offset = _channel_units(*_ends(scale, offset, bounds), bounds)
    shares = (x.split(sizes, axis) if x.shape[axis] > 1 else [x] * len(parts) for x in (scale, offset))
    numbers = [part.converted(b, *units).numbers for part, *units in zip(parts, *shares)]
    return InUnits(b.concat(numbers, axis), bounds, scale, offset)


def selected(b: Builder, condition: Tensor, operands: Sequence[InUnits | Value]) -> InUnits:
    x, y = _alike(b, operands)
    scale, offset = (_compact(torch.where(condition, *pair)) for pair in ((x.scale, y.scale), (x.offset, y.offset)))
    return InUnits(b.select(b.constant(condition), x.numbers, y.numbers), x.bounds | y.bounds, scale, offset)


def added(b: Builder, op: str, x: InUnits, y: InUnits) -> InUnits:
    """A sum or a difference, in the units of whichever term is the larger at each place."""
    scale = _compact((x.scale.abs() * x.peak).maximum(y.scale.abs() * y.peak))
    terms = (_affine(b, each.numbers, torch.where(scale == 0, 1, each.scale / scale)) for each in (x, y))
    offset = x.offset + y.offset if op == "add" else x.offset - y.offset
    return InUnits(b.elementwise(op, *terms), Range(-1.5, 1.5), scale, _compact(offset))


def convolved(b: Builder, node: Node, x: InUnits) -> tuple[Value, Tensor, Tensor] | None:
    """The input, weights and bias of an equal convolution that has taken over the units."""
    _, weight, bias = (value.data for value in node.inputs)
    if weight is None or bias is None or (scale := x.scale_of_channels(3)) is None:
        return None
    is_dense, numbers = node.op == "conv2d", x.numbers
    if math.prod(x.offset.shape[:3]) == 1 and not any(node.attrs.pad):
        offsets = x.offset.flatten() if is_dense else x.offset.reshape(-1, 1)
        bias = bias + ((weight * offsets).sum((1, 2, 3)) if is_dense else (weight * offsets).sum((0, 1)).flatten())
    else:  # Padding has no offset, so the numbers must have it.
        scale = torch.where(scale == 0, usable(x.offset.abs().amax((0, 1, 2)) / x.peak, scale), scale)
        numbers = _affine(b, numbers, torch.ones(()), x.offset / scale)
    return numbers, weight * (scale if is_dense else scale[:, None]), bias.double()
