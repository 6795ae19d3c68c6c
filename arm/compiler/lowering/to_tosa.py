"""From a graph of calls to float TOSA, with the calls that stay on the CPU left among it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import zip_longest

import torch

from arm.base.errors import Unsupported
from arm.base.target import Target
from arm.compiler.lowering.cpu_kernels import cannot_run
from arm.compiler.lowering.probabilities import probability_outputs
from arm.compiler.lowering.rules import TOO_WIDE, Lowering, aten, lower_call
from arm.ir.attributes import Loop
from arm.ir.builder import inverse
from arm.ir.graph import Graph, Node, Origin, Value
from arm.ir.passes import Refused
from arm.ir.program import Method, Program

_EDGE_CAST = "a delegate has no {} tensors, so the CPU converts them at its edge"


class _Sides:
    """Each traced value as the CPU has it and as a delegate has it. Either is made from the other on demand."""

    def __init__(self, b: Lowering, inputs: list[Value]) -> None:
        self.b = b
        self.outer = {value: value for value in inputs}
        self.inner: dict[Value, Value] = {}
        self.too_wide: set[Value] = set()
        self.before_cast: dict[Value, Value] = {}

    def copy_on_cpu(self, x: Value, dtype: torch.dtype, order: tuple[int, ...] | None, reason: str) -> Value:
        layout = torch.channels_last if order else torch.contiguous_format
        output = Value(x.shape, dtype, dim_order=order)
        self.b.call(aten._to_copy.default, [x], output, reason, dtype=dtype, memory_format=layout)
        self.b.nodes[-1].origin = replace(self.b.origin, op=str(aten._to_copy.default), index=-1)
        return output

    def for_delegate(self, value: Value) -> Value:
        if value in self.too_wide:
            raise Unsupported(TOO_WIDE)
        if value not in self.inner:
            dtype = self.b.inner_dtype(value.dtype)
            if not value.numel:
                return Value.constant(torch.zeros(value.shape, dtype=dtype))
            self.inner[value] = self._entered(value, dtype) if value.data is None else _narrowed(value, dtype)
        return self.inner[value]

    def _entered(self, value: Value, dtype: torch.dtype) -> Value:
        x = self.outer[value]
        if x.dtype != dtype:
            x = self.copy_on_cpu(x, dtype, x.dim_order, _EDGE_CAST.format(x.dtype))
            self.before_cast[x] = self.outer[value]
        if order := x.dim_order:
            stored = self.b.emit("reinterpret", x, shape=[x.shape[axis] for axis in order])
            return self.b.transpose(stored, inverse(order))
        return x

    def for_cpu(self, value: Value, order: tuple[int, ...] | None = None) -> Value:
        if value.data is not None:
            return replace(value, quant=None)
        if order and value not in self.outer:
            x = Value(value.shape, self.inner[value].dtype, dim_order=order)
            stored = self.b.transpose(self.inner[value], order)
            self.b.append(Node("reinterpret", (stored,), (x,), origin=self.b.origin))
        else:
            x = self.outer.get(value) or self.inner[value]
        if x.dtype != value.dtype:
            x = self.before_cast.get(x, x)
        if x.dtype != value.dtype:
            x = self.copy_on_cpu(x, value.dtype, order, _EDGE_CAST.format(value.dtype))
        elif x.dim_order != order:
            x = self.copy_on_cpu(x, x.dtype, order, "an operator on the CPU needs another dim order")
        if order is None:
            self.outer[value] = x
        return x


def _fits(data: torch.Tensor, dtype: torch.dtype) -> bool:
    return data.dtype != torch.int64 or torch.equal(data.to(dtype).long(), data)


def _narrowed(constant: Value, dtype: torch.dtype) -> Value:
    assert constant.data is not None
    if not _fits(constant.data, dtype):
        raise Unsupported(TOO_WIDE)
    return Value.constant(constant.data.to(dtype), constant.quant)


def _results(b: Lowering, node: Node, inputs: list[Value], needed: set[Value]) -> list[Value]:
    if node.op == "while_loop":
        return _loop(b, node, inputs)
    if any(value in needed and not value.numel for value in node.outputs):
        return [Value.constant(torch.zeros(v.shape, dtype=b.inner_dtype(v.dtype))) for v in node.outputs]
    b.wanted = max((at for at, value in enumerate(node.outputs, 1) if value in needed), default=1)
    results = lower_call(b, node, inputs)
    if len(results) < b.wanted:
        raise Unsupported("one of its further results is used, which a delegate cannot make")
    return results


def _loop(outer: Lowering, loop: Node[Loop], operands: list[Value]) -> list[Value]:
    if not outer.target.has_loops:
        raise Unsupported(f"{outer.target.name} has no loops, so the trip count must not depend on the input")

    def lowered(graph: Graph) -> Graph:
        b, needed = Lowering(outer.target, outer.quantized), {*graph.users(), *graph.outputs}
        inputs = [Value(x.shape, x.dtype) for x in operands]
        sides = _Sides(b, [])
        sides.inner.update(zip(graph.inputs, inputs))
        for node in graph.nodes:
            b.origin = replace(node.origin, index=outer.origin.index)
            sides.inner.update(zip(node.outputs, _results(b, node, list(map(sides.for_delegate, node.inputs)), needed)))
        return b.graph(inputs, list(map(sides.for_delegate, graph.outputs)))

    outputs = tuple(Value(x.shape, x.dtype) for x in operands)
    outer.append(Node("while_loop", tuple(operands), outputs, Loop(*map(lowered, loop.attrs.graphs())), outer.origin))
    return list(outputs)


def _lower_method(method: Method, b: Lowering, on_cpu: Mapping[int, str], narrowed: Collection[str]) -> Method:
    graph, refused = method.graph, dict[Origin, str]()
    loads = {x: replace(x, dtype=b.inner_dtype(x.dtype)) for name, x in method.loads.items() if name in narrowed}
    sides, needed = _Sides(b, [x for x in graph.inputs if x not in loads]), {*graph.users(), *graph.outputs}
    sides.inner.update(loads)
    for node in graph.nodes:
        b.origin = node.origin
        reason = on_cpu.get(node.origin.index)
        if reason is None:
            try:
                results = _results(b, node, list(map(sides.for_delegate, node.inputs)), needed)
                sides.inner.update(zip(node.outputs, results))
                continue
            except Unsupported as error:
                reason = refused[node.origin] = str(error)
        if node.op == "while_loop":
            raise cannot_run(node.origin, reason)
        if reason == TOO_WIDE:
            sides.too_wide.update(value for value in node.outputs if value.dtype == torch.int64)
        call = node.over(*map(sides.for_cpu, node.inputs))
        call.reason = reason
        b.append(call)
        sides.outer.update(zip(node.outputs, call.outputs))
    if refused:
        raise Refused(refused)
    outputs = []
    for value, order in zip_longest(method.outputs, method.output_dim_orders):
        b.origin = value.node.origin if value.node else Origin()
        outputs.append(sides.for_cpu(value, order))
    outputs += [sides.for_delegate(y) if name in narrowed else sides.for_cpu(y) for name, y in method.stores.items()]
    lowered = b.graph([loads.get(x, x) for x in graph.inputs], outputs)
    return Method(lowered, method.states, probabilities=probability_outputs(method))


def lower_to_tosa(program: Program, target: Target, quantized: bool, on_cpu: Mapping[int, str]) -> Program:
    """The calls `on_cpu`, by `origin.index`, stay as they are. Raises Refused if the rules of others refuse."""
    states, narrowed = dict(program.states), []
    for name in program.states_apart_from(lambda node: node.origin.index in on_cpu):
        initial = states[name].initial
        if _fits(initial, dtype := Lowering(target, quantized).inner_dtype(initial.dtype)):
            states[name] = replace(states[name], initial=initial.to(dtype))  # Only delegates see it.
            narrowed.append(name)
    lowered = (_lower_method(each, Lowering(target, quantized), on_cpu, narrowed) for each in program.methods.values())
    return Program(dict(zip(program.methods, lowered)), states)
