"""Compiles a formula as a user would, and judges it on samples that calibration has not seen."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import arm

Draw = Callable[[], tuple[Tensor, ...]]


class Formula(nn.Module):
    """The function gets the layers, and then the inputs."""

    def __init__(self, function: Callable[..., Tensor], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.requires_grad_(False).eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*self.layers, *inputs)


def shuffled(example: tuple[Tensor, ...], seed: int) -> tuple[Tensor, ...]:
    """The zoo has no data, so a sample is the example's values in another order."""
    generator = torch.Generator().manual_seed(seed)
    draws = (x.flatten()[torch.randperm(x.numel(), generator=generator)].view(x.shape) for x in example)
    return tuple(torch.empty_like(x).copy_(draw) for x, draw in zip(example, draws))


def calibrated(model: nn.Module, draw: Draw, target: str = "cortex-m55", **options: Any) -> arm.Result:
    samples = [draw() for _ in range(32)]
    with warnings.catch_warnings(action="ignore"):
        return arm.compile(model, samples[0], target, calibration_data=samples, **options)


def decibels(wanted: Tensor, got: Tensor, axes: list[int] | tuple[int, ...] | None = None) -> float:
    """About the mean over `axes`, and the least over the other axes."""
    wanted, noise = wanted.double(), (wanted.double() - got).square()
    return (10 * (wanted.var(axes) / noise.mean(axes)).log10()).min().item()


def fresh_db(result: arm.Result, model: nn.Module, draw: Draw, channel_axis: int | None = None) -> float:
    samples = [draw() for _ in range(24)]
    wanted = torch.stack([model(*each) for each in samples])
    got = torch.stack([result.run(*each, engine="builtin")[0] for each in samples])
    return decibels(wanted, got, [axis for axis in range(wanted.dim()) if axis - 1 != channel_axis])
