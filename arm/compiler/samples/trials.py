"""Makes the samples that calibration data often lacks: quieter signals, and state that is fed back."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor

from arm.compiler.samples.selection import Inputs, Made, trial_of
from arm.ir.graph import Node, Value
from arm.ir.interpreter import Rereadable
from arm.ir.program import Method
from arm.ir.strict_sqnr import Trial

QUIETER = Trial("inputs that are 20 dB quieter", allowance_db=6.0)
QUIET_START = Trial("a start with inputs that are 20 dB quieter", QUIETER.allowance_db)
FED_BACK = Trial("its own outputs, fed back as state")
_QUIETER_GAIN = 0.1
_MIN_SIGNAL_VALUES = 32
_FED_BACK_CALLS = 32
Call = Callable[[Inputs], Sequence[Tensor] | None]  # None if the model fails on them, or gives NaN.


@dataclass(frozen=True)
class Seen:
    """What all the samples have in one input."""

    low: float
    high: float
    is_signal: bool  # It swings about zero, as sound and vibration do.
    is_binary: bool = False  # It has only zeros and ones.

    @classmethod
    def of(cls, samples: Rereadable[Inputs], position: int) -> "Seen":
        low, high, signs, power, total = math.inf, -math.inf, 0.0, 0.0, torch.zeros((), dtype=torch.float64)
        is_binary = True
        for sample in samples:
            if not (x := sample[position]).numel() or x.is_complex():
                return cls(-math.inf, math.inf, False)
            low, high = min(low, (x := x.double()).min().item()), max(high, x.max().item())
            is_binary = is_binary and bool(((x == 0) | (x == 1)).all())
            signs, power, total = signs + x.sign().mean().item(), power + x.square().mean().item(), total + x
        # The sum of values with no offset has the sum of their powers.
        is_centred = abs(signs) < len(samples) / 3 and total.square().mean().item() < 2 * power
        is_signal = sample[position].is_floating_point() and total.numel() >= _MIN_SIGNAL_VALUES and is_centred
        return cls(low, high, is_signal and high - low < math.inf, is_binary)

    @property
    def constant(self) -> float | None:
        return self.low if self.low == self.high else None


def readers(method: Method, value: Value, is_carrier: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """The calls that read a value, or a view of it, or what a carrier makes of it."""
    reached = {value}
    for node in method.graph.nodes:
        if not reached.isdisjoint(node.inputs):
            yield node
            if node.op == "call" and (node.attrs.target.is_view or is_carrier(node)):
                reached.update(node.outputs)


def quieter(samples: Sequence[Inputs], seen: Sequence[Seen]) -> Iterator[Made]:
    for sample in samples if any(each.is_signal for each in seen) else ():
        yield Made.of([x * _QUIETER_GAIN if each.is_signal else x for x, each in zip(sample, seen)], QUIETER)


def quiet_start(samples: Rereadable[Inputs], count: int) -> list[Made]:
    """State that follows the level would stay high after loud calls, so the quieter samples get a run of their own."""
    quiet = islice(cycle(sample for sample in samples if trial_of(sample) == QUIETER), count)
    return [Made.of(sample, QUIET_START, restarts=not at) for at, sample in enumerate(quiet)]


def feedback(method: Method, zeros: Sequence[int]) -> dict[int, int]:
    """For inputs that are always zero, the outputs that look like their next values: the last ones of their type."""
    found: dict[int, int] = {}
    for position in reversed(zeros):
        x, free = method.inputs[position], [at for at in range(len(method.outputs)) if at not in found.values()]
        if same := [at for at in free if (method.outputs[at].shape, method.outputs[at].dtype) == (x.shape, x.dtype)]:
            found[position] = same[-1]
    return found


def fed_back(samples: Sequence[Inputs], sources: dict[int, int], call: Call) -> Iterator[Made]:
    outputs = call(samples[0]) if sources else None
    for step in range(_FED_BACK_CALLS):
        if outputs is None:
            return
        inputs = [outputs[sources[at]] if at in sources else x for at, x in enumerate(samples[step % len(samples)])]
        yield Made.of(inputs, FED_BACK)
        outputs = call(inputs)
