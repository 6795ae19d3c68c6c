"""Where each channel of a value lies over the calibration samples, for each axis that could be that of the channels."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from arm.compiler.quantization.observer import Range
from arm.ir.graph import Value
from arm.ir.interpreter import Calls, Executor, interleaved
from arm.ir.memory import encoded
from arm.ir.program import Program

_MIN_ROWS = 4  # Fewer numbers say nothing about a channel.
_FEW_CHANNELS = 32  # More are features or classes, of which some are faint by chance.
_ROUNDING = 2.0**-19  # What float32 alone makes a constant vary by.
_PEAK_DEVIATIONS = 4


def _margin(count: int) -> float:
    """How much wider than the range of some numbers that of many more may be."""
    return 1 + 4 / math.sqrt(max(count, 1))


@dataclass(frozen=True)
class Spread:
    """Of each channel."""

    low: Tensor
    high: Tensor
    mean: Tensor
    variance: Tensor
    rows: int

    @classmethod
    def of(cls, rows: Tensor) -> "Spread":
        mean = rows.mean(1)
        return cls(rows.amin(1), rows.amax(1), mean, (rows - mean[:, None]).square().mean(1), rows.shape[1])

    def __or__(self, other: "Spread") -> "Spread":
        share, step = other.rows / (self.rows + other.rows), other.mean - self.mean
        variance = self.variance.lerp(other.variance, share) + share * (1 - share) * step.square()
        low, high = self.low.minimum(other.low), self.high.maximum(other.high)
        return Spread(low, high, self.mean + share * step, variance, self.rows + other.rows)

    @property
    def varies(self) -> Tensor:
        return self.high - self.low > _ROUNDING * self.high.abs().maximum(self.low.abs())

    @property
    def deviation(self) -> Tensor:
        """The standard one, or more if the tails are long."""
        peak = (self.high - self.mean).maximum(self.mean - self.low)
        return self.variance.sqrt().maximum(peak / _PEAK_DEVIATIONS) * self.varies

    @property
    def shares(self) -> Tensor:
        """How much each channel that varies may fill of one range for all of them."""
        widths, span = self.high - self.low, Range(self.low.min().item(), self.high.max().item()).span
        return (widths[self.varies] * _margin(self.rows) / span).clamp(max=1)

    def is_uneven(self, ratio: float) -> bool:
        """Whether one range for all is over `ratio` times too wide for some channel, or for many if there are many."""
        shares = self.shares * ratio
        if len(self.low) <= _FEW_CHANNELS:
            return bool((shares < 1).any())
        return bool((shares < 1 / 4).any() or shares.median() < 2 / 3)


class Extents:
    """The axis None has the whole tensor as one channel."""

    def __init__(self, value: Value, by_channel: bool) -> None:
        self._axes = [None, *(axis for axis, size in enumerate(value.shape) if size > 1 and by_channel)]
        self._spreads: dict[int | None, Spread] = {}
        self.is_finite = True

    def add(self, x: Tensor) -> None:
        x = x.double()
        self.is_finite &= bool(x.sum().isfinite())
        for axis in self._axes if self.is_finite else ():
            new = Spread.of(x.reshape(1, -1) if axis is None else x.movedim(axis, 0).reshape(x.shape[axis], -1))
            self._spreads[axis] = self._spreads[axis] | new if axis in self._spreads else new

    @property
    def likely(self) -> Range:
        """Of the whole tensor, on samples not yet seen too."""
        whole = self._spreads[None]
        return Range(
            min(whole.low.item(), 0.0) * _margin(whole.rows), max(whole.high.item(), 0.0) * _margin(whole.rows)
        )

    def along(self, axis: int | None) -> Spread | None:
        spread = self._spreads.get(axis, self._spreads[None])
        return spread if spread.rows >= _MIN_ROWS else None

    def is_uneven(self, ratio: float) -> bool:
        return any(each.is_uneven(ratio) for axis in self._axes if (each := self.along(axis)))

    def best_axis(self) -> int | None:
        """That whose channels gain most bits from ranges of their own. Fewer channels win a close contest."""

        def bits(axis: int | None) -> float:
            spread = self.along(axis)
            if spread is None or not len(spread.shares):
                return -math.inf
            return -spread.shares.log2().mean().item() - 0.05 * math.log2(len(spread.low))

        return max(self._axes, key=bits)


def survey(
    program: Program, samples: Calls, whole: Collection[Value], by_channel: Collection[Value]
) -> dict[Value, Extents]:
    """Without the values that are not always finite."""
    found = {value: Extents(value, value in by_channel) for value in (*whole, *by_channel) if value.data is None}

    def visit(value: Value, tensor: Tensor) -> Tensor:
        if value in found:
            found[value].add(tensor)
        return tensor

    executor = Executor(program)
    for method, sample in interleaved(samples, program, executor):
        executor.run(list(map(encoded, sample, program.methods[method].inputs)), method, visit)
    return {value: extents for value, extents in found.items() if extents.is_finite}
