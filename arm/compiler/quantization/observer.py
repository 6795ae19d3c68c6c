"""What calibration learns about one value, in memory that does not grow with the number of samples."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_Floats = NDArray[np.float64]
_BINS = 4096
_MASK_BELOW = -1000.0  # No score before a softmax is this low unless a mask has put it there.
_MASK_GAP = 8
_MASK_DEPTH = 128.0  # Far enough under the scores that the exponential is zero, near enough to keep 16 bits useful.
_TAIL = 12  # How many of the most extreme elements show how the tail goes on.
_CLIP_WEIGHT = 2.0  # Large activations matter more downstream than their share of the squared error says.


class Range(NamedTuple):
    low: float
    high: float

    def __or__(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    @property
    def span(self) -> float:
        """With zero, which every format holds."""
        return max(self.high, 0.0) - min(self.low, 0.0)


class Observer:
    def __init__(self, may_be_masked: bool = False, by_channel: bool = False) -> None:
        self.may_be_masked, self.by_channel = may_be_masked, by_channel
        self.is_masked = False
        self.low, self.high = math.inf, -math.inf
        self.loud_low = math.inf  # Without the samples that were made quieter.
        self._limit, self._histogram = 0.0, np.zeros(_BINS)
        self._channel_sums: Tensor | float = 0.0
        self._rows = 0

    def add(self, x: Tensor, is_typical: bool = True) -> None:
        """What is not typical extends the range, and leaves the means alone."""
        if not x.numel():
            return
        if self.by_channel and is_typical:
            rows = x.reshape(-1, x.shape[-1])
            self._channel_sums, self._rows = self._channel_sums + rows.sum(0), self._rows + len(rows)
        low, high = (bound.item() for bound in torch.aminmax(x))
        if self.may_be_masked and not low > _MASK_BELOW:
            is_fill = x <= _MASK_BELOW
            fills, scores = x[is_fill], x[~is_fill & x.isfinite()]
            # A mask lies far below the scores. Large numbers that go all the way up are data.
            if fills.numel() and (not scores.numel() or fills.max() < _MASK_GAP * scores.min()):
                self.is_masked = True
                return self._add_finite(scores)
        if not -math.inf < low <= high < math.inf:
            return self._add_finite(x[x.isfinite()])
        self._count(x, low, high)

    def _add_finite(self, x: Tensor) -> None:
        if x.numel():
            self._count(x, x.min().item(), x.max().item())

    def _count(self, x: Tensor, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)
        limit = 2.0 ** math.frexp(min(max(-low, high, 1e-30), 1e37))[1]
        if limit > self._limit:
            factor = int(min(limit / self._limit if self._limit else _BINS, _BINS // 2))
            coarse = self._histogram.reshape(-1, factor).sum(1)
            self._limit, self._histogram = limit, np.pad(coarse, (_BINS - len(coarse)) // 2)
        self._histogram += torch.histc(x, _BINS, -self._limit, self._limit).numpy()

    @property
    def channel_means(self) -> Tensor | None:
        return torch.as_tensor(self._channel_sums / self._rows).nan_to_num(0.0, 0.0, 0.0) if self._rows else None

    @property
    def seen(self) -> Range:
        low, high = (self.low, self.high) if self.low <= self.high else (0.0, 0.0)
        return Range(low - _MASK_DEPTH * self.is_masked, high)

    def share_below(self, size: float) -> float:
        """How many of the values lie from zero to `size`, or in the first bin."""
        bins = size / self._limit * _BINS / 2 if self._limit else 0.0
        counts = np.cumsum(self._histogram[_BINS // 2 :])
        return float(np.interp(bins, np.arange(1, len(counts) + 1), counts) / max(self._histogram.sum(), 1))

    def best_range(self, levels: int) -> Range:
        """The range that is expected to lose least to rounding and clipping together, on samples not yet seen."""
        if self.is_masked or self.low >= self.high:
            return self.seen
        edges = np.linspace(-self._limit, self._limit, _BINS + 1)
        filled = self._histogram > 0
        centers, counts = ((edges[:-1] + edges[1:]) / 2)[filled], self._histogram[filled]
        centers[0], centers[-1] = self.low, self.high
        rounded = counts[np.abs(centers) > edges[1] - edges[0]].sum() + 1  # Zeros are exact.
        per_square = rounded / (12 * levels**2)
        high = _best_end(centers, counts, max(0.0, -self.low), per_square) if self.high > 0 else self.high
        low = -_best_end(-centers[::-1], counts[::-1], max(0.0, high), per_square) if self.low < 0 else self.low
        return Range(low, high)


def _best_end(centers: _Floats, counts: _Floats, other_side: float, per_square: float) -> float:
    top, from_top = centers[-1], np.cumsum(counts[::-1])
    # The next unseen extreme is taken to lie past the last by an exponential amount, as the seen ones lie apart.
    taken = np.minimum(counts[::-1], np.maximum(0, _TAIL - (from_top - counts[::-1])))
    last = np.flatnonzero(taken)[-1]
    decay = min(top / 4, float(taken @ (centers[::-1] - centers[::-1][last])) / _TAIL) * bool(counts[-1] < 3)
    ends = top * np.concatenate([np.linspace(0.3, 1, 36), np.geomspace(1.01, 3, 28) if decay else []])
    tail = centers > ends[0]
    clipped = np.square(np.maximum(0, centers[tail] - ends[:, None])) @ counts[tail]
    if decay:
        short = np.maximum(0, top - ends)
        clipped += (short**2 + 2 * short * decay + 2 * decay**2) * np.exp(-np.maximum(0, ends - top) / decay)
    return float(ends[np.argmin(_CLIP_WEIGHT * clipped + per_square * (ends + other_side) ** 2)])
