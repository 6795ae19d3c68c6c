"""Calibrates a real-valued graph, settles each value's width, and lowers it to integers."""

import math
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import Tensor

from arm.base.options import DEFAULT_MIN_SQNR_DB, Options, Precision
from arm.compiler.quantization.calibrate import Sample, calibrate, calls
from arm.compiler.quantization.formats import SHARE_SCALE, Formats, is_float, passes_through, unobserved, wide_values
from arm.compiler.quantization.loops import with_integer_loops
from arm.compiler.quantization.sensitivity import by_noise_per_cost, shared_scale_warnings
from arm.compiler.quantization.to_integers import Lowered, Plan, lower_to_integers
from arm.ir.builder import COMPARISONS, CONVOLUTIONS, producer
from arm.ir.graph import Graph, Node, Origin, Value
from arm.ir.interpreter import dequantized, quantized

_TRIAL_SAMPLES = 4
_MARGIN_DB = 2.0  # Trials run on calibration samples, which flatter the result.
_SAFE_MARGIN_DB = 9.0
_MAX_FLOAT_NODES = 16


def sqnr_db(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    wanted, got = (torch.cat([x.double().flatten() for x in side]) for side in (expected, actual))
    finite = wanted.isfinite()
    signal, noise = wanted[finite].square().sum().item(), (wanted - got)[finite].square().sum().item()
    return 10 * math.log10(max(signal / noise, 1e-10)) if noise else math.inf


def precision_of(origin: Origin, options: Options) -> Precision:
    """That of the innermost module that has one."""
    paths = [path for path in options.module_precision if f"{origin.module}.".startswith(f"{path}.") or not path]
    return options.module_precision[max(paths, key=len)] if paths else options.precision


@dataclass
class Quantized:
    real: Graph
    states: Sequence[Tensor]
    lowered: Lowered
    warnings: list[str] = field(default_factory=list)
    sqnr_db: float = math.inf  # On a few calibration samples, where there was cause to measure it.

    def score(self, samples: Sequence[Sample]) -> float:
        """The SQNR of the worst output."""
        expected = calls(self.real, self.states, samples, lambda _, x: x)
        return min(map(sqnr_db, zip(*expected), zip(*self.run(samples, lambda _, x: x))))

    def fragile_step(self, samples: Iterable[Sample]) -> set[Origin]:
        """The operator that loses most, with what leads to it from the last convolutions and matrix products."""
        errors = dict(self.layer_errors(list(islice(samples, _TRIAL_SAMPLES))))
        nodes = [node for node in self.real.nodes if node.op not in (*CONVOLUTIONS, "matmul", "call")]
        light = set(nodes)

        def loss(node: Node) -> float:
            before = [errors.get(value.node.origin, 99.0) for value in node.inputs if value.node]
            return min([60.0, *before]) - errors.get(node.origin, 0.0 if node.op in COMPARISONS else 99.0)

        step = [max(nodes, key=loss)] if nodes else []
        for node in step:
            earlier = (value.node for value in node.inputs if value.node in light and value.node not in step)
            step += [each for each in earlier if each and len(step) < _MAX_FLOAT_NODES]
        return {node.origin for node in step}

    def run(self, samples: Sequence[Sample], visit: Callable[[Value, Tensor], Tensor]) -> list[list[Tensor]]:
        """The integer graph, with real values at its edges whatever `--io` made of them."""
        graph = self.lowered.graph
        encoded = (
            [quantized(x, v.quant, v.dtype) if v.quant else x for x, v in zip(sample, graph.inputs)]
            for sample in samples
        )
        return [
            [
                dequantized(x, v.quant) if v.quant and is_float(real) else x
                for x, v, real in zip(xs, graph.outputs, self.real.outputs)
            ]
            for xs in calls(graph, self.states, encoded, visit)
        ]

    def layer_errors(self, samples: Sequence[Sample]) -> list[tuple[Origin, float]]:
        """How far each operator's result is from the float model's, with all the error before it."""
        results = {node.origin: node.outputs[0] for node in self.real.nodes if node.outputs[0] in self.lowered.fixed}
        fixed = {value: self.lowered.fixed[value] for value in results.values()}
        seen: dict[Value, list[Tensor]] = {v: [] for real, x in fixed.items() for v in (real, x.value)}

        def visit(value: Value, tensor: Tensor) -> Tensor:
            seen.get(value, []).append(tensor)
            return tensor

        list(calls(self.real, self.states, samples, visit))
        self.run(samples, visit)
        errors = []
        for origin, value in results.items():
            x = fixed[value]
            if seen[x.value]:  # What saturates on purpose, as before a ReLU, is no error.
                expected = [tensor.clamp(*x.format.range) for tensor in seen[value]]
                errors.append((origin, min(99.0, sqnr_db(expected, [dequantized(t, x.quant) for t in seen[x.value]]))))
        return errors


class _Search:
    def __init__(self, graph: Graph, states: Sequence[Tensor], samples: Iterable[Sample], options: Options) -> None:
        self.graph, self.states, self.samples, self.options = graph, states, samples, options
        self.keeps_grids = any(node.op == "from_integer" for node in graph.nodes)

    def calibrate(self, progress: Callable[[int], None]) -> None:
        self.observers = calibrate(self.graph, self.states, self.samples, unobserved(self.graph), progress)

    def attempt(self, precise: set[Value]) -> Quantized:
        graph, count = self.graph, len(self.states)
        precise = set(precise)
        for node in graph.nodes:
            if (passes_through(node) or node.op in SHARE_SCALE) and not precise.isdisjoint(node.inputs):
                precise.add(node.output)
        seeds = precise | {value for value, observer in self.observers.items() if observer.is_masked}
        for node in graph.nodes if self.keeps_grids else ():
            if node.op in ("to_integer", "from_integer") and torch.int16 in (node.output.dtype, node.inputs[0].dtype):
                seeds |= set(filter(is_float, (*node.inputs, *node.outputs)))
        tied = zip(graph.inputs[::-1][:count], graph.outputs[::-1][:count])
        formats = Formats(graph, self.observers, wide_values(graph, seeds), tied)

        def weight_bits(origin: Origin) -> int:
            return 4 if precision_of(origin, self.options) == "a8w4" else 8

        plan = Plan(formats, precise, weight_bits, self.keeps_grids, self.options.io, count)
        return Quantized(graph, self.states, lower_to_integers(graph, plan, self.options.target))

    def values_of(self, precision: Precision) -> list[Value]:
        nodes = (node for node in self.graph.nodes if precision_of(node.origin, self.options) == precision)
        values = (value for node in nodes if node.op != "call" for value in (*node.inputs, *node.outputs))
        return [value for value in dict.fromkeys(values) if is_float(value) and value.data is None]

    def run(self) -> Quantized:
        asked = set(self.values_of("a16w8"))
        first, candidates = self.attempt(asked), self.values_of("auto")
        if first.lowered.refused or self.keeps_grids or not candidates:
            return first
        floor = self.options.min_sqnr
        trial = list(islice(self.samples, _TRIAL_SAMPLES))
        if floor is None and first.score(trial[:1]) >= DEFAULT_MIN_SQNR_DB + _SAFE_MARGIN_DB:
            return first
        first.sqnr_db = first.score(trial)
        if first.sqnr_db >= (DEFAULT_MIN_SQNR_DB if floor is None else floor) + _MARGIN_DB:
            return first
        candidates = [
            value
            for value in candidates
            if not (value.node and passes_through(value.node)) or producer(value, "gather")
        ]
        ranked = by_noise_per_cost(self.graph, self.states, trial[0], first.lowered.fixed, candidates)
        best = self.attempt(asked | set(ranked))
        best.sqnr_db = best.score(trial)
        if best.sqnr_db < first.sqnr_db + 1:
            return first
        # A model that needed help is a fragile one, so where the user has set no figure it gets a wide margin.
        goal = DEFAULT_MIN_SQNR_DB + _SAFE_MARGIN_DB if floor is None else floor + _MARGIN_DB
        goal, too_few, enough = min(goal, best.sqnr_db - 0.5), 0, len(ranked)
        while enough - too_few > max(1, too_few // 4):
            count = min((too_few + enough) // 2, max(4, 3 * too_few))
            result = self.attempt(asked | set(ranked[:count]))
            result.sqnr_db = result.score(trial)
            if result.sqnr_db >= goal:
                best, enough = result, count
            else:
                too_few = count
        best.warnings.append(_widened(ranked[:enough], first.sqnr_db, best.sqnr_db))
        return best


def _widened(values: Sequence[Value], before: float, after: float) -> str:
    origins = dict.fromkeys(value.node.origin if value.node else Origin("an input") for value in values)
    names = [" ".join(filter(None, (o.module or o.op, o.source and f"({o.source})"))) for o in origins]
    listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    return f"Widened to 16 bits, which takes the result from {before:.1f} to {min(after, 99):.1f} dB: {listed}."


def quantize(
    graph: Graph,
    states: Sequence[Tensor],
    samples: Iterable[Sample],
    options: Options,
    progress: Callable[..., None] = lambda *_: None,
) -> Quantized:
    def to_integers(inner: Graph, steps: list[Sample]) -> Graph:
        precision = "a16w8" if options.target.int16 else options.precision  # Errors add up from step to step.
        return quantize(inner, [], steps, replace(options, precision=precision)).lowered.graph

    if any(node.op == "while_loop" for node in graph.nodes):
        graph = with_integer_loops(graph, states, samples, options.target, to_integers)
    search, total = _Search(graph, states, samples, options), len(samples) if isinstance(samples, Sized) else 0
    search.calibrate(lambda done: progress("calibrating", done, total))
    progress("quantizing")
    result = search.run()
    result.warnings += shared_scale_warnings(graph, search.observers, result.lowered.fixed)
    return result
