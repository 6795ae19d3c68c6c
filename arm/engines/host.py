"""Runs a program in this process, and converts between real values and a program's integer inputs and outputs."""

from collections.abc import Callable, Iterator, Sequence

import torch

from arm.engines.executor import Executor
from arm.formats.tensors import inputs_of, outputs_of
from arm.ir.graph import Graph, Node, Value
from arm.ir.program import Delegate, Program

RunGraph = Callable[[Graph, list[torch.Tensor]], list[torch.Tensor]]


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Those of branches too, but not those inside delegates."""
    for node in graph.nodes:
        yield node
        for attribute in node.attrs.values():
            if isinstance(attribute, Graph):
                yield from all_nodes(attribute)


def delegates(program: Program) -> list[Delegate]:
    return [node.attrs["delegate"] for node in all_nodes(program.graph) if node.op == "delegate"]


def encode_inputs(program: Program, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Quantize the real inputs that the program takes as integers."""
    encoded = []
    for value, tensor in zip(inputs_of(program), inputs, strict=True):
        if value.quant and tensor.is_floating_point():
            limits = torch.iinfo(value.dtype)
            inverse = 1 / torch.tensor(value.quant.scale, dtype=torch.float32)  # As the kernels compute it.
            steps = (tensor.float() * inverse).round() + value.quant.zero_point
            tensor = steps.clamp(limits.min, limits.max)
        encoded.append(tensor.to(value.dtype))
    return encoded


def decode_outputs(program: Program, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [
        (tensor.float() - value.quant.zero_point) * value.quant.scale if value.quant else tensor
        for value, tensor in zip(outputs_of(program), outputs, strict=True)
    ]


def graph_executor(program: Program, run_graph: RunGraph) -> Executor:
    """Runs each delegate by its TOSA graph."""

    def run_delegate(delegate: Delegate, inputs: list[torch.Tensor], _outputs: Sequence[Value]) -> list[torch.Tensor]:
        assert delegate.graph is not None
        return run_graph(delegate.graph, inputs)

    return Executor(program, run_delegate)
