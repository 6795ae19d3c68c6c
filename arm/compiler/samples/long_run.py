"""Runs a model with state until its values stop growing, so that calibration sees them at their full size."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice, repeat

from torch import Tensor

from arm.compiler.samples.selection import work
from arm.ir.graph import Origin, Value
from arm.ir.interpreter import Calls, Executor, interleaved
from arm.ir.program import Program

FAILURES = (IndexError, RuntimeError, ValueError)  # What PyTorch raises for an index past the end of a full cache.
_SETTLED, _UNBOUNDED = 1.03, 1.2  # Growth while the number of calls doubles. A random walk's is 1.41.
_MIN_CALLS, _MAX_CALLS = 16, 8192
_WORK = 300e6


@dataclass(frozen=True)
class LongRun:
    rounds: float  # How often to go through the samples. Less than a whole number if the model then fails.
    growing: list[Origin]  # The operators with floats that show no sign of a bound.


def long_run(program: Program, samples: Calls) -> LongRun:
    executor = Executor(program)
    peaks = defaultdict[Value | str, float](float)  # Of each float, and of each state's sum.
    grew_until: dict[Value | str, int] = {}
    length = sum(1 for _ in interleaved(samples, program))
    calls = (call for _ in repeat(None) for call in interleaved(samples, program))
    most = min(_MAX_CALLS, max(int(_WORK / work(program)), 4 * _MIN_CALLS))

    def note(key: Value | str, size: Tensor) -> None:
        peaks[key] = max(peaks[key], size.nan_to_num(0, 0, 0).item())

    def visit(value: Value, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and tensor.numel():
            note(value, tensor.abs().max())
        return tensor

    done, count, before = 0, length * math.ceil(_MIN_CALLS / length), None
    while True:
        for method, sample in islice(calls, count - done):
            try:
                executor.run(sample, method, visit)
            except FAILURES:
                return LongRun(done / length, [])
            done += 1
            for name, state in executor.states.items():  # A delay line fills, and a counter counts, at a steady peak.
                note(name, state.double().abs().sum())
        if before is not None:
            growth = {key: peak / before[key] for key, peak in peaks.items() if before.get(key)}
            if max(growth.values(), default=1) < _SETTLED:
                return LongRun(done / 2 / length, [])
            grew_until |= {key: done for key, factor in growth.items() if factor >= _SETTLED}
            if 2 * done > most:
                grown = {key for key, factor in growth.items() if factor > _UNBOUNDED}
                nodes = (node for node in program.union().nodes if not grown.isdisjoint((*node.inputs, *node.outputs)))
                needed = max((until for key, until in grew_until.items() if key not in grown), default=length)
                return LongRun(needed / length, [node.origin for node in nodes])
        before, count = dict(peaks), 2 * done
