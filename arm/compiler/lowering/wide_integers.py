"""Finds the int64 arithmetic that needs more than the 32 bits that a delegate gives it."""

from dataclasses import replace

import torch
from torch import Tensor

from arm.ir.graph import Graph, Value
from arm.ir.interpreter import Calls, Executor, interleaved
from arm.ir.program import Method, Program

_GROWING = {"add", "sub", "rsub", "mul", "pow", "sum", "cumsum", "prod", "cumprod", "mm", "bmm", "addmm", "_to_copy"}
_GROWING |= {"__lshift__", "bitwise_left_shift"}
_LIMIT = 1 << 29  # Other inputs may go further than the samples do.


def needing_64_bits(traced: Program, samples: Calls) -> dict[int, str]:
    """The reason for each such call, by `origin.index`."""
    graph, peaks = traced.union(), dict[Value, float]()
    grown = (node.outputs[0] for node in graph.nodes if node.op == "call" and node.attrs.target._opname in _GROWING)
    watched = {value for value in (*graph.inputs, *grown) if value.dtype == torch.int64 and value.numel}
    if not watched:
        return {}

    def visit(value: Value, tensor: Tensor) -> Tensor:
        if value.dtype == torch.int64 and value.numel:
            peaks[value] = max(peaks.get(value, 0), float(tensor.double().abs().max()))
        return tensor

    def run(program: Program) -> None:
        executor = Executor(program)
        for name, sample in interleaved(samples, traced, executor):
            executor.run(sample, name, visit)

    run(replace(traced, methods={name: _part(method, watched) for name, method in traced.methods.items()}))
    if max(peaks.values(), default=0) < _LIMIT:
        return {}
    run(traced)  # Shows how far the large values go on.
    reasons = {}
    for node in graph.nodes:
        if (peak := max(peaks.get(value, 0) for value in (*node.inputs, *node.outputs))) >= _LIMIT:
            reasons[node.origin.index] = f"its integers reach {peak:,.0f} and could overflow: a delegate has 32 bits"
    return reasons


def _part(method: Method, watched: set[Value]) -> Method:
    """Only what those values and the integer states need, which is seldom any layer."""
    graph = method.graph
    outputs = [value for node in graph.nodes for value in node.outputs if value in watched]
    stores = [method.loads[name] if y.dtype.is_floating_point else y for name, y in method.stores.items()]
    return Method(Graph(graph.inputs, graph.nodes, outputs + stores).pruned(), method.states)
