"""What an engine is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from arm.base.target import Target
from arm.ir.program import Program


@dataclass(frozen=True)
class Job:
    pte: bytes
    program: Program  # The same, parsed. Its delegates have their graphs if it was compiled just now.
    target: Target | None = None  # None for a bare file.


class Machine(Protocol):
    """A loaded program. It takes and gives the program's own types, and keeps its state from call to call."""

    def run(self, inputs: Sequence[Tensor], method: str) -> list[Tensor]: ...

    def reset(self) -> None: ...
