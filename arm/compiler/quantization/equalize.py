"""Takes the units out of tensors whose channels differ too much to share a scale, where calibration finds any.

The integers then hold numbers of one size. The units travel beside them at compile time, from the conversion of an
input or the convolution that makes them, to the convolution that reads them or the conversion of an output.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch._ops import OpOverload

from arm.base.options import Options
from arm.compiler.passes.affine import as_affine
from arm.compiler.quantization.extents import Spread
from arm.compiler.quantization.formats import is_float
from arm.compiler.quantization.uneven import POOLS, UNEVEN, VERY_UNEVEN, Uneven, carries_units, find_uneven, varying
from arm.compiler.quantization.units import InUnits, added, convolved, joined, selected, usable
from arm.compiler.quantization.weights import from_rows, rows_of
from arm.ir.builder import Builder
from arm.ir.graph import Node, Origin, Value
from arm.ir.interpreter import Calls
from arm.ir.operators import CONVOLUTIONS
from arm.ir.program import CONVERTS_UNITS, Method, Program

aten = torch.ops.aten


def _scales_of_inputs(spread: Spread) -> Tensor:
    """A channel that never varied may yet be a flag that is set, or a reading that drifts."""
    guess = (spread.mean.abs() / 256).clamp(min=min(0.5, spread.deviation[spread.varies].median().item()))
    return usable(torch.where(spread.varies, spread.deviation, guess), spread.mean)


def _scales_of_results(spread: Spread, rows: Tensor) -> Tensor:
    """A channel that has been quiet by chance gets the spread that its weights suggest."""
    sizes = rows.norm(dim=1)
    usual = (spread.deviation / sizes)[sizes > 0].median().nan_to_num(0.0)
    return usable(spread.deviation.maximum(usual * sizes / 2), spread.mean)


class _Rewriter:
    def __init__(self, b: Builder, uneven: Uneven) -> None:
        self.b, (self.seen, self.entries, self.leading) = b, uneven
        self.new: dict[Value, Value] = {}
        self.in_units: dict[Value, InUnits] = {}
        self.on_cpu: dict[Value, Value] = {}
        self.has_gained = False

    def value(self, old: Value) -> Value:
        if old not in self.new and old in self.in_units:
            with self.b.wide(self.seen[old].is_uneven(UNEVEN)):  # Or the small units would round to nothing.
                self.new[old] = self.in_units[old].value(self.b)
        return self.new.get(old, old)

    def operand(self, old: Value) -> InUnits:
        return self.in_units.get(old) or InUnits.plain(self.value(old), self.seen[old].likely)

    def by_cpu(self, target: OpOverload, x: Value, operand: Tensor) -> Value:
        """Not `quantize_per_channel` and its inverse: the stock kernels take no zero point outside the integers."""
        if bool((operand == (target is aten.mul.Tensor)).all()):
            return x
        self.b.origin, origin, self.has_gained = Origin(str(target)), self.b.origin, True
        result = self.b.call(target, (x, Value.constant(operand.float())), replace(x), CONVERTS_UNITS)
        self.b.origin = origin
        return result

    def enter(self, old: Value) -> None:
        self.on_cpu[old] = self.new[old] = given = self.value(old)
        if old in self.entries and (spread := self.seen[old].along(axis := self.seen[old].best_axis())):
            x = InUnits.standard(given, spread, _scales_of_inputs(spread), axis)
            x = replace(x, offset=x.offset.float().double())  # As the CPU has it.
            numbers = self.by_cpu(aten.mul.Tensor, self.by_cpu(aten.add.Tensor, given, -x.offset), 1 / x.scale)
            self.in_units[old] = replace(x, numbers=numbers)

    def leave(self, old: Value) -> Value:
        if old not in self.on_cpu and old in self.in_units and (x := self.in_units[old].by_channel(self.b)):
            scaled = self.by_cpu(aten.mul.Tensor, self.as_laid_out(x.numbers, old), x.scale)
            self.on_cpu[old] = self.by_cpu(aten.add.Tensor, scaled, x.offset)
        return self.on_cpu.get(old) or self.as_laid_out(self.value(old), old)

    def as_laid_out(self, x: Value, old: Value) -> Value:
        if x.dim_order == old.dim_order:
            return x
        stored = self.b.transpose(x, old.dim_order or range(x.rank))
        return self.b.append(Node("reinterpret", (stored,), (replace(old),), origin=self.b.origin))

    def convolution(self, node: Node) -> InUnits | Value | None:
        (source, weight, bias), result = node.inputs, node.output
        found = convolved(self.b, node, self.in_units[source]) if source in self.in_units else None
        spread = self.seen[result].along(3) if result in self.leading and result in self.seen else None
        spread = spread if spread and spread.is_uneven(VERY_UNEVEN) else None
        if weight.data is None or bias.data is None or not (found or spread):
            return None
        x, kernel, offsets = found or (self.value(source), weight.data.double(), bias.data.double())
        self.has_gained |= bool(found and self.in_units[source].scale.numel() > 1)
        if spread:
            scale = _scales_of_results(spread, rows := rows_of(kernel, node))
            kernel, offsets = from_rows(rows / scale[:, None], node), (offsets - spread.mean) / scale
        made = self.b.insert(node.over(x, Value.constant(kernel.float()), Value.constant(offsets.float())))
        return InUnits.standard(made, spread, scale, 3) if spread else made

    def carried(self, node: Node) -> InUnits | None:
        b, inputs, result = self.b, varying(node.inputs), node.output
        if not inputs or any(value not in self.seen for value in (*inputs, result)):
            return None
        operands = [self.operand(value) if value.data is None else value for value in node.inputs if is_float(value)]
        if node.op == "concat":
            return joined(b, operands, node.attrs.axis)
        if node.op == "select" and (condition := node.inputs[0].data) is not None:
            return selected(b, condition, operands)
        if affine := as_affine(node.op, node.inputs):
            return self.operand(affine.source).times(affine.scale.double(), affine.offset.double())
        if node.op in ("add", "sub", "clamp") and not any(self.seen[v].is_uneven(UNEVEN) for v in (*inputs, result)):
            return None
        x = self.operand(inputs[0])
        if node.op in ("add", "sub"):
            return added(b, node.op, x, self.operand(inputs[1]))
        if node.op == "clamp":
            return x.clamped(b, node.attrs.min, node.attrs.max)
        if node.op == "sum":
            return x.summed(b, node.attrs.axes, node.attrs.factor)
        if node.op in POOLS:
            return x.pooled(b, node)
        if node.op == "pad":
            return x.padded(b, node)
        self.has_gained |= node.op == "slice" and x.scale.numel() > 1
        return x.moved(b, node, *map(self.value, node.inputs[1:]))

    def visit(self, node: Node) -> None:
        self.b.origin, made = node.origin, None
        if node.op == "cast" and node.output in self.entries:
            self.new[node.output] = result = replace(node.output)
            self.b.origin = Origin(str(copy := aten._to_copy.default))
            self.b.call(copy, node.inputs, result, CONVERTS_UNITS, dtype=torch.float32)
            return self.enter(node.output)
        if node.op in CONVOLUTIONS:
            made = self.convolution(node)
        elif carries_units(node) and (node.output in self.leading or not self.in_units.keys().isdisjoint(node.inputs)):
            made = self.carried(node)
        if isinstance(made, InUnits):
            self.in_units[node.output] = made
            return
        inputs = map(self.leave if node.op == "call" else self.value, node.inputs)
        self.new.update(zip(node.outputs, [made] if made else self.b.copy(node, list(inputs))))
        for value in node.outputs if node.op == "call" else ():
            self.enter(value)

    def method(self, method: Method, io: str) -> Method:
        graph = method.graph
        for value in method.inputs:
            self.enter(value)
        for node in graph.nodes:
            self.visit(node)
        outputs = []
        for at, value in enumerate(graph.outputs):
            self.b.origin = value.node.origin if value.node else self.b.origin
            is_float_output = io == "float" and at < len(method.outputs)
            outputs.append(self.leave(value) if is_float_output else self.as_laid_out(self.value(value), value))
        return replace(method, graph=self.b.graph(graph.inputs, outputs)) if self.has_gained else method


def equalize_channels(program: Program, samples: Calls, options: Options) -> Program:
    """The program itself, if there is nothing to gain."""
    if not (uneven := find_uneven(program, samples, options.io)):
        return program
    methods = {
        name: _Rewriter(Builder(options.target, quantized=True), uneven).method(method, options.io)
        for name, method in program.methods.items()
    }
    is_same = all(methods[name] is method for name, method in program.methods.items())
    return program if is_same else replace(program, methods=methods)
