"""Runs a Program on the host: its CPU operators with PyTorch, and its delegates with a given function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from arm.graph.ir import Graph, Node, Operand, Value
from arm.graph.program import Delegate, Program
from arm.pte.tensors import check_types, dim_order, from_memory, inputs_of, to_memory

RunDelegate = Callable[[Delegate, list[torch.Tensor], Sequence[Value]], Sequence[torch.Tensor]]


class Executor:
    """Keeps the program's states from one run to the next.

    `run_delegate` sees raw memory. Its inputs are contiguous, in the shapes of the delegate's graph if it has one and
    else with their axes in memory order. Only the order of the elements of its results counts, not their shapes.
    """

    def __init__(self, program: Program, run_delegate: RunDelegate) -> None:
        self.program = program
        self.run_delegate = run_delegate
        self.states = list(program.states)

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        graph, count = self.program.graph, len(self.states)
        check_types(inputs, inputs_of(self.program), "The call")
        with torch.no_grad():
            results = [tensor.clone() for tensor in self._graph(graph, [*inputs, *self.states])]
        self.states = results[len(results) - count :]
        return results[: len(results) - count]

    def _graph(self, graph: Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        known: dict[Value, Any] = dict(zip(graph.inputs, inputs, strict=True))
        last_reader = {value: node for node in graph.nodes for value in node.inputs} | dict.fromkeys(graph.outputs)
        for node in graph.nodes:
            results = self._node(node, [known.get(value, value.data) for value in node.inputs])
            known.update(zip(node.outputs, results, strict=True))
            for value in node.inputs:
                if last_reader[value] is node:
                    known.pop(value, None)
        return [known.get(value, value.data) for value in graph.outputs]

    def _node(self, node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if node.op == "call":
            return _call(node, inputs)
        if node.op == "cond":
            results = self._graph(node.attrs["then_graph" if inputs[0] else "else_graph"], inputs[1:])
            return [tensor.reshape(value.shape) for tensor, value in zip(results, node.outputs, strict=True)]
        memory = [to_memory(tensor, value) for tensor, value in zip(inputs, node.inputs)]
        results = self._delegate(node, memory) if node.op == "delegate" else [_requantize(node, memory[0])]
        return [from_memory(tensor, value) for tensor, value in zip(results, node.outputs, strict=True)]

    def _delegate(self, node: Node, memory: list[torch.Tensor]) -> list[torch.Tensor]:
        delegate = node.attrs["delegate"]
        if delegate.graph:
            pairs = zip(memory, delegate.graph.inputs, strict=True)
            inputs = [flat.view(value.dtype).reshape(value.shape) for flat, value in pairs]
        else:
            shapes = ([value.shape[axis] for axis in dim_order(value)] for value in node.inputs)
            inputs = [flat.reshape(shape) for flat, shape in zip(memory, shapes)]
        results = zip(self.run_delegate(delegate, inputs, node.outputs), node.outputs, strict=True)
        return [to_memory(t, Value(tuple(t.shape), t.dtype)).view(value.dtype) for t, value in results]


def _call(node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    given = (node.attrs["args"], node.attrs["kwargs"])
    # As in the file, an operator sees row-major tensors, whatever strides PyTorch gave the results before it.
    args, kwargs = tree_map_only(Operand, lambda operand: inputs[operand.index].contiguous(), given)
    return [tensor for tensor in tree_leaves(node.attrs["target"](*args, **kwargs)) if tensor is not None]


def _requantize(node: Node, tensor: torch.Tensor) -> torch.Tensor:
    integer = node.output if node.op == "quantize" else node.inputs[0]
    assert integer.quant
    scale, zero_point = integer.quant.scale, integer.quant.zero_point
    if node.op == "dequantize":
        return ((tensor.to(torch.float32) - zero_point) * scale).to(node.output.dtype)
    limits = torch.iinfo(integer.dtype)
    steps = torch.round(tensor.to(torch.float32) * (1.0 / scale)).double() + zero_point
    return steps.clamp(node.attrs.get("min", limits.min), node.attrs.get("max", limits.max)).to(integer.dtype)
