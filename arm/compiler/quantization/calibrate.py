"""Runs the float program on samples, and observes the values that will need a scale."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from arm.compiler.quantization.observer import Observer
from arm.compiler.samples.selection import LONG_RUN, trial_of
from arm.compiler.samples.trials import QUIET_START, QUIETER
from arm.ir.graph import Value
from arm.ir.interpreter import Calls, Executor, interleaved
from arm.ir.masks import before_softmax
from arm.ir.memory import encoded
from arm.ir.operators import CONVOLUTIONS
from arm.ir.passes import Progress
from arm.ir.program import Program


def calibrate(
    program: Program, samples: Calls, skipped: set[Value], progress: Progress, twins: Iterable[Sequence[Value]] = ()
) -> dict[Value, Observer]:
    """Each group of `twins` has one observer."""
    graph, executor = program.union(), Executor(program)
    maskable = before_softmax(graph, or_maximum=True)
    for state in (set(program.values_of(name)) for name in program.states):
        if not maskable.isdisjoint(state):  # A mask that is stored reaches the softmax of a later call.
            maskable = before_softmax(graph, or_maximum=True, known=maskable | state)
    convolved = {node.inputs[0] for node in graph.nodes if node.op in CONVOLUTIONS}
    cast = {node.inputs[0] for node in graph.nodes if node.op == "cast"}
    before_functions = {node.inputs[0] for node in graph.nodes if node.op == "function"}
    observers = {
        value: Observer(value in maskable, value in convolved)
        for value in (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
        if (value.dtype == torch.float32 or value in cast) and (value not in skipped or value in convolved)
    }
    for group in ([value for value in group if value in observers] for group in twins):
        if len({(value in maskable, value in convolved and value.shape[-1]) for value in group}) == 1:
            observers |= dict.fromkeys(group, observers[group[0]])

    def visit(value: Value, tensor: Tensor) -> Tensor:
        if (observer := observers.get(value)) and tensor.numel():
            is_quiet = trial_of(sample) in (QUIETER, QUIET_START)
            if not is_quiet and value in before_functions:
                observer.loud_low = min(observer.loud_low, tensor.min().item())
            # Quiet values that the range holds would only draw it in, and so clip more of the loud ones.
            if not is_quiet or tensor.min() < observer.low or tensor.max() > observer.high:
                observer.add(tensor.float(), is_typical=trial_of(sample) in (None, LONG_RUN))
        return tensor

    for done, (method, sample) in enumerate(interleaved(samples, program, executor), 1):
        executor.run(list(map(encoded, sample, program.methods[method].inputs)), method, visit)
        progress("calibrating", done, max(done, sum(map(len, samples.values()))))
    for value in maskable:
        if value.data is not None and value.dtype == torch.float32:
            observers[value] = Observer(may_be_masked=True)
            observers[value].add(value.data)
    return observers
