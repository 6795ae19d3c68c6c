"""The way from an exported program to one that is ready to be written."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch.export import ExportedProgram

from arm.base.errors import CheckError, Unsupported
from arm.base.options import DEFAULT_MIN_SQNR_DB, Options
from arm.base.target import TARGETS, Target
from arm.compiler.delegates import Refused, delegate
from arm.compiler.legalize import legalize
from arm.compiler.lowering.cpu_kernels import has_kernel, with_kernels
from arm.compiler.lowering.rules import keeps
from arm.compiler.lowering.to_tosa import lower_to_tosa
from arm.compiler.placement import idle_calls, lookups_on_cpu, place
from arm.compiler.quantization.calibrate import Sample
from arm.compiler.quantization.quantize import Quantized, quantize
from arm.compiler.quantization.undelegated import with_quantized_layers
from arm.compiler.ram import over_limit, ram_needs
from arm.compiler.schedule import optimize
from arm.frontend.trace import example_inputs, trace
from arm.ir.graph import Graph, Node, Origin
from arm.ir.program import Program

_FALLBACK_CORE = TARGETS["cortex-m55"]  # The core that Arm pairs with its NPUs.
_MAX_FLOAT_STEPS = 3
_TOO_FRAGILE = "it loses too much accuracy even in 16 bits, so it is left in float (--precision a16w8 delegates it)"


@dataclass
class Compiled:
    program: Program
    delegated: list[Origin]
    quantized: Quantized | None
    warnings: list[str] = field(default_factory=list)

    def layer_errors(self, samples: Sequence[Sample]) -> list[tuple[Origin, float]]:
        """In running order, the SQNR in dB of each operator's result."""
        with torch.no_grad():
            return self.quantized.layer_errors(samples) if self.quantized else []


def _never_delegated(traced: Graph, options: Options) -> dict[int, str]:
    if not options.delegate:
        return {node.origin.index: "delegation is off" for node in traced.nodes}
    if options.quantize:
        return {node.origin.index: "its quantization config is None" for node in traced.nodes if node.origin.in_float}
    if options.target.floats:
        return {}
    return {
        node.origin.index: f"{options.target.name} has no floating point: add --quantize"
        for node in traced.nodes
        if any(value.dtype.is_floating_point for value in (*node.inputs, *node.outputs))
    }


def _cycles(options: Options, graph: Graph) -> float:
    """Vela's estimate for a few real-valued operators. Any scales will do for that."""
    from arm.compiler.backends.ethos_u.backend import estimate

    options = replace(options, io="int8", precision="a8w8", module_precision={})
    sample = [torch.linspace(-1, 1, value.numel).view(value.shape) for value in graph.inputs]
    try:
        cycles = estimate(
            legalize(quantize(graph, [], [sample], options).lowered.graph, options.target), options
        ).cycles
    except Unsupported:
        cycles = None
    return math.inf if cycles is None else cycles


@dataclass
class _Placed:
    """A graph in which every node is the CPU's or has a target that takes it."""

    graph: Graph
    places: dict[Node, Target]
    on_cpu: dict[int, str]  # The reason for each, by `origin.index`.
    quantized: Quantized | None


