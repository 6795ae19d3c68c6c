"""Turns a compiled Program back into an ExportedProgram, whose delegates exir takes as already lowered."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import executorch.extension.pybindings.portable_lib  # The next library links against it.
import executorch.kernels.quantized  # noqa: F401  Declares the out variants that exir needs.
import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.utils._pytree import tree_leaves, tree_unflatten

from arm.base.target import Target
from arm.formats import kernels
from arm.formats.pte_writer import compile_specs
from arm.formats.tensors import table_of, value_of
from arm.formats.tosa_file import deserialize, serialize
from arm.frontend.export import arguments
from arm.ir.builder import Builder
from arm.ir.graph import Node, Value
from arm.ir.interpreter import run, run_tosa
from arm.ir.memory import dim_order, quantize_arguments, run_on_memory
from arm.ir.passes import rebuild
from arm.ir.program import Program

Tensors = list[torch.Tensor]


@torch.library.custom_op("arm_aot::tosa", mutates_args=())
def _delegate_call(inputs: list[torch.Tensor], graph: torch.Tensor, signature: str) -> list[torch.Tensor]:
    """What a delegate does when the lowered program is called in Python."""
    tosa = deserialize(graph.numpy().tobytes())
    return [t.clone() for t in run_on_memory(partial(run_tosa, tosa), inputs, tosa, *_types(signature))]


@_delegate_call.register_fake
def _(inputs: Tensors, graph: torch.Tensor, signature: str) -> Tensors:
    return [_empty(value) for value in _types(signature)[1]]


def to_exported(program: Program, original: ExportedProgram) -> ExportedProgram:
    """It takes and returns the same structures as `original`, from which `program` was compiled."""
    leaves = [
        spec.arg if isinstance(spec.arg, TensorArgument) else getattr(spec.arg, "value", None)
        for spec in original.graph_signature.output_specs
        if spec.kind == OutputKind.USER_OUTPUT
    ]
    module = _Traceable(program)

    def forward(*args: Any, **kwargs: Any) -> Any:
        results = iter(module.run([leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]))
        filled = [next(results) if isinstance(leaf, TensorArgument) else leaf for leaf in leaves]
        return tree_unflatten(filled, original.call_spec.out_spec)

    module.forward = forward
    return torch.export.export(module, *arguments(original, map(_empty, program.default.inputs)), strict=False)


def with_float_edges(program: Program, target: Target) -> Program:
    """Takes and gives floats in the place of quantized integers."""
    method, b = program.default, Builder(target, simplify=False)
    floats = {x: replace(x, dtype=torch.float32, quant=None) for x in method.inputs if x.quant}
    new = {x: b.quantize(floats[x], x.dtype, x.quant) for x in floats if x.quant}
    graph = rebuild(method.graph, b, None, new)
    outputs = [b.dequantize(y) if y.quant and at < len(method.outputs) else y for at, y in enumerate(graph.outputs)]
    return program.mapped(lambda old: b.graph([floats.get(x, x) for x in old.inputs], outputs))


class _Traceable(torch.nn.Module):
    """Runs a program with exir's operators. Each tensor has the strides of its value's dim order."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.method, graph = program.default, program.default.graph
        self.names: dict[Value | Node | str, str] = {}
        for state in self.method.states:
            self.register_buffer(self._name(state, "state"), program.states[state].initial.clone())
        for value in dict.fromkeys((*graph.users(), *graph.outputs)):
            if value.data is not None:
                self.register_buffer(self._name(value, "constant"), _empty(value).copy_(value.data))
        for node in (node for node in graph.nodes if node.op == "delegate"):
            self.add_module(self._name(node, "delegate"), _lowered(node))

    def _name(self, item: Value | Node | str, kind: str) -> str:
        return self.names.setdefault(item, f"{kind}_{len(self.names)}")

    def _operands(self, values: Sequence[Value], tensors: Sequence[torch.Tensor]) -> Tensors:
        pairs = zip(values, tensors)
        return [getattr(self, self.names[v]) if v in self.names else _in_order_of(v, x) for v, x in pairs]

    def run(self, inputs: Tensors) -> Tensors:
        states, graph = [getattr(self, self.names[state]) for state in self.method.states], self.method.graph
        results = self._operands(graph.outputs, run(graph, [*inputs, *states], evaluate=self._node))
        results = [result.clone() if any(result is state for state in states) else result for result in results]
        for state, new in zip(states, results[len(self.method.outputs) :]):
            state.copy_(new)
        return results[: len(self.method.outputs)]

    def _node(self, node: Node, operands: Sequence[torch.Tensor]) -> Tensors:
        inputs = self._operands(node.inputs, operands)
        if node.op == "delegate":
            return tree_leaves(getattr(self, self.names[node])(*inputs))
        if node.op != "call":
            convert = getattr(torch.ops.quantized_decomposed, f"{node.op}_per_tensor")
            return [convert(inputs[0], *quantize_arguments(node))]
        if node.attrs.target in kernels.COPIES:
            return [inputs[0].to(node.output.dtype)]
        args, kwargs = node.attrs.bind([x.contiguous() for x in inputs])
        return tree_leaves(kernels.copying(node.attrs.target)(*args, **kwargs))


class _Tosa(torch.nn.Module):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self.signature = json.dumps([list(map(table_of, values)) for values in (node.inputs, node.outputs)])
        self.tosa = torch.frombuffer(bytearray(serialize(node.attrs.delegate.graph)), dtype=torch.uint8)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_delegate_call(list(inputs), self.tosa, self.signature))


def _lowered(node: Node) -> LoweredBackendModule:
    delegate = node.attrs.delegate
    stand_in = torch.export.export(_Tosa(node), tuple(map(_empty, node.inputs)), strict=False)
    specs = [CompileSpec(key, value) for key, value in compile_specs(node).items()]
    return LoweredBackendModule(stand_in, delegate.backend, delegate.payload, specs)


def _types(signature: str) -> list[list[Value]]:
    return [list(map(value_of, tables)) for tables in json.loads(signature)]


def _empty(value: Value) -> torch.Tensor:
    return torch.empty_permuted(value.shape, dim_order(value), dtype=value.dtype)


def _in_order_of(value: Value, tensor: torch.Tensor) -> torch.Tensor:
    is_last = dim_order(value) == (0, 2, 3, 1)
    return tensor.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)
