"""Runs each delegate's own code on the simulator that its payload calls for, and holds it to the delegate's graph."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from arm.base.errors import CheckError
from arm.formats.needs import CORTEX_M, ETHOS_U
from arm.formats.tensors import to_bytes
from arm.ir.graph import Value
from arm.ir.interpreter import Executor, RunDelegate, evaluate, run_tosa
from arm.ir.loops import trips_of
from arm.ir.program import Delegate, Program
from arm.simulator import cortex_m
from arm.simulator import run as npu

_SIMULATED_TRIPS = 4  # A loop's first often carries only zeros, which would hide wrong weights.


def engine_refusal(delegate: Delegate) -> str | None:
    return None if delegate.backend in (ETHOS_U, CORTEX_M) else f"no simulator runs {delegate.backend}"


def refusal(delegate: Delegate) -> str | None:
    """Why the compiler's check runs only its graph."""
    return "a Cortex-M delegate has no command stream" if delegate.backend == CORTEX_M else engine_refusal(delegate)


def delegate_runner() -> RunDelegate:
    """For one loaded program, whose decoded weights it keeps."""
    simulator = npu.Simulator()

    def run(delegate: Delegate, inputs: Sequence[Tensor], outputs: Sequence[Value]) -> list[Tensor]:
        given = list(map(_memory, inputs))
        if delegate.backend == CORTEX_M:
            results = cortex_m.run_payload(delegate.payload, given, [value.nbytes for value in outputs])
        else:
            results = simulator.run_payload(delegate.payload, given)
        return [torch.frombuffer(bytearray(data), dtype=y.dtype) for data, y in zip(results, outputs, strict=True)]

    return run


def checking_executor(program: Program) -> Executor:
    """Runs delegates by their graphs. Vela has faults that leave no sign, so each one's first call is simulated."""
    unchecked = Counter(delegate for delegate in program.delegates() if refusal(delegate) is None)
    for node, trips in trips_of(program.union()).items():
        if node.op == "delegate" and node.attrs.delegate in unchecked:
            unchecked[node.attrs.delegate] = min(trips, _SIMULATED_TRIPS)

    def run_and_compare(delegate: Delegate, inputs: list[Tensor], outputs: Sequence[Value]) -> list[Tensor]:
        assert delegate.graph
        expected = run_tosa(delegate.graph, inputs)
        given, wanted = ([*map(_memory, tensors)] for tensors in (inputs, expected))
        if unchecked[delegate] > 0 and npu.run_payload(delegate.payload, given) != wanted:
            raise CheckError(
                "Vela's command stream does not compute what its TOSA graph does, so no program was written. Please"
                " report the model. Another precision may avoid the fault."
            )
        unchecked[delegate] -= 1
        return expected

    return Executor(program, partial(evaluate, run_delegate=run_and_compare))


def _memory(tensor: Tensor) -> bytes:
    return to_bytes(tensor, Value(tuple(tensor.shape), tensor.dtype))
