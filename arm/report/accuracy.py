"""Compares a program's outputs with the float model's, one sample at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from arm.base.errors import CheckError, InputError

EXACT_DB = 99.0  # JSON has no infinity.


@dataclass
class Accuracy:
    data: str  # What the samples are: "test", "calibration", "example" or "bundled".
    samples: int = 0
    _signal: dict[int, float] = field(default_factory=dict)
    _noise: dict[int, float] = field(default_factory=dict)
    _hits: dict[str, list[int]] = field(default_factory=dict)  # For each top-1 figure: right rows, all rows.

    def add(
        self, expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor], labels: torch.Tensor | None
    ) -> None:
        wanted, got = ([list(tensor.shape) for tensor in outputs] for outputs in (expected, actual))
        if wanted != got:
            raise CheckError(f"The program's outputs have shapes {got}, but the model's have {wanted}.")
        self.samples += 1
        for i, (signal, result) in enumerate(zip(map(_real, expected), map(_real, actual))):
            same = (signal == result) | (signal.isnan() & result.isnan())
            noise = (signal - result).masked_fill(same, 0).square().sum().item()
            self._noise[i] = self._noise.get(i, 0) + (math.inf if math.isnan(noise) else noise)
            self._signal[i] = self._signal.get(i, 0) + signal.nan_to_num(0, 0, 0).square().sum().item()
        if self.data == "test":
            self._classify(expected[0], actual[0], labels)

    @property
    def output_sqnr_db(self) -> list[float]:
        return [_decibels(self._signal[i], noise) for i, noise in self._noise.items()]

    @property
    def sqnr_db(self) -> float:
        return min(self.output_sqnr_db)

    def facts(self) -> dict[str, Any]:
        shares = {name: right / rows for name, (right, rows) in self._hits.items()}
        return {
            "sqnr_db": self.sqnr_db,
            "output_sqnr_db": self.output_sqnr_db,
            "checked_on": self.data,
            "checked_samples": self.samples,
            **{name: shares.get(name) for name in ("top1_agreement", "top1_accuracy", "float_top1_accuracy")},
        }

    def _classify(self, expected: torch.Tensor, actual: torch.Tensor, labels: torch.Tensor | None) -> None:
        axis = _class_axis(expected, labels)
        if axis is None:
            return
        wanted, got = ((t.argmax(axis) if expected.is_floating_point() else t).flatten() for t in (expected, actual))
        matches = {"top1_agreement": wanted == got}
        if labels is not None:
            if labels.numel() != len(wanted):  # One-hot.
                labels = labels.reshape(expected.shape).argmax(axis).flatten()
            if expected.is_floating_point() and not 0 <= labels.min() <= labels.max() < expected.shape[axis]:
                raise InputError(
                    f"The test data has the label {labels.max() if labels.min() >= 0 else labels.min()}, but the "
                    f"model has {expected.shape[axis]} classes. Number them from 0."
                )
            matches |= {"top1_accuracy": got == labels, "float_top1_accuracy": wanted == labels}
        for name, match in matches.items():
            right, rows = self._hits.get(name, (0, 0))
            self._hits[name] = [right + int(match.sum()), rows + len(match)]


def _class_axis(scores: torch.Tensor, labels: torch.Tensor | None) -> int | None:
    """None if the first output does not look like the scores of classes, or like the classes themselves."""
    if not scores.is_floating_point():
        return -1 if labels is not None and labels.numel() == scores.numel() else None
    axes = [axis for axis in range(scores.dim())[::-1] if scores.shape[axis] > 1]
    if labels is None:
        return axes[0] if axes and (scores.dim() == 2 or len(axes) == 1) else None
    if labels.numel() == scores.numel():
        is_one_hot = (
            axes and ((labels == 0) | (labels == 1)).all() and labels.sum() * scores.shape[axes[0]] == labels.numel()
        )
        return axes[0] if is_one_hot else None
    for axis in axes:
        if labels.numel() * scores.shape[axis] == scores.numel():
            return axis
    raise InputError(
        f"The test data has {labels.numel()} labels for each sample, which does not fit an output of shape "
        f"{list(scores.shape)}. Give one class number for each row of scores."
    )


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def _decibels(signal: float, noise: float) -> float:
    if not noise:
        return EXACT_DB
    ratio = signal / noise
    return round(max(-EXACT_DB, min(10 * math.log10(ratio), EXACT_DB)), 2) if ratio > 0 else -EXACT_DB
