"""What an engine is given, and what it gives back."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from arm.base.target import Target
from arm.ir.program import Program


@dataclass(frozen=True)
class Job:
    pte: bytes
    program: Program  # The same, parsed. Its delegates have their graphs if it was compiled just now.
    calls: list[list[torch.Tensor]]  # The inputs of each inference, in the program's types. State carries over.
    target: Target | None = None  # None for a bare file.
    firmware: Path | None = None  # Where an engine that builds an ELF file leaves it.


@dataclass(frozen=True)
class Run:
    outputs: list[list[torch.Tensor]]  # Of each call, in the program's types and logical shapes.
    instructions: int | None = None  # In one inference.
    firmware: Path | None = None
    layers: list[tuple[str, int]] = field(default_factory=list)  # Each step's name and instructions.
