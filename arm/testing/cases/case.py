"""What a table of cases is made of."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from arm.base.target import Target

# Groups of targets, for `on_cpu`.
GROUPS: dict[str, Callable[[Target], bool]] = {
    "all": lambda target: True,
    "float": lambda target: target.floats,
    "int": lambda target: not target.floats,
    "u55": lambda target: target.family in ("u55", "u65"),
    "ethos-u": lambda target: target.backend == "ethos-u",
    "cortex-m": lambda target: target.name.startswith("cortex-m"),
}


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class Case:
    """A module or a function, and its inputs.

    `on_cpu` gives, for a group of targets, a part of the reason why some operator is not delegated there.
    `refused` likewise gives a part of the error, where the CPU cannot run that operator either.
    `min_db` is what each quantized result must reach. Results that are not floats must be equal.
    """

    def __init__(
        self,
        name: str,
        model: Callable[..., Any],
        *inputs: Tensor,
        on_cpu: Mapping[str, str] | None = None,
        refused: Mapping[str, str] | None = None,
        min_db: float = 25.0,
    ) -> None:
        self.name, self.inputs, self.min_db = name, inputs, min_db
        self.on_cpu, self.refused = on_cpu or {}, refused or {}
        self.model = (model if isinstance(model, nn.Module) else _Function(model)).eval()

    @cached_property
    def exported(self) -> torch.export.ExportedProgram:
        return torch.export.export(self.model, tuple(x.clone() for x in self.inputs))


def reason_on(target: Target, reasons: Mapping[str, str]) -> str | None:
    return next((reason for group, reason in reasons.items() if GROUPS[group](target)), None)


def between(low: float, high: float, *shape: int) -> Tensor:
    return torch.rand(shape) * (high - low) + low


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.randint(low, high, shape, dtype=dtype)


def bools(*shape: int) -> Tensor:
    return torch.rand(shape) < 0.5


def distinct(*shape: int) -> Tensor:
    """Floats far enough apart that eight bits keep their order."""
    count = torch.Size(shape).numel()
    return (torch.randperm(count).view(shape) - count // 2) / 8


def trained(module: nn.Module) -> nn.Module:
    """With gains and statistics that are not all ones and zeros."""
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return module
