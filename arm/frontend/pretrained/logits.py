"""Compares the next-token logits of a program with those of its model."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from arm.ir.sqnr import Sqnr, divergence


@dataclass
class Comparison:
    count: int = 0
    sqnr: Sqnr = field(default_factory=Sqnr)
    _agreeing: int = 0
    _divergence: float = 0.0
    _surprises: tuple[float, float] = (0.0, 0.0)

    def add(self, expected: Tensor, actual: Tensor, token: int) -> None:
        """`token` is the one that does come next."""
        expected, actual = expected.flatten(), actual.flatten()
        self.count += 1
        self.sqnr.add(expected, actual)
        self._agreeing += int(expected.argmax() == actual.argmax())
        self._divergence += divergence(expected, actual)
        wanted, got = (-float(x.double().log_softmax(0)[token]) for x in (expected, actual))
        self._surprises = (self._surprises[0] + wanted, self._surprises[1] + got)

    @property
    def agreement(self) -> float:
        return self._agreeing / self.count

    @property
    def divergence(self) -> float:
        return self._divergence / self.count

    @property
    def perplexities(self) -> tuple[float, float]:
        """The model's and the program's."""
        return math.exp(self._surprises[0] / self.count), math.exp(self._surprises[1] / self.count)
