"""Runs the real-valued graph on samples, and observes the values that will need a scale."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from arm.compiler.quantization.observer import Observer
from arm.ir.builder import CONVOLUTIONS
from arm.ir.graph import Graph, Value
from arm.ir.interpreter import Visitor, run
from arm.ir.masks import before_softmax

Sample = Sequence[Tensor]


def calls(graph: Graph, states: Sequence[Tensor], samples: Iterable[Sample], visit: Visitor) -> Iterator[list[Tensor]]:
    """The outputs of one call for each sample, with the state carried from each to the next."""
    for sample in samples:
        outputs = run(graph, [*sample, *states], visit)
        count = len(outputs) - len(states)
        states = outputs[count:]
        yield outputs[:count]


def calibrate(
    graph: Graph,
    states: Sequence[Tensor],
    samples: Iterable[Sample],
    skipped: set[Value],
    progress: Callable[[int], None] = lambda _: None,
) -> dict[Value, Observer]:
    maskable = before_softmax(graph, or_maximum=True)
    convolved = {node.inputs[0] for node in graph.nodes if node.op in CONVOLUTIONS}
    cast = {node.inputs[0] for node in graph.nodes if node.op == "cast"}
    observers = {
        value: Observer(value in maskable, value in convolved)
        for value in (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
        if (value.dtype == torch.float32 or value in cast) and (value not in skipped or value in convolved)
    }

    def visit(value: Value, tensor: Tensor) -> Tensor:
        if value in observers:
            observers[value].add(tensor.float())
        return tensor

    for done, _ in enumerate(calls(graph, states, samples, visit), 1):
        progress(done)
    for value in maskable:
        if value.data is not None and value.dtype == torch.float32:
            observers[value] = Observer(may_be_masked=True)
            observers[value].add(value.data)
    return observers
