"""Quantizes a model whose outputs are logits, to a limit on how far its probabilities may diverge from float's.

Activations have 16 bits. Caches and large tables have 8, since they fill the memory. If the user can spare some
accuracy, the weights get coarser steps, which an NPU's weight coder stores and fetches in fewer bits.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from arm.base.errors import blaming
from arm.base.options import Options
from arm.compiler.quantization.calibrate import calibrate
from arm.compiler.quantization.error_feedback import feedback_matrix, noise_gain, round_with_feedback
from arm.compiler.quantization.formats import unobserved
from arm.compiler.quantization.lookups import pack_tables, scale_table_rows, table_rows
from arm.compiler.quantization.observer import Observer
from arm.compiler.quantization.powers import PowerFinder
from arm.compiler.quantization.quantize import Search, values_of
from arm.compiler.quantization.quantized import Quantized
from arm.compiler.quantization.rotation import rotate_inputs
from arm.compiler.quantization.shared import twins
from arm.compiler.quantization.statistics import Layer, measure
from arm.compiler.quantization.weights import Strategy, round_to_nearest
from arm.ir.graph import Value
from arm.ir.interpreter import Calls, Executor, interleaved
from arm.ir.layers import digest, linear_layers
from arm.ir.memory import decoded, encoded
from arm.ir.passes import PassRunner
from arm.ir.program import Program
from arm.ir.sqnr import divergence

_AIM = 0.45  # Of the limit. The rest is for the chance in a short test, and for data unlike the calibration's.
_FOR_TABLES = 0.35  # Of the aim: what packing them may cost.
_TRIALS = 3
_MAX_STEP = 0.5  # In deviations of a row. Beyond it the error is no longer small, and little more is saved.
_WORTH_8_BITS = 1.0  # What an input in int8 may cost, against its weights. It halves an NPU's time for the layer.


@dataclass(frozen=True)
class Goal:
    calls: Calls  # That attempts are compared on.
    limit: float  # Of the mean divergence, in nats.
    spends: bool  # Whether to use it up for smaller, faster weights.


def quantize_for_logits(source: Program, samples: Calls, goal: Goal, options: Options, runner: PassRunner) -> Quantized:
    judge, aim = _Judge(source, goal.calls, runner), _AIM * goal.limit
    can_pack = goal.spends and options.precision == "auto" and options.target.has_gather
    packed = runner.run_all([pack_tables], source, options.target, True) if can_pack else None
    source = packed if packed and judge(packed) <= _FOR_TABLES * aim else source
    source = runner.run_all([scale_table_rows], source, options.target, True)
    if not goal.spends or options.precision != "auto":
        plain = _Attempts(source, samples, goal, options, runner).made(
            round_to_nearest, [], options.precision == "auto"
        )
        if options.precision != "auto" or judge(plain.program) <= aim:
            return plain
    layers = measure(source, linear_layers(source), samples, runner.progress)
    rotated = runner.run("rotate_inputs", rotate_inputs, source, layers, options.target)
    attempts = _Attempts(rotated, samples, goal, options, runner)
    steps = _Steps(layers, attempts.seen)
    spent, best, before = aim / 2, None, 0.0
    for _ in range(_TRIALS if goal.spends else 0):
        result = attempts.made(*steps.spending(spent), narrow_caches=True)
        if (measured := judge(result.program)) <= 1.1 * aim:
            best = result
        if best and (measured > 0.8 * aim or 1 <= measured / (before or math.inf) < 1.2):  # No step can grow further.
            break
        before = measured
        spent *= min(aim / max(measured, 1e-9), 4) ** 1.2  # A part of the divergence is not the steps'.
    return best or attempts.made(*steps.spending(0), narrow_caches=False)


@dataclass
class _Attempts:
    """Calibrates once."""

    source: Program
    samples: Calls
    goal: Goal
    options: Options
    runner: PassRunner

    @cached_property
    def seen(self) -> dict[Value, Observer]:
        graph = self.source.union()
        return calibrate(self.source, self.samples, unobserved(graph), self.runner.progress, twins(self.source))

    def made(self, strategy: Strategy, narrow: Sequence[Value], narrow_caches: bool) -> Quantized:
        source, options, seen = self.source, self.options, self.seen
        self.runner.progress("quantizing")
        wide = [*values_of(source, options, "a16w8"), *values_of(source, options, "auto")] * options.target.int16
        with blaming("the pass quantize_activations"):
            powers = PowerFinder(source, seen, options).asked_for(set(wide))
            search = Search(source, seen, powers, self.goal.calls, options, self.runner, strategy)
            caches = [value for name in search.states for value in source.values_of(name)] * narrow_caches
            result = search.attempt(wide, [*narrow, *caches, *table_rows(source.union())])
        self.runner.run("quantize_activations", lambda: result.program)
        return result


class _Steps:
    """Shares out the divergence equally among all weights, which leaves them the fewest bits in all."""

    def __init__(self, layers: Sequence[Layer], seen: dict[Value, Observer]) -> None:
        self.layers, self.seen = layers, seen
        self.feedback = {read: feedback_matrix(read) for read in dict.fromkeys(layer.input for layer in layers)}
        self.count = sum(layer.weights.numel() for layer in layers)

    def spending(self, total: float) -> tuple[Strategy, list[Value]]:
        """How to round for about that divergence, and the inputs that can then be int8."""
        layers, made = (
            {digest(each.nodes[0].inputs[1]): each for each in self.layers},
            dict[Layer, tuple[Tensor, Tensor]](),
        )

        def strategy(rows: Tensor, top: int, inputs: Observer | None) -> tuple[Tensor, Tensor]:
            if not (layer := layers.get(digest(rows))):
                return round_to_nearest(rows, top, inputs)
            if layer not in made:
                steps = self._steps(layer, total).maximum(rows.abs().amax(1) / top).clamp(min=1e-30)
                made[layer] = round_with_feedback(rows, steps, top, self.feedback[layer.input]).char(), steps
            return made[layer]

        return strategy, list(self._narrow_inputs(total))

    def _steps(self, layer: Layer, total: float) -> Tensor:
        """In proportion to each row's size, as the coder is best on integers of one distribution."""
        squares = layer.weights.square().mean(1)
        cost = float(layer.slopes @ squares) * noise_gain(self.feedback[layer.input]) / 2
        return squares.sqrt() * min(_MAX_STEP, math.sqrt(total * layer.weights.numel() / self.count / (cost + 1e-30)))

    def _narrow_inputs(self, total: float) -> Iterator[Value]:
        for read in self.feedback:
            values = [node.inputs[0] for layer in read.layers for node in layer.nodes]
            variance = (self.seen[values[0]].best_range(255).span / 255) ** 2 / 12
            cost = sum(float(layer.slopes @ layer.weights.square().sum(1)) for layer in read.layers) * variance / 2
            if cost < _WORTH_8_BITS * total * sum(layer.weights.numel() for layer in read.layers) / self.count:
                yield from values


class _Judge:
    def __init__(self, source: Program, calls: Calls, runner: PassRunner) -> None:
        self.source, self.calls, self.runner = source, calls, runner

    @cached_property
    def expected(self) -> list[Tensor]:
        return list(self._logits(self.source))

    def __call__(self, attempt: Program) -> float:
        pairs = zip(self.expected, self._logits(attempt), strict=True)
        return sum(divergence(*pair) for pair in pairs) / len(self.expected)

    def _logits(self, program: Program) -> Iterator[Tensor]:
        executor = Executor(program)
        for done, (name, sample) in enumerate(interleaved(self.calls, program, executor)):
            self.runner.progress("trying it", done, sum(map(len, self.calls.values())))
            method = program.methods[name]
            yield from map(decoded, executor.run(list(map(encoded, sample, method.inputs)), name), method.outputs[:1])
