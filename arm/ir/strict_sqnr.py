"""The SQNR that decides: about the mean, of the worst group of channels, on the worst kind of samples."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from arm.ir.sqnr import EXACT_DB, Sqnr

_MIN_VALUES = 8  # With fewer, a variance is a guess.
_CONSTANT = 1e-5  # A channel whose spread is under this share of its size is idle.
_ROUNDING = 2.5e-7  # Float32's own error after a few operations, as a share of the values' size.
_FEW_CHANNELS = 32  # Up to this many may each be a quantity. More are features or classes, of which some are idle.
_SPREAD_GAP = 4.0
_MEAN_GAP = 32.0  # In standard deviations. Classes that hardly depend on the input lie about ten apart.
_QUANTITIES = 8  # So few channels are each judged alone.
_LONE_GAP, _LONE_AMONG = 32.0, 128  # A score beside coordinates lies this far below, and among so few or at an end.
_FAR_LOUDER = 100.0  # In power.
_FILL_GAP = 1000.0
_SUM, _SQUARES, _NOISE, _ZEROS, _COUNT = range(5)


class Figure(NamedTuple):
    decibels: float
    where: str = ""  # Such as "output 0 at index 4 of axis 1".


class Trial(NamedTuple):
    """A kind of sample that the compiler makes, because calibration data may lack it."""

    name: str
    allowance_db: float = 0.0
    counts_as_given: bool = False


class StrictSqnr:
    """Of one output, over several calls. Its memory grows with the sum of the output's sizes."""

    def __init__(self, by_channel: bool = True, may_be_probability: bool = True) -> None:
        self._by_channel = by_channel
        self._totals: dict[Trial | None, list[Tensor]] = {}  # For the whole and for each axis: five sums by index.
        self._calls: list[Tensor] = []  # The five sums of each given sample.
        self._is_probability = may_be_probability
        self._is_coarse = False

    def add(self, expected: Tensor, actual: Tensor, trial: Trial | None = None) -> None:
        if not expected.numel():
            return
        trial = None if trial and trial.counts_as_given else trial
        self._is_coarse = expected.dtype in (torch.float16, torch.bfloat16)
        wanted, got = ((torch.view_as_real(x) if x.is_complex() else x).double()[None] for x in (expected, actual))
        is_same = (wanted == got) | (wanted.isnan() & got.isnan())
        signal = wanted.nan_to_num(0, 0, 0)
        if _is_fill(lowest := signal.min().item(), signal):  # Of a mask: it only has to stay far below the rest.
            is_same |= (wanted == lowest) & (got <= lowest / 2)
            signal = signal.masked_fill(signal == lowest, 0)
        noise = (wanted - got).masked_fill(is_same, 0).square().nan_to_num(1e200, 1e200)
        terms = torch.stack([signal, signal.square(), noise, (signal == 0).double(), torch.ones_like(signal)])
        sizes = signal.shape if self._by_channel else signal.shape[:1]
        sums = [terms.reshape(5, math.prod(sizes[:at]), size, -1).sum((1, 3)) for at, size in enumerate(sizes)]
        self._totals[trial] = list(map(torch.add, sums, self._totals[trial])) if trial in self._totals else sums
        if trial is None:
            self._calls.append(sums[0])
            self._is_probability &= lowest >= 0 and signal.max().item() <= 1

    @property
    def worst(self) -> Figure:
        return min(self._figures(), default=Figure(EXACT_DB))

    def _figures(self) -> Iterator[Figure]:
        if (given := self._totals.get(None)) is None:
            return
        if self._is_coarse:  # The model's own outputs are rounded in proportion to their size, offset and all.
            yield Figure(Sqnr(given[0][_SQUARES].item(), given[0][_NOISE].item()).decibels)
            return
        parts = [(0, [0])]
        if not self._is_probability:  # Probabilities have one range, and a rare class may well round to zero.
            for axis in range(1, len(given)):
                parts += [(axis, group) for group in _own_ranges(given[axis], len(self._calls))]
            calls = torch.cat(self._calls, 1)
            usual = calls[:, calls[_SQUARES] <= _FAR_LOUDER * calls[_SQUARES].median()]
            if usual.shape != calls.shape and usual[_SQUARES].any():
                yield Figure(_decibels(usual, usual), " without its largest samples")
        for axis, group in parts:
            where = f" at {_indices(group)} of axis {axis - 1}" if axis else ""
            for trial, totals in self._totals.items():
                decibels = _decibels(totals[axis][:, group], given[axis][:, group])
                if trial is None:
                    yield Figure(decibels, where)
                else:
                    yield Figure(min(decibels + trial.allowance_db, EXACT_DB), f"{where} on {trial.name}")


