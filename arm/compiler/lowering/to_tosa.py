"""From a graph of calls to real-valued TOSA, with the calls that stay on the CPU left among it."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from arm.base.errors import Unsupported
from arm.base.target import Family, Target
from arm.compiler.lowering.rules import TOO_WIDE, Lowering, aten, lower_call
from arm.ir.builder import inverse
from arm.ir.graph import Graph, InputRef, Node, Origin, Value
from arm.ir.program import Program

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
        output = Value(x.shape, dtype, dim_order=order)
        layout = torch.channels_last if order else torch.contiguous_format
        attrs = {"target": aten._to_copy.default, "args": (InputRef(0),), "reason": reason}
        attrs["kwargs"] = {"dtype": dtype, "memory_format": layout}
        origin = replace(self.b.origin, op=str(aten._to_copy.default), index=-1)
        self.b.nodes.append(Node("call", (x,), (output,), attrs, origin))
        return output

    def for_delegate(self, value: Value) -> Value:
        if value in self.too_wide:
            raise Unsupported(TOO_WIDE)
        if value not in self.inner:
            dtype = self.b.inner_dtype(value.dtype)
            if not value.numel:
                return Value.constant(torch.zeros(value.shape, dtype=dtype))
            self.inner[value] = self._entered(value, dtype) if value.data is None else _narrowed(value.data, dtype)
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
            return value
        if order and value not in self.outer:
            x = Value(value.shape, self.inner[value].dtype, dim_order=order)
            stored = self.b.transpose(self.inner[value], order)
            self.b.nodes.append(Node("reinterpret", (stored,), (x,), origin=self.b.origin))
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


def _narrowed(data: torch.Tensor, dtype: torch.dtype) -> Value:
    narrow = data.to(dtype)
    if data.dtype == torch.int64 and not torch.equal(narrow.long(), data):
        raise Unsupported(TOO_WIDE)
    return Value.constant(narrow)


def _results(b: Lowering, node: Node, inputs: list[Value], needed: set[Value]) -> list[Value]:
    if "body_graph" in node.attrs:
        return _loop(b, node, inputs)
    if any(value in needed and not value.numel for value in node.outputs):
        return [Value.constant(torch.zeros(v.shape, dtype=b.inner_dtype(v.dtype))) for v in node.outputs]
    b.wanted = max((at for at, value in enumerate(node.outputs, 1) if value in needed), default=1)
    results = lower_call(b, node, inputs)
    if len(results) < b.wanted:
        raise Unsupported("one of its further results is used, which a delegate cannot make")
    return results


def _loop(outer: Lowering, loop: Node, operands: list[Value]) -> list[Value]:
    if outer.target.is_u55_like or outer.target.family is Family.CORTEX_M:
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

    graphs = {name: lowered(loop.attrs[name]) for name in ("cond_graph", "body_graph")}
    outputs = tuple(Value(x.shape, x.dtype) for x in operands)
    outer.nodes.append(Node("while_loop", tuple(operands), outputs, graphs, outer.origin))
    return list(outputs)


def lower_to_tosa(
    program: Program, target: Target, quantized: bool, on_cpu: Mapping[int, str]
) -> tuple[Graph, dict[int, str]]:
    """Also returns the calls whose rules refused, by `origin.index`. They stay on the CPU, as those `on_cpu` do."""
    graph, b = program.graph, Lowering(target, quantized)
    sides, refused = _Sides(b, graph.inputs), {}
    needed = {*graph.users(), *graph.outputs}
    for node in graph.nodes:
        b.origin = node.origin
        reason = on_cpu.get(node.origin.index)
        if reason is None:
            try:
                results = _results(b, node, list(map(sides.for_delegate, node.inputs)), needed)
                sides.inner.update(zip(node.outputs, results))
                continue
            except Unsupported as error:
                reason = refused[node.origin.index] = str(error)
        if reason == TOO_WIDE:
            sides.too_wide.update(value for value in node.outputs if value.dtype == torch.int64)
        call = replace(node, outputs=tuple(Value(v.shape, v.dtype) for v in node.outputs))
        call.inputs, call.attrs = tuple(sides.for_cpu(value) for value in node.inputs), node.attrs | {"reason": reason}
        b.nodes.append(call)
        sides.outer.update(zip(node.outputs, call.outputs))
    outputs = []
    for value, order in zip(graph.outputs, program.output_dim_orders, strict=True):
        b.origin = value.node.origin if value.node else Origin()
        outputs.append(sides.for_cpu(value, order))
    return b.graph(graph.inputs, outputs), refused