@dataclass
class _Lowering:
    traced: Program
    options: Options
    samples: Iterable[Sample]
    progress: Callable[..., None]

    def placed(self, on_cpu: dict[int, str]) -> _Placed:
        """A stage that refuses an operator sends it to the CPU, and the rest is lowered again around it."""
        traced, options, target = self.traced, self.options, self.options.target
        is_quantized = options.quantize and target.integers
        fallback = _FALLBACK_CORE if options.cpu_fallback == "cortex-m" and target.is_ethos_u else None
        while True:
            graph, refused = lower_to_tosa(traced, target, is_quantized, on_cpu)
            on_cpu = on_cpu | refused
            if idle := idle_calls(traced.graph, on_cpu):
                on_cpu |= idle
                continue
            graph = optimize(graph, target, is_quantized, partial(_cycles, options))
            quantized, reasons = None, dict[Origin, str]()
            if is_quantized:
                quantized = quantize(graph, traced.states, self.samples, options, self.progress)
                graph, reasons = quantized.lowered.graph, quantized.lowered.refused
            if options.quantize and not options.delegate:
                graph = with_quantized_layers(graph, traced.graph, traced.states, self.samples)
            if not reasons:
                graph = graph if fallback else lookups_on_cpu(graph, target)
                places, reasons = place(graph, target, fallback)
                if not reasons:
                    return _Placed(graph, places, on_cpu, quantized)
            on_cpu = self.also_on_cpu(on_cpu, reasons)

    def also_on_cpu(self, on_cpu: dict[int, str], reasons: Mapping[Origin, str]) -> dict[int, str]:
        fresh = {origin.index: reason for origin, reason in reasons.items() if origin.index not in (-1, *on_cpu)}
        if not fresh:
            cause = next(iter(reasons.values()))
            raise CheckError(f"The model cannot be compiled for {self.options.target.name}: {cause}.")
        return on_cpu | fresh

    def accurate(self, first: _Placed) -> _Placed:
        """Where not even 16 bits will do, leaves the most fragile steps in float, if that is what it takes."""
        floor = DEFAULT_MIN_SQNR_DB if self.options.min_sqnr is None else self.options.min_sqnr
        attempt = first
        for _ in range(_MAX_FLOAT_STEPS * (self.options.cpu_fallback == "portable")):
            if attempt.quantized is None or attempt.quantized.sqnr_db >= floor:
                break
            step = {origin.index for origin in attempt.quantized.fragile_step(self.samples)} - {-1, *attempt.on_cpu}
            if not step:
                break
            attempt = self.placed(attempt.on_cpu | dict.fromkeys(sorted(step), _TOO_FRAGILE))
        return attempt if attempt.quantized and attempt.quantized.sqnr_db >= floor else first


@torch.no_grad()
def compile_program(
    exported: ExportedProgram,
    options: Options,
    samples: Iterable[Sample],
    progress: Callable[..., None] = lambda *_: None,
) -> Compiled:
    """`samples` is read several times. `progress(stage, done=0, total=0)` is told of each long stage."""
    if next(iter(samples), None) is None:
        samples = [example_inputs(exported)]
    progress("tracing")
    warnings: list[str] = []
    keep = keeps(options.quantize and options.target.integers) if options.delegate else has_kernel
    traced = trace(exported, keep, warnings.append)
    lowering = _Lowering(traced, options, samples, progress)
    placed = lowering.accurate(lowering.placed(_never_delegated(traced.graph, options)))
    while True:
        progress("compiling for the target")
        try:
            graph = _within_ram_limit(placed.graph, placed.places, traced.states, options)
            break
        except Refused as error:
            placed = lowering.placed(lowering.also_on_cpu(placed.on_cpu, error.reasons))
    if options.cpu_fallback == "error":
        _refuse_cpu_operators(graph)
    delegated = [node.origin for node in traced.graph.nodes if node.origin.index not in placed.on_cpu]
    warnings += placed.quantized.warnings if placed.quantized else []
    return Compiled(Program(graph, traced.states), delegated, placed.quantized, warnings)


def _within_ram_limit(
    graph: Graph, places: Mapping[Node, Target], states: list[torch.Tensor], options: Options
) -> Graph:
    result, limit = with_kernels(delegate(graph, places, options)), options.sram_limit
    if limit is None:
        return result
    needed = ram_needs(Program(result, states), options)
    if needed.total > limit:
        result = with_kernels(delegate(graph, places, options, room=max(0, limit - needed.total + needed.scratch)))
        needed = ram_needs(Program(result, states), options)
    if needed.total > limit:
        raise CheckError(over_limit(result, needed, limit))
    return result


def _refuse_cpu_operators(graph: Graph) -> None:
    calls = [node for node in graph.nodes if node.op == "call" and node.origin.index >= 0]
    if calls:
        lines = dict.fromkeys(f"  {n.origin.op} at {n.origin.source or '?'}: {n.attrs['reason']}" for n in calls)
        raise CheckError("\n".join(["--cpu_fallback error, and these operators would stay on the CPU:", *lines]))
