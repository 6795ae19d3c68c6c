"""Runs a Program on the host: its CPU operators with PyTorch, and its delegates with a given function."""

from collections.abc import Callable, Sequence

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from arm.formats.tensors import check_types, dim_order, from_memory, inputs_of, quantize_arguments, to_memory
from arm.ir.graph import Graph, InputRef, Node, Value
from arm.ir.program import Delegate, Program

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
        known = dict(zip(graph.inputs, inputs, strict=True))
        last_reader = {value: node for node in graph.nodes for value in node.inputs} | dict.fromkeys(graph.outputs)
        for node in graph.nodes:
            results = self._node(node, [known[value] if value in known else _data(value) for value in node.inputs])
            known.update(zip(node.outputs, results, strict=True))
            for value in node.inputs:
                if last_reader[value] is node:
                    known.pop(value, None)
        return [known[value] if value in known else _data(value) for value in graph.outputs]

    def _node(self, node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if node.op == "call":
            return _call(node, inputs)
        if node.op == "cond":
            results = self._graph(node.attrs["then_graph" if inputs[0] else "else_graph"], inputs[1:])
            return [tensor.reshape(value.shape) for tensor, value in zip(results, node.outputs, strict=True)]
        if node.op == "delegate":
            delegate = node.attrs["delegate"]

            def run(memory: list[torch.Tensor]) -> Sequence[torch.Tensor]:
                return self.run_delegate(delegate, memory, node.outputs)

            return run_on_memory(run, inputs, delegate.graph, node.inputs, node.outputs)
        return [from_memory(_requantize(node, to_memory(inputs[0], node.inputs[0])), node.output)]


def run_on_memory(
    run: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    graph: Graph | None,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
) -> list[torch.Tensor]:
    """Calls a delegate on the memory of `tensors`, and reads its results as `outputs`."""
    stored = [Value(tuple(value.shape[axis] for axis in dim_order(value)), value.dtype) for value in inputs]
    operands = zip(tensors, inputs, graph.inputs if graph else stored, strict=True)
    results = run([to_memory(tensor, value).view(seen.dtype).reshape(seen.shape) for tensor, value, seen in operands])
    flat = (to_memory(result, Value(tuple(result.shape), result.dtype)) for result in results)
    return [from_memory(result.view(value.dtype), value) for result, value in zip(flat, outputs, strict=True)]


def _data(value: Value) -> torch.Tensor:
    assert value.data is not None, "a value is used before it is made"
    return value.data


def _call(node: Node, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    given = (node.attrs["args"], node.attrs["kwargs"])
    # As in the file, an operator sees row-major tensors, whatever strides PyTorch gave the results before it.
    args, kwargs = tree_map_only(InputRef, lambda operand: inputs[operand.index].contiguous(), given)
    return [tensor for tensor in tree_leaves(node.attrs["target"](*args, **kwargs)) if tensor is not None]


def _requantize(node: Node, tensor: torch.Tensor) -> torch.Tensor:
    scale, zero_point, low, high, dtype = quantize_arguments(node)
    if node.op == "dequantize":
        return ((tensor.float() - zero_point) * scale).to(node.output.dtype)
    inverse = 1 / torch.tensor(scale, dtype=torch.float32)  # As the runtimes round it.
    return (torch.round(tensor.float() * inverse).double() + zero_point).clamp(low, high).to(dtype)