def worst_output(outputs: Mapping[tuple[str, int], Figure]) -> Figure:
    """Of outputs by method and position."""
    named = ((each, f"output {at}" + f" of {name}" * (name != "forward")) for (name, at), each in outputs.items())
    return min((Figure(worst.decibels, name + worst.where) for worst, name in named), default=Figure(EXACT_DB))


def _is_fill(lowest: float, values: Tensor) -> bool:
    if lowest > -_FILL_GAP or not lowest.is_integer():
        return False
    rest = values[values > lowest]
    return bool(rest.numel()) and 0 < _FILL_GAP * rest.abs().max().item() < -lowest


def _decibels(sums: Tensor, given: Tensor) -> float:
    """A trial's noise is set against the signal of the given samples, unless its own is larger."""
    _, squares, noise, _, count = sums.sum(1).tolist()
    return Sqnr(max(_power(sums), _power(given)), max(noise - _ROUNDING**2 * squares, 0) / count).decibels


def _power(sums: Tensor) -> float:
    """About the mean. What is constant has no other signal than its size."""
    total, squares, _, _, count = sums.sum(1).tolist()
    variance = squares / count - (total / count) ** 2
    varies = count >= _MIN_VALUES and variance > (4 * _ROUNDING) ** 2 * squares / count
    return float(variance if varies else squares / count)


def _own_ranges(sums: Tensor, calls: int) -> list[list[int]]:
    """Groups of one axis's indices whose spread or mean sets them apart from the others."""
    size, count = sums.shape[1], sums[_COUNT, 0].item()
    if size == 1 or count < _MIN_VALUES:
        return []
    mean, power = sums[_SUM] / count, sums[_SQUARES] / count
    spread = (power - mean.square()).clamp(min=0).sqrt()
    # Left out: what is constant, what is nothing beside the rest, and what a ReLU mostly holds at zero.
    is_live = (
        (spread > _CONSTANT * power.sqrt()) & (spread > _CONSTANT / 10 * spread.max()) & (sums[_ZEROS] < count / 2)
    )
    if size <= _QUANTITIES and calls > 1:
        return is_live.nonzero().tolist()
    means, spreads, are_few = mean.tolist(), spread.tolist(), size <= _FEW_CHANNELS
    bands: list[list[int]] = []
    for at in sorted(is_live.nonzero().flatten().tolist(), key=lambda at: -spreads[at]):
        gap = bands and max(spreads[bands[-1][-1]], are_few * spreads[bands[-1][0]] / 2) / spreads[at]
        if not gap or gap > _SPREAD_GAP:
            bands.append([])
        bands[-1].append(at)
    groups: list[list[int]] = []
    for band in bands:
        far, before = _MEAN_GAP * spreads[band[0]], -math.inf
        has_offset = are_few and (min(means[at] for at in band) > far or max(means[at] for at in band) < -far)
        for at in sorted(band, key=means.__getitem__):
            if has_offset or means[at] - before > far:
                groups.append([])
            groups[-1].append(at)
            before = means[at]
    # Among many short rows of one sample, one is small by chance.
    least = 2 if size > _QUANTITIES and count < _FEW_CHANNELS and calls == 1 else 1
    faint = spread.median().item() / _LONE_GAP

    def counts(group: list[int]) -> bool:
        is_lone = max(spreads[at] for at in group) < faint and (size <= _LONE_AMONG or 0 in group or size - 1 in group)
        return len(group) >= least and (is_lone or len(group) >= size / _FEW_CHANNELS)

    return [sorted(group) for group in groups if len(group) < size and counts(group)]


def _indices(group: list[int]) -> str:
    if len(group) == 1:
        return f"index {group[0]}"
    if group[-1] - group[0] == len(group) - 1:
        return f"indices {group[0]} to {group[-1]}"
    return f"indices {', '.join(map(str, group[:4]))}" + f" and {len(group) - 4} more" * (len(group) > 4)
