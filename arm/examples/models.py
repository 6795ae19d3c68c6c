"""The models that can be compiled by name. Each entry makes a model and its example inputs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn, ones, randn

from arm.examples import DIGITS


class Digits(nn.Module):
    """Reads a handwritten digit from 8x8 pixels of 0 to 1. See digits/README.md."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3, padding=1)
        self.conv2 = nn.Conv2d(8, 16, 3, padding=1)
        self.classify = nn.Linear(16 * 4 * 4, 10)

    def forward(self, image: torch.Tensor) -> object:
        x = self.conv1(image).relu()
        x = self.conv2(x).relu()
        x = nn.functional.max_pool2d(x, 2)
        return self.classify(x.flatten(1))


class Formula(nn.Module):
    def __init__(self, formula: Callable[..., object]) -> None:
        super().__init__()
        self.formula = formula

    def forward(self, *inputs: torch.Tensor) -> object:
        return self.formula(*inputs)


def _digits() -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    model = Digits()
    with np.load(DIGITS / "weights.npz") as weights, np.load(DIGITS / "calibration.npz") as data:
        model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        return model, (torch.from_numpy(data["image"][:1]),)


def _doubles_and_sum(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, ...]:
    doubles = a + a, b + b
    return *doubles, doubles[0] + doubles[1]


def _each_step(w: torch.Tensor, x: torch.Tensor, y: torch.Tensor, z: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (difference := w - x), (total := difference + y), total * z


def _ramp(peak: float) -> torch.Tensor:
    return torch.linspace(0, peak, 4).view(2, 2)


MODELS: dict[str, Callable[[], tuple[nn.Module, tuple[torch.Tensor, ...]]]] = {
    "digits": _digits,
    "add": lambda: (Formula(lambda x, y: x + y), (ones(1), ones(1))),
    "mul": lambda: (Formula(lambda x, y: x * y), (randn(3, 2), randn(3, 2))),
    "add_mul": lambda: (Formula(lambda a, x, b: a @ x + b), (_ramp(1), _ramp(2), _ramp(3))),
    "softmax": lambda: (Formula(lambda x: x.softmax(1)), (_ramp(1),)),
    "linear": lambda: (nn.Linear(3, 3), (randn(3, 3),)),
    "conv1d": lambda: (nn.Conv1d(3, 16, 3, padding=1), (randn(1, 3, 10),)),
    "qadd": lambda: (Formula(lambda a: a + a), (torch.rand(13, 3),)),
    "qadd2": lambda: (Formula(_doubles_and_sum), (randn(13, 7, 3), randn(13, 7, 3))),
    "qops": lambda: (
        Formula(_each_step),
        (randn(3, 1, 2), randn(3, 5, 2), randn(3, 5, 1) * -1e-6, randn(3, 5, 2) * 1000),
    ),
    "qlinear": lambda: (nn.Linear(61, 37), (randn(8, 61),)),
}
