"""Finds numbers such as -9999 that stand for a missing value, and so must not set a range."""

from collections.abc import Iterator

import torch
from torch import Tensor

from arm.compiler.samples.selection import Inputs
from arm.ir.interpreter import Rereadable

_GAP = 32  # Times the span of all the other values.
_SMALLEST = 99
_MAX_COLUMNS = 64  # A last axis up to this size may hold different quantities.
_MAX_SHARE = 0.25  # Of the samples. What is more common is part of the signal.


def markers(samples: Rereadable[Inputs], position: int) -> Iterator[tuple[float, set[int]]]:
    """Each lone whole number far beyond the rest of one input or of a column of it, and the samples that hold it."""
    ends = torch.stack([_ends(sample[position]) for sample in samples], 1)  # 4 x samples x columns
    for sign, (first, second, other_end) in ((1, ends[[0, 1, 2]]), (-1, ends[[2, 3, 0]])):
        extreme = first.amax(0)
        rest = torch.where(first == extreme, second, first).amax(0)
        span = rest + other_end.amax(0)
        is_lone = (span > 0) & (extreme - rest > _GAP * span) & (extreme >= _SMALLEST) & (extreme == extreme.round())
        for value in extreme[is_lone].unique().tolist():
            holders = (first[:, is_lone] == value).any(1).nonzero().flatten().tolist()
            if len(holders) <= _MAX_SHARE * len(samples):
                yield sign * value, set(holders)


def _ends(x: Tensor) -> Tensor:
    """For each column and for the whole: the largest value and the next, and the same of the negated values."""
    whole = x.double().nan_to_num(0, 0, 0).reshape(-1, 1)
    views = [whole.view(-1, x.shape[-1]), whole] if x.dim() and 1 < x.shape[-1] <= _MAX_COLUMNS else [whole]
    return torch.cat([torch.stack([*_top_two(rows), *_top_two(-rows)]) for rows in views], 1)


def _top_two(rows: Tensor) -> tuple[Tensor, Tensor]:
    first = rows.amax(0)
    return first, rows.masked_fill(rows == first, -torch.inf).amax(0)
