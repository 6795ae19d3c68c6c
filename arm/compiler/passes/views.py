"""A value seen through reshapes and transposes that have not been carried out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from arm.ir.graph import Origin, Shape, Value


class Run(NamedTuple):
    """Evenly spaced elements of the base: one axis of a strided tensor."""

    size: int
    stride: int


def merged(runs: Sequence[Run]) -> tuple[Run, ...]:
    result: list[Run] = []
    for run in runs:
        if result and result[-1].stride == run.size * run.stride:
            result[-1] = Run(result[-1].size * run.size, run.stride)
        elif run.size > 1:
            result.append(run)
    return tuple(result)


@dataclass(frozen=True)
class View:
    base: Value
    runs: tuple[Run, ...]  # Outermost first. Walking them gives the elements in the view's row-major order.
    shape: Shape
    origin: Origin | None = None  # The transpose that is owed.

    @classmethod
    def of(cls, base: Value) -> View:
        return cls(base, merged([Run(base.numel, 1)]), base.shape)

    @property
    def is_in_order(self) -> bool:
        return len(self.runs) <= 1

    def reshaped(self, shape: Sequence[int]) -> View:
        assert math.prod(shape) == self.base.numel
        return replace(self, shape=tuple(shape))

    def by_axis(self) -> list[list[Run]] | None:
        """The runs of each axis, or None if an axis ends in the middle of a run's step."""
        pending, axes = list(self.runs[::-1]), []
        for size in self.shape:
            axis = []
            while size > 1:
                run = pending.pop()
                if run.size > size and run.size % size == 0:
                    pending.append(Run(run.size // size, run.stride))
                    run = Run(size, run.stride * run.size // size)
                if size % run.size:
                    return None
                axis.append(run)
                size //= run.size
            axes.append(axis)
        return axes

    def transposed(self, perms: Sequence[int]) -> View | None:
        shape = tuple(self.shape[axis] for axis in perms)
        moved = [axis for axis in perms if self.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshaped(shape)
        axes = self.by_axis()
        return (axes and replace(self, runs=merged([run for axis in perms for run in axes[axis]]), shape=shape)) or None
