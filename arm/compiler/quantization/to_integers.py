"""Lowers each float operator to integers, and converts at the edges of the CPU's operators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from arm.base.errors import Unsupported
from arm.base.target import Target
from arm.compiler.quantization.formats import Format, Formats, float32, is_float, positive_factor
from arm.compiler.quantization.integer import Fixed, IntegerBuilder
from arm.compiler.quantization.power_arithmetic import Power, PowerArithmetic
from arm.compiler.quantization.powers import monomial
from arm.compiler.quantization.weights import from_rows, rows_of
from arm.ir.attributes import ModelQuant, Window
from arm.ir.builder import is_square, producer, unreshaped
from arm.ir.graph import INT48, Node, Origin, Quant, Value
from arm.ir.loops import LOOP_ENDS
from arm.ir.memory import quantized
from arm.ir.operators import COMPARISONS, CONVOLUTIONS, KEEP_SCALE, SHARE_SCALE
from arm.ir.passes import Refused
from arm.ir.program import Method, Program, State

_IO_TYPES = {"int8": torch.int8, "uint8": torch.uint8, "int16": torch.int16}
_MAX_SPREAD = 16  # Between the largest and the smallest sum of squares, for 16 bits to do.


def summed_squares(value: Value) -> Node | None:
    """The REDUCE_SUM behind `value`, if it adds up squares."""
    total = producer(unreshaped(value), "reduce_sum")
    return total if total and is_square(total.inputs[0]) else None


@dataclass(frozen=True)
class Choices:
    """Every choice that lowering needs."""

    formats: Formats
    precise: set[Value]  # Wide values that convolutions read in full, at twice the cycles.
    keeps_scales: bool  # The model has quantized itself.
    io: str
    states: dict[str, Format]  # Of those that are kept in integers.
    powers: set[Value]  # Those that are held in int32.


class _Quantizer:
    def __init__(self, choices: Choices, target: Target) -> None:
        self.choices, self.formats, self.target = choices, choices.formats, target
        self.b = IntegerBuilder(target)
        self.fixed: dict[Value, Fixed] = {}
        self.plain: dict[Value, Value] = {}  # As the CPU has it. Values that are not floats have only this form.
        self.powers: dict[Value, Power] = {}
        self.in_int32 = PowerArithmetic(self.b)
        self.converted: dict[tuple[Value, Format], Fixed] = {}

    # The forms of a value.

    def integers(self, value: Value, to: Format | None = None) -> Fixed:
        if value.data is not None:
            to = to or self.formats.of_constant(value, self.formats.dtype(value))
            return Fixed(Value.constant(quantized(value.data, to.quant, to.dtype)), to.quant)
        if value not in self.fixed and value in self.powers:
            self.fixed[value] = self.in_int32.narrowed(self.powers[value], self.formats[value])
        if value not in self.fixed:
            chosen = self.formats[value]
            self.fixed[value] = Fixed(self.b.quantize(self.plain[value], chosen.dtype, chosen.quant), chosen.quant)
        if to and (value, to) not in self.converted:
            self.converted[value, to] = self.b.convert(self.fixed[value], to)
        return self.converted[value, to] if to else self.fixed[value]

    def in_type(self, value: Value, dtype: torch.dtype) -> Fixed:
        if value.data is not None:
            return self.integers(value, self.formats.of_constant(value, dtype))
        x = self.integers(value)
        if x.value.dtype == dtype:
            return x
        exact = Format(dtype, Quant(x.quant.scale / 128))
        return self.integers(value, exact if dtype == torch.int16 else self.formats.narrow(value))

    def alike(self, node: Node) -> list[Fixed]:
        """The operands in one width. A constant has no width of its own, so a precise result asks for it too."""
        is_wide = any(
            self.integers(value).value.dtype == torch.int16
            if value.data is None
            else node.output in self.choices.precise
            for value in node.inputs
        )
        return [self.in_type(value, torch.int16 if is_wide else torch.int8) for value in node.inputs]

    def labelled(self, x: Fixed) -> Value:
        """A value that says its own scale, as one at the edge of a delegate must."""
        if x.value.quant == x.quant:
            return x.value
        if x.value.data is not None:
            return replace(x.value, quant=x.quant)
        return self.b.append(Node("identity", (x.value,), (replace(x.value, quant=x.quant),), origin=self.b.origin))

    def for_cpu(self, value: Value) -> Value:
        if value.data is None and value not in self.plain:
            power = self.powers.get(value)
            x = Fixed(power.value, Quant(float32(power.unit))) if power else self.fixed[value]
            self.plain[value] = self.b.dequantize(self.labelled(x))
        return self.plain.get(value, value)

    def io_format(self, value: Value, inner: Format) -> Format:
        dtype = _IO_TYPES[self.choices.io]
        if dtype.itemsize != inner.dtype.itemsize:
            return Format.covering(self.formats.own(value, torch.int16 if dtype == torch.int16 else torch.int8), dtype)
        return Format(dtype, Quant(inner.quant.scale, inner.quant.zero_point + 128 * (dtype == torch.uint8)))

    def load(self, value: Value, held: Format | None) -> Value:
        if held is None:
            return self.plain.setdefault(value, replace(value))
        self.fixed[value] = Fixed(Value(value.shape, held.dtype, held.quant), held.quant)
        return self.fixed[value].value

    def store(self, value: Value, held: Format | None) -> Value:
        return self.labelled(self.integers(value, held)) if held else self.for_cpu(value)

    def add_input(self, value: Value) -> Value:
        if self.choices.io == "float" or not is_float(value):
            return self.plain.setdefault(value, replace(value))
        outer = self.io_format(value, self.formats[value])
        given = Value(value.shape, outer.dtype, outer.quant, dim_order=value.dim_order)
        self.fixed[value] = self.b.convert(Fixed(given, outer.quant), self.formats[value])
        return given

    def output(self, value: Value) -> Value:
        if self.choices.io == "float" or not is_float(value):
            return self.for_cpu(value)
        x = self.integers(value)
        return self.labelled(self.b.convert(x, self.io_format(value, x.format)))

    def pass_around(self, node: Node) -> None:
        """One end of a loop, each of whose results has the format of the operand in its place."""
        held = [self.integers(x, self.formats[y]) for x, y in zip(node.inputs, node.outputs)]
        results = tuple(Value(y.shape, x.value.dtype, x.quant) for x, y in zip(held, node.outputs))
        self.b.append(replace(node, inputs=tuple(x.value for x in held), outputs=results))
        self.fixed.update((y, Fixed(result, x.quant)) for x, y, result in zip(held, node.outputs, results))

    # Operators. Each gives a Fixed for a float result and a Value for any other.

    def power(self, node: Node) -> Power:
        first, (least, peak) = node.inputs[0], self.formats.observers[node.output].seen
        terms = [self.powers[x] for x in node.inputs if x in self.powers]
        if is_square(node.output):
            return self.in_int32.square(self.integers(first))
        if node.op == "function":
            factor, _ = monomial(node, self.formats.observers[first]) or (1.0, 1)
            return (terms[0] if terms else self.in_int32.square(self.integers(first))).times(factor)
        if node.op in CONVOLUTIONS:
            return self.weighted_power(node, terms[0] if terms else self.in_type(first, torch.int16), peak)
        if node.op == "reduce_sum":
            x, factor = terms[0] if terms else self.in_int32.magnitude(self.integers(first)), node.attrs.factor
            return self.in_int32.sum(x, node.attrs.axis, least / factor, peak / factor).times(factor)
        if node.op == "add":
            return self.in_int32.add(terms[0], terms[1], peak)
        if node.op == "concat":
            return self.in_int32.concat(terms, node.attrs.axis, peak)
        if node.op == "mul":
            return terms[0].times(positive_factor(node) or 1.0)
        x = terms[0]
        return x.over(self.like(node, x.value, value=0) if node.op == "pad" else self.like(node, x.value))

    def weighted_power(self, node: Node[Window], x: Power | Fixed, peak: float) -> Power:
        _, weight, bias = node.inputs
        assert weight.data is not None and weight.quant and bias.data is not None
        scales, zeros = torch.tensor(weight.quant.scales).double(), torch.zeros(bias.shape, dtype=INT48)

        def convolve(part: Value) -> Value:
            return self.like(node, part, replace(weight, dtype=torch.int8), self.b.constant(zeros), dtype=INT48)

        total = self.in_int32.weighted(x, convolve, scales, rows_of(weight.data, node).sum(1) * scales, peak)
        return self.in_int32.raised(total, bias.data)

    def in_integers(self, node: Node) -> Fixed | Power | Value:
        if node.output in self.choices.powers:
            return self.power(node)
        if factor := positive_factor(node):
            x = self.integers(next(value for value in node.inputs if value.data is None))
            return Fixed(x.value, replace(x.quant, scale=x.quant.scale * factor))
        if node.op not in _RULES:
            raise Unsupported(f"{node.op} has no integer form")
        return _RULES[node.op](self, node)

    def arithmetic(self, node: Node) -> Fixed:
        (x, y), to = self.alike(node), self.formats[node.output]
        return self.b.product(x, y, to) if node.op == "mul" else self.b.sum_of(node.op, x, y, to)

    def like(self, node: Node, *inputs: Value, dtype: torch.dtype | None = None, **attrs: Any) -> Value:
        """The node itself, over integers."""
        lowered = node.over(*inputs, dtype=dtype or inputs[0].dtype, **attrs)
        lowered.wide = lowered.logits = False
        return self.b.append(lowered)

    def keep_scale(self, node: Node) -> Fixed:
        source, to = node.inputs[0], self.formats[node.output]
        x = self.in_type(source, to.dtype) if source.data is not None else self.integers(source)
        if node.op in ("max_pool2d", "resize") and not self.target.int16:
            x = self.in_type(source, torch.int8)
        low, high = x.format.range
        brought_in = vars(node.attrs).values() if node.op == "clamp" else [node.attrs.value] if node.op == "pad" else []
        if any(to.range.low <= n <= to.range.high and not low <= n <= high for n in brought_in):
            x = self.integers(source, to) if node.op == "pad" or node.attrs.min > high or node.attrs.max < low else x

        def integer(number: float) -> int:
            return int(quantized(torch.tensor(float(number)), x.quant, x.value.dtype))

        if node.op == "clamp":
            bounds, limits = (integer(node.attrs.min), integer(node.attrs.max)), torch.iinfo(x.value.dtype)
            if bounds == (limits.min, limits.max):
                return x
            return Fixed(self.like(node, x.value, min=bounds[0], max=bounds[1]), x.quant)
        if node.op == "pad":
            return Fixed(self.like(node, x.value, value=integer(node.attrs.value)), x.quant)
        if node.op == "resize" and node.attrs.mode == "bilinear":
            total = self.like(node, x.value, dtype=INT48 if x.value.dtype == torch.int16 else torch.int32)
            rows, _, columns, _ = node.attrs.scale
            return Fixed(self.b.rescale(total, [1 / (rows * columns)], x.value.dtype), x.quant)
        return Fixed(self.like(node, x.value, *map(self.for_cpu, node.inputs[1:])), x.quant)

    def share_scale(self, node: Node) -> Fixed:
        present = {self.integers(value).format for value in node.inputs if is_float(value) and value.data is None}
        has_constants = any(is_float(value) and value.data is not None for value in node.inputs)
        to = present.pop() if len(present) == 1 and not has_constants else self.formats[node.output]
        inputs = [self.integers(value, to).value if is_float(value) else self.for_cpu(value) for value in node.inputs]
        if node.op in ("maximum", "minimum"):
            extreme = self.like(node, *(self.b.rescale(x, [1.0], torch.int32) for x in inputs))
            return Fixed(self.b.rescale(extreme, [1.0], to.dtype), to.quant)
        return Fixed(self.like(node, *inputs, dtype=to.dtype), to.quant)

    def comparison(self, node: Node) -> Value:
        if all(value.data is None for value in node.inputs):
            return self.like(node, *self.b.aligned(*self.alike(node))[:2], dtype=torch.bool)
        # A constant needs no range: it is counted in the other side's scale, finely unless it is to be equal.
        x = self.integers(next(value for value in node.inputs if value.data is None))
        factor = 1 if node.op == "equal" else 256

        def side(value: Value) -> Value:
            if value.data is None:
                return self.b.as_int32(x, factor)
            integers = quantized(value.data, Quant(x.quant.scale / factor), torch.int32)
            return Value.constant(integers.clamp(-(2**29), 2**29))

        return self.like(node, *map(side, node.inputs), dtype=torch.bool)

    def multiplied(self, node: Node, operands: Sequence[Value], takes_16: bool) -> torch.dtype:
        """The width in which a node that multiplies and accumulates reads its operands."""
        wants_16 = node.wide or any(value in self.choices.precise for value in operands)
        has_16 = any(self.integers(v).value.dtype == torch.int16 for v in operands if v.data is None)
        return torch.int16 if takes_16 and has_16 and (wants_16 or self.choices.keeps_scales) else torch.int8

    def convolution(self, node: Node[Window]) -> Fixed:
        source, weight, bias = node.inputs
        if weight.data is None or bias.data is None or weight.quant is None:
            raise Unsupported("its weights must be constant")
        x = self.in_type(source, self.multiplied(node, [source], self.target.int16))
        accumulator, bias_bits = (INT48, 36) if x.value.dtype == torch.int16 else (torch.int32, 28)
        rows, own = rows_of(weight.data, node), torch.tensor(weight.quant.scales)
        scales = own.maximum(bias.data.abs() / x.quant.scale / 2**bias_bits)  # Or a dead channel's bias overflows.
        scales = torch.where(scales > 1e-30, scales, scales.max().clamp(min=1e-30))
        kernel = replace(weight, dtype=torch.int8 if accumulator == INT48 else weight.dtype)  # TOSA has no a16w4.
        if not torch.equal(scales, own):
            rows = (rows * (own / scales)[:, None]).round().char()
            kernel.data, kernel.quant = from_rows(rows, node), replace(weight.quant, scales=tuple(scales.tolist()))
        offsets = (bias.data.double() / scales.double() / x.quant.scale).round()
        inputs = x.value, kernel, self.b.constant(offsets.to(accumulator))
        total = self.like(node, *inputs, dtype=accumulator, input_zp=x.quant.zero_point)
        # Past 2**29 the bound is a worst case that no real input comes near.
        bounds = (rows.short().abs().sum(1) * x.magnitude + offsets.abs()).clamp(max=2**29).tolist()
        return self.b.finish(total, (scales.double() * x.quant.scale).tolist(), bounds, self.formats[node.output])

    def matmul(self, node: Node) -> Fixed:
        dtype = self.multiplied(node, node.inputs, self.target.int16 and self.target.int16_matmul)
        a, b = (self.in_type(value, dtype) for value in node.inputs)
        accumulator = INT48 if dtype == torch.int16 else torch.int32
        total = self.like(node, a.value, b.value, dtype=accumulator, a_zp=a.quant.zero_point, b_zp=b.quant.zero_point)
        bound = min(a.magnitude * b.magnitude * a.value.shape[2], 2**29)
        return self.b.finish(total, [a.quant.scale * b.quant.scale], [bound], self.formats[node.output])

    def reduce_sum(self, node: Node) -> Fixed:
        x = self.integers(node.inputs[0])
        worst = x.magnitude * x.value.shape[node.attrs.axis]
        factor = min(1.0, 2**29 / worst)
        total = self.like(node, self.b.as_int32(x, factor), factor=1.0)
        scale = x.quant.scale / factor * node.attrs.factor
        return self.b.finish(total, [scale], [worst * factor], self.formats[node.output])

    def function(self, node: Node) -> Fixed:
        (source,), to, fn = node.inputs, self.formats[node.output], node.attrs.fn
        observer, total = self.formats.observers[source], summed_squares(source)
        seen = observer.seen
        if source in self.powers:
            return self.in_int32.function(self.powers[source], fn, to, seen.low)
        if not self.choices.precise and seen.low < observer.loud_low <= seen.high:
            seen = seen._replace(low=observer.loud_low)  # More tables for quieter inputs come with a repair.
        if total and (seen.high > _MAX_SPREAD * seen.low or source not in self.formats.wide):
            roots = total.inputs[0].node.inputs[0]  # type: ignore[union-attr]
            x = self.b.sum_of_squares(self.integers(roots), total.attrs.axis, total.attrs.factor)
            x = Fixed(self.b.reshape(x.value, source.shape), x.quant)
            step = Format.covering(self.formats.own(source, torch.int16), torch.int16).quant.scale
        else:
            x = self.in_type(source, torch.int16) if to.dtype == torch.int16 else self.integers(source)
            step = x.quant.scale
            if x.quant == Quant(1.0):  # Small whole numbers, such as counts, would lie between a table's first knots.
                step = min(1.0, 2.0 ** math.ceil(math.log2(max(256, -4 * seen.low, 4 * seen.high))) / 2**15)
        if x.value.dtype == torch.int8:
            return self.b.lookup(x, fn, to)
        inner = to if to.dtype == torch.int16 else Format.covering(to.range, torch.int16)
        return self.b.convert(self.b.interpolate(x, step, fn, inner, seen), to)

    def argmax(self, node: Node) -> Value:
        takes_16 = self.target.int16 and self.target.int16_argmax
        x = self.integers(node.inputs[0]) if takes_16 else self.in_type(node.inputs[0], torch.int8)
        return self.like(node, x.value, dtype=torch.int32)

    def cast(self, node: Node) -> Fixed | Value:
        (source,), dtype = node.inputs, node.output.dtype
        if is_float(source):
            return self.b.convert(self.integers(source), Format(dtype, Quant(1.0))).value
        whole = self.for_cpu(source)
        whole = self.b.cast(whole, torch.int8) if whole.dtype == torch.bool else whole
        if whole.dtype in (torch.int8, torch.uint8, torch.int16):
            return self.b.signed(Fixed(whole, Quant(1.0)))
        seen, to = self.formats.observers[source].seen, self.formats[node.output]
        if to.quant.scale < 1:  # Whole numbers stay whole, with as much room around them as there is.
            middle = round((min(seen.low, 0) + max(seen.high, 0)) / 2)
            to = Format(to.dtype, Quant(1.0, 0 if to.dtype == torch.int16 else max(-128, min(127, -middle))))
        return self.b.finish(whole, [1.0], [max(-seen.low, seen.high)], to)

    def model_quant(self, node: Node[ModelQuant]) -> Fixed | Value:
        if node.op == "to_integer":
            return self.integers(node.inputs[0], Format(node.output.dtype, node.attrs.quant)).value
        return self.b.signed(Fixed(self.for_cpu(node.inputs[0]), node.attrs.quant))


_RULES: dict[str, Callable[[_Quantizer, Node], Fixed | Value]] = {
    **dict.fromkeys(KEEP_SCALE, _Quantizer.keep_scale),
    **dict.fromkeys(SHARE_SCALE, _Quantizer.share_scale),
    **dict.fromkeys(CONVOLUTIONS, _Quantizer.convolution),
    **dict.fromkeys(COMPARISONS, _Quantizer.comparison),
    **dict.fromkeys(("add", "sub", "mul"), _Quantizer.arithmetic),
    **dict.fromkeys(("to_integer", "from_integer"), _Quantizer.model_quant),
    **{op: getattr(_Quantizer, op) for op in ("function", "matmul", "reduce_sum", "argmax", "cast")},
}


def _quantize_method(method: Method, quantizer: _Quantizer) -> Method:
    b, states, refused = quantizer.b, quantizer.choices.states, dict[Origin, str]()
    inputs = [quantizer.add_input(x) for x in method.inputs]
    inputs += [quantizer.load(x, states.get(name)) for name, x in method.loads.items()]
    for node in method.graph.nodes:
        b.origin = node.origin
        if node.op in LOOP_ENDS:
            quantizer.pass_around(node)
            continue
        if node.op != "call" and any(map(is_float, (*node.inputs, *node.outputs))):
            try:
                made = quantizer.in_integers(node)
            except Unsupported as error:
                refused[node.origin] = str(error)
            else:
                if isinstance(made, Fixed):
                    quantizer.fixed[node.output] = made
                elif isinstance(made, Power):
                    quantizer.powers[node.output] = made
                else:
                    quantizer.plain[node.output] = made
                continue
        b.append(node.over(*map(quantizer.for_cpu, node.inputs)))
        quantizer.plain.update(zip(node.outputs, b.nodes[-1].outputs))
    if refused:
        raise Refused(refused)
    results = []
    for value, state in zip(method.graph.outputs, (*[None] * len(method.outputs), *method.states)):
        b.origin = value.node.origin if value.node else Origin()
        results.append(quantizer.output(value) if state is None else quantizer.store(value, states.get(state)))
    for x in quantizer.fixed.values():  # For whoever reads the graph. At its edges a scale has a meaning of its own.
        if x.value.node and x.value.node.op != "call" and x.value not in results:
            x.value.quant = x.value.quant or x.quant
    return Method(b.graph(inputs, results), method.states)


def to_integers(
    program: Program, choices: Choices, target: Target
) -> tuple[Program, dict[Value, Fixed], dict[Value, Value]]:
    """Also the integers of each float value that has any, and each value that keeps its type. Raises Refused."""
    methods, states, fixed, plain = {}, dict(program.states), dict[Value, Fixed](), dict[Value, Value]()
    for name, method in program.methods.items():
        methods[name] = _quantize_method(method, quantizer := _Quantizer(choices, target))
        fixed |= quantizer.fixed
        plain |= quantizer.plain
    for name, held in choices.states.items():
        states[name] = State(name, quantized(states[name].initial, held.quant, held.dtype), held.quant)
    return Program(methods, states), fixed, plain
