"""Turns a compiled Program back into an ExportedProgram, whose delegates exir takes as already lowered."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import executorch.extension.pybindings.portable_lib  # The next library links against it.
import executorch.kernels.quantized  # noqa: F401  Declares the out variants that exir needs.
import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.utils._pytree import tree_leaves, tree_map_only, tree_unflatten

from arm.engines.executor import run_on_memory
from arm.formats import kernels
from arm.formats.pte_writer import compile_specs
from arm.formats.tensors import dim_order, inputs_of, outputs_of, quantize_arguments, table_of, value_of
from arm.formats.tosa_file import deserialize, serialize
from arm.frontend.converted import arguments
from arm.ir import builtin
from arm.ir.graph import Graph, InputRef, Node, Value
from arm.ir.program import Program

Tensors = list[torch.Tensor]


@torch.library.custom_op("arm_aot::tosa", mutates_args=())
def _run_tosa(inputs: list[torch.Tensor], graph: torch.Tensor, signature: str) -> list[torch.Tensor]:
    """What a delegate does when the lowered program is called in Python."""
    tosa = deserialize(graph.numpy().tobytes())
    types = _types(signature)
    return [t.clone() for t in run_on_memory(lambda tensors: builtin.run(tosa, tensors), inputs, tosa, *types)]


@_run_tosa.register_fake
def _(inputs: Tensors, graph: torch.Tensor, signature: str) -> Tensors:
    return [_empty(value) for value in _types(signature)[1]]


def to_exported(program: Program, original: ExportedProgram) -> ExportedProgram:
    """It takes and returns the same structures as `original`, from which `program` was compiled."""
    leaves = [
        spec.arg if isinstance(spec.arg, TensorArgument) else getattr(spec.arg, "value", None)
        for spec in original.graph_signature.output_specs
        if spec.kind == OutputKind.USER_OUTPUT
    ]
    module = _Interpreter(program)

    def forward(*args: Any, **kwargs: Any) -> Any:
        results = iter(module.run([leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]))
        filled = [next(results) if isinstance(leaf, TensorArgument) else leaf for leaf in leaves]
        return tree_unflatten(filled, original.call_spec.out_spec)

    module.forward = forward
    return torch.export.export(module, *arguments(original, map(_empty, inputs_of(program))), strict=False)


def with_real_edges(program: Program) -> Program:
    """Takes and gives floats in the place of quantized integers."""
    graph = program.graph
    real = {
        value: Value(value.shape, torch.float32, dim_order=value.dim_order)
        for value in inputs_of(program)
        if value.quant
    }
    first = [Node("quantize", (source,), (value,)) for value, source in real.items()]
    last = {
        value: Node("dequantize", (value,), (Value(value.shape, torch.float32, dim_order=value.dim_order),))
        for value in outputs_of(program)
        if value.quant
    }
    inputs = [real.get(value, value) for value in graph.inputs]
    outputs = [last[value].output if value in last else value for value in outputs_of(program)]
    outputs += graph.outputs[len(outputs) :]
    return Program(Graph(inputs, [*first, *graph.nodes, *last.values()], outputs), program.states)


class _Interpreter(torch.nn.Module):
    """Calls a program's nodes one by one, to be traced. Each tensor has the strides of its value's dim order."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.names: dict[Value | Node, str] = {}
        for i, initial in enumerate(program.states):
            self.register_buffer(f"state_{i}", initial.clone())
        self._adopt(program.graph)

    def _adopt(self, graph: Graph) -> None:
        for value in (*(value for node in graph.nodes for value in node.inputs), *graph.outputs):
            if value.data is not None and value not in self.names:
                self.names[value] = f"constant_{len(self.names)}"
                self.register_buffer(self.names[value], _empty(value).copy_(value.data))
        for node in graph.nodes:
            if node.op == "delegate":
                self.names[node] = f"delegate_{len(self.names)}"
                self.add_module(self.names[node], _lowered(node))
            elif node.op == "cond":
                self._adopt(node.attrs["then_graph"])
                self._adopt(node.attrs["else_graph"])

    def run(self, inputs: Tensors) -> Tensors:
        states = [getattr(self, f"state_{i}") for i in range(len(self.program.states))]
        graph = self.program.graph
        results = self._graph(graph, [*inputs, *states])
        results = [result.clone() if any(result is state for state in states) else result for result in results]
        count = len(results) - len(states)
        for state, new in zip(states, results[count:]):
            state.copy_(new)
        return results[:count]

    def _graph(self, graph: Graph, inputs: Sequence[torch.Tensor]) -> Tensors:
        known = dict(zip(graph.inputs, inputs, strict=True))

        def read(value: Value) -> torch.Tensor:
            return _laid(known[value], dim_order(value)) if value in known else getattr(self, self.names[value])

        for node in graph.nodes:
            known.update(zip(node.outputs, tree_leaves(self._node(node, list(map(read, node.inputs)))), strict=True))
        return [read(value) for value in graph.outputs]

    def _node(self, node: Node, inputs: Tensors) -> Any:
        if node.op == "delegate":
            return getattr(self, self.names[node])(*inputs)
        if node.op == "cond":
            branches = (self._branch(node.attrs[name]) for name in ("then_graph", "else_graph"))
            return torch.ops.higher_order.cond(inputs[0], *branches, tuple(inputs[1:]))
        if node.op == "call":
            target = node.attrs["target"]
            if target in kernels.COPIES:
                return inputs[0].to(node.output.dtype)
            given = (node.attrs["args"], node.attrs["kwargs"])
            args, kwargs = tree_map_only(InputRef, lambda operand: inputs[operand.index].contiguous(), given)
            return kernels.copying(target)(*args, **kwargs)
        return getattr(torch.ops.quantized_decomposed, f"{node.op}_per_tensor")(inputs[0], *quantize_arguments(node))

    def _branch(self, graph: Graph) -> Callable[..., tuple[torch.Tensor, ...]]:
        return lambda *inputs: tuple(result.clone() for result in self._graph(graph, inputs))


class _Tosa(torch.nn.Module):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self.signature = json.dumps([list(map(table_of, values)) for values in (node.inputs, node.outputs)])
        self.tosa = torch.frombuffer(bytearray(serialize(node.attrs["delegate"].graph)), dtype=torch.uint8)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_run_tosa(list(inputs), self.tosa, self.signature))


def _lowered(node: Node) -> LoweredBackendModule:
    delegate = node.attrs["delegate"]
    stand_in = torch.export.export(_Tosa(node), tuple(map(_empty, node.inputs)), strict=False)
    specs = [CompileSpec(key, value) for key, value in compile_specs(node).items()]
    return LoweredBackendModule(stand_in, delegate.backend, delegate.payload, specs)


def _types(signature: str) -> list[list[Value]]:
    return [list(map(value_of, tables)) for tables in json.loads(signature)]


def _empty(value: Value) -> torch.Tensor:
    return torch.empty_permuted(value.shape, dim_order(value), dtype=value.dtype)


def _laid(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last if order == (0, 2, 3, 1) else torch.contiguous_format)
