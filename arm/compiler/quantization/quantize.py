"""Calibrates a float program, settles each value's precision, and lowers it to integers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from arm.base.errors import blaming
from arm.base.options import DEFAULT_MIN_SQNR_DB, Options, Precision
from arm.compiler.quantization.calibrate import calibrate, first_samples
from arm.compiler.quantization.formats import Formats, is_float, passes_through, unobserved, wide_values
from arm.compiler.quantization.integer import Fixed
from arm.compiler.quantization.loops import quantize_loops
from arm.compiler.quantization.sensitivity import by_noise_per_cost, shared_scale_warnings
from arm.compiler.quantization.to_integers import Choices, to_integers
from arm.compiler.quantization.weights import quantize_weights
from arm.ir.builder import producer
from arm.ir.graph import Graph, Node, Origin, Value
from arm.ir.interpreter import Calls, Executor, Visitor, interleaved
from arm.ir.loops import passed_around
from arm.ir.memory import decoded, dequantized, encoded
from arm.ir.operators import COMPARISONS, CONVOLUTIONS, SHARE_SCALE
from arm.ir.passes import PassRunner
from arm.ir.program import Program
from arm.ir.sqnr import EXACT_DB, Sqnr, sqnr_db
from arm.ir.verifier import verify

_TRIAL_SAMPLES = 4
_MARGIN_DB = 2.0  # Trials run on calibration samples, which flatter the result.
_SAFE_MARGIN_DB = 9.0
_MAX_FLOAT_NODES = 16


def precision_of(origin: Origin, options: Options) -> Precision:
    """That of the innermost module that has one."""
    paths = [path for path in options.module_precision if f"{origin.module}.".startswith(f"{path}.") or not path]
    return options.module_precision[max(paths, key=len)] if paths else options.precision


@dataclass
class Quantized:
    """A float program beside its integer form, to measure what was lost and where."""

    source: Program
    program: Program
    fixed: dict[Value, Fixed]  # For each float value of the source that has integers.
    warnings: list[str] = field(default_factory=list)
    sqnr_db: float = math.inf  # On a few calibration samples, where there was cause to measure it.
    is_mixed: bool = False  # `auto` has moved some of it to int16.

    def compared(self, samples: Calls, visit: Visitor | None = None) -> Iterator[tuple[Value, Tensor, Tensor]]:
        """For each output of each call: what the source gives and what the integers do, whatever `--io` made of it."""
        floats, integers = Executor(self.source), Executor(self.program)
        for name, sample in interleaved(samples, self.source):
            method, expected = self.program.methods[name], floats.run(sample, name, visit)
            actual = integers.run(list(map(encoded, sample, method.inputs)), name, visit)
            yield from zip(method.outputs, expected, map(decoded, actual, method.outputs))

    def score(self, samples: Calls) -> float:
        """The SQNR of the worst output."""
        totals: dict[Value, Sqnr] = defaultdict(Sqnr)
        for value, expected, actual in self.compared(samples):
            totals[value].add(expected, actual)
        return min((total.decibels for total in totals.values()), default=math.inf)

    def fragile_step(self, samples: Calls) -> set[Origin]:
        """The operator that loses most, with what leads to it from the last convolutions and matrix products."""
        errors = self.layer_errors(first_samples(samples, _TRIAL_SAMPLES))
        nodes = [node for node in self.source.union().nodes if node.op not in (*CONVOLUTIONS, "matmul", "call")]
        light = set(nodes)

        def loss(node: Node) -> float:
            before = [errors.get(value.node.origin, EXACT_DB) for value in node.inputs if value.node]
            return min([60.0, *before]) - errors.get(node.origin, 0.0 if node.op in COMPARISONS else EXACT_DB)

        step = [max(nodes, key=loss)] if nodes else []
        for node in step:
            earlier = (value.node for value in node.inputs if value.node in light and value.node not in step)
            step += [each for each in earlier if each and len(step) < _MAX_FLOAT_NODES]
        return {node.origin for node in step}

    def layer_errors(self, samples: Calls) -> dict[Origin, float]:
        """How far each operator's result is from the float model's, with all the error before it."""
        results = {node.origin: node.outputs[0] for node in self.source.union().nodes if node.outputs[0] in self.fixed}
        seen: dict[Value, list[Tensor]] = {v: [] for each in results.values() for v in (each, self.fixed[each].value)}

        def visit(value: Value, tensor: Tensor) -> Tensor:
            seen.get(value, []).append(tensor)
            return tensor

        list(self.compared(samples, visit))
        errors = {}
        for origin, value in results.items():
            if seen[(x := self.fixed[value]).value]:  # What saturates on purpose, as before a ReLU, is no error.
                expected = [tensor.double().clamp(*x.format.range) for tensor in seen[value]]
                errors[origin] = sqnr_db(expected, [dequantized(tensor, x.quant) for tensor in seen[x.value]])
        return errors


class _Search:
    """Calibrates and quantizes the weights once. Each attempt then lowers the activations, with some in int16."""

    def __init__(self, source: Program, samples: Calls, options: Options, runner: PassRunner) -> None:
        self.source, self.samples, self.options = source, samples, options
        self.seen = calibrate(source, samples, unobserved(source.union()), runner.progress)
        runner.progress("quantizing")
        self.new: dict[Value, Value] = {}  # From the source's values to those of `program`.

        def round_weights(graph: Graph) -> Graph:
            return quantize_weights(graph, options.target, self.seen, self.weight_bits, self.new)

        self.program = runner.run("quantize_weights", source.mapped, round_weights)
        self.graph, self.observers = self.program.union(), {self.new.get(v, v): seen for v, seen in self.seen.items()}
        self.keeps_scales = any(node.op == "from_integer" for node in self.graph.nodes)
        self.states = {  # One that an operator on the CPU reads or writes stays in float, as that operator has it.
            name: list(self.program.values_of(name))
            for name in self.program.states_apart_from(lambda node: node.op == "call")
            if source.states[name].initial.is_floating_point()
        }

    def weight_bits(self, origin: Origin) -> int:
        return 4 if precision_of(origin, self.options) == "a8w4" else 8

    def attempt(self, asked: Iterable[Value]) -> Quantized:
        graph, precise = self.graph, {self.new.get(v, v) for v in asked}
        states = _joined([*self.states.values(), *passed_around(graph)])
        for node in graph.nodes:
            if (passes_through(node) or node.op in SHARE_SCALE) and not precise.isdisjoint(node.inputs):
                precise.add(node.output)
        seeds = precise | {value for value, observer in self.observers.items() if observer.is_masked}
        for node in graph.nodes if self.keeps_scales else ():
            if node.op in ("to_integer", "from_integer") and torch.int16 in (node.output.dtype, node.inputs[0].dtype):
                seeds |= set(filter(is_float, (*node.inputs, *node.outputs)))
        formats = Formats(graph, self.observers, wide_values(graph, seeds, states), states)
        held = {name: formats[values[0]] for name, values in self.states.items()}
        choices = Choices(formats, precise, self.keeps_scales, self.options.io, held)
        program, fixed = to_integers(self.program, choices, self.options.target)
        verify(program)  # Before a trial runs it.
        old = {value: source for source, value in self.new.items()}
        return Quantized(self.source, program, {old.get(value, value): x for value, x in fixed.items()})

    def values_of(self, precision: Precision) -> list[Value]:
        nodes = (node for node in self.source.union().nodes if precision_of(node.origin, self.options) == precision)
        values = (value for node in nodes if node.op != "call" for value in (*node.inputs, *node.outputs))
        return [value for value in dict.fromkeys(values) if is_float(value) and value.data is None]

    def best(self) -> Quantized:
        asked = self.values_of("a16w8")
        first, candidates = self.attempt(asked), self.values_of("auto")
        if self.keeps_scales or not candidates:
            return first
        floor, trial = self.options.min_sqnr, first_samples(self.samples, _TRIAL_SAMPLES)
        if floor is None and first.score(first_samples(trial, 1)) >= DEFAULT_MIN_SQNR_DB + _SAFE_MARGIN_DB:
            return first
        first.sqnr_db = first.score(trial)
        if first.sqnr_db >= (DEFAULT_MIN_SQNR_DB if floor is None else floor) + _MARGIN_DB:
            return first
        candidates = [v for v in candidates if not (v.node and passes_through(v.node)) or producer(v, "gather")]
        ranked = by_noise_per_cost(self.source, trial, first.fixed, candidates)
        best = self.attempt(asked + ranked)
        best.sqnr_db = best.score(trial)
        if best.sqnr_db < first.sqnr_db + 1:
            return first
        # A model that needed help is a fragile one, so where the user has set no figure it gets a wide margin.
        goal = DEFAULT_MIN_SQNR_DB + _SAFE_MARGIN_DB if floor is None else floor + _MARGIN_DB
        goal, too_few, enough = min(goal, best.sqnr_db - 0.5), 0, len(ranked)
        while enough - too_few > max(1, too_few // 4):
            count = min((too_few + enough) // 2, max(4, 3 * too_few))
            result = self.attempt(asked + ranked[:count])
            result.sqnr_db = result.score(trial)
            if result.sqnr_db >= goal:
                best, enough = result, count
            else:
                too_few = count
        return replace(best, warnings=[_moved_to_int16(ranked[:enough], first.sqnr_db, best.sqnr_db)], is_mixed=True)


def _joined(states: Iterable[list[Value]]) -> list[list[Value]]:
    """A state that is copied into another shares a value with it, and so its scale."""
    groups: list[set[Value]] = []
    for state in states:
        overlapping = [group for group in groups if not group.isdisjoint(state)]
        groups = [*(group for group in groups if group.isdisjoint(state)), set(state).union(*overlapping)]
    return list(map(list, groups))


def _moved_to_int16(values: Sequence[Value], before: float, after: float) -> str:
    origins = dict.fromkeys(value.node.origin if value.node else Origin("an input") for value in values)
    names = [" ".join(filter(None, (o.module or o.op, o.source and f"({o.source})"))) for o in origins]
    listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    return f"Moved to int16, which takes the result from {before:.1f} to {after:.1f} dB: {listed}."


def quantize(source: Program, samples: Calls, options: Options, runner: PassRunner) -> Quantized:
    def quantize_body(inner: Graph, steps: list[list[Tensor]]) -> Graph:
        precision = "a16w8" if options.target.int16 else options.precision  # Errors add up from step to step.
        settings = replace(options, precision=precision)
        return quantize(Program.of(inner), {"forward": steps}, settings, PassRunner()).program.default.graph

    if any(node.op == "while_loop" for node in source.union().nodes):
        source = runner.run("quantize_loops", quantize_loops, source, samples, options.target, quantize_body)
    search = _Search(source, samples, options, runner)
    with blaming("the pass quantize_activations"):
        result = search.best()
    runner.run("quantize_activations", lambda: result.program)
    result.warnings += shared_scale_warnings(source.union(), search.seen, result.fixed)
    return result
