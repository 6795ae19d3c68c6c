"""What a model is for. Where that is known, it is judged by how well it does that, and not by its SQNR."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from arm.ir.interpreter import Calls, Step

Call = tuple[str, tuple[Tensor, ...]]  # A method's name and its inputs.


class Runner(Protocol):
    """A loaded program that takes and gives floats, as a Session does."""

    def run(self, *inputs: Any, method: str) -> tuple[Tensor, ...]: ...

    def reset(self) -> None: ...


@dataclass(frozen=True)
class Score:
    metric: str
    of_float: float
    compiled: float
    samples: int  # Tokens, words or items.
    loss: float  # In the unit of --max_loss.
    agreement: float  # The share of choices that are the float model's.
    sqnr_db: float  # Of the scores behind them.


class Task(Protocol):
    """With its data."""

    data: str  # What kind it takes, in words.
    default_max_loss: float
    prefix_tokens: list[int] | None
    notes: list[str]  # What was assumed in reading the data.

    def calibration_calls(self) -> Calls: ...

    def trial_calls(self) -> Calls:
        """Calibration data too. The compiler compares its attempts on their first outputs, which are logits."""

    def score(self, program: Runner) -> Score:
        """On the test data, against the model as it came."""


def script(runs: Iterable[Iterable[Call]]) -> Calls:
    """Calls that keep their order. Each run starts from the first state."""
    calls = dict[str, list[Step]]()
    steps = ((method, inputs, not at) for run in runs for at, (method, inputs) in enumerate(run))
    for time, (method, inputs, restarts) in enumerate(steps):
        calls.setdefault(method, []).append(step := Step(inputs))
        step.time, step.restarts = time, restarts
    return calls
