"""The signal-to-quantization-noise ratio, by which every result is compared with the float model's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

EXACT_DB = 99.0  # JSON has no infinity.


@dataclass
class Sqnr:
    signal: float = 0.0
    noise: float = 0.0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        """Infinities and NaNs are no signal, and are noise unless both sides have the same."""
        wanted, got = ((torch.view_as_real(x) if x.is_complex() else x).double() for x in (expected, actual))
        same = (wanted == got) | (wanted.isnan() & got.isnan())
        self.noise += (wanted - got).masked_fill(same, 0).square().sum().nan_to_num(math.inf, math.inf).item()
        self.signal += wanted.nan_to_num(0, 0, 0).square().sum().item()

    @property
    def decibels(self) -> float:
        ratio = self.signal / self.noise if self.noise else math.inf
        return max(-EXACT_DB, min(10 * math.log10(ratio), EXACT_DB)) if ratio > 0 else -EXACT_DB


def sqnr_db(expected: Iterable[Tensor], actual: Iterable[Tensor]) -> float:
    """Of one tensor over several samples."""
    total = Sqnr()
    for pair in zip(expected, actual, strict=True):
        total.add(*pair)
    return total.decibels


def divergence(expected: Tensor, actual: Tensor) -> float:
    """Kullback-Leibler's, in nats, between the probabilities that two sets of logits give. The mean over their rows."""
    wanted, got = (logits.double().log_softmax(-1) for logits in (expected, actual))
    return float((wanted.exp() * (wanted - got)).nan_to_num(0.0, math.inf).sum(-1).mean())
