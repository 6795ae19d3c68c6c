"""The way from an exported program to one that is ready to be written."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch.export import ExportedProgram

from arm.errors import CheckError, Unsupported
from arm.frontend.trace import example_inputs, trace
from arm.graph.ir import Graph, Node, Origin
from arm.graph.program import Program
from arm.legalize.legalize import legalize
from arm.ops.lower import lower
from arm.ops.rules import keeps
from arm.optimize.passes import optimize
from arm.options import Options
from arm.partition.cpu import has_kernel, with_kernels
from arm.partition.delegates import Refused, delegate
from arm.partition.place import idle_calls, lookups_on_cpu, place
from arm.partition.ram import over_limit, ram_needs
from arm.quantize.calibrate import Sample
from arm.quantize.quantize import Quantized, quantize
from arm.target import TARGETS, Target

_FALLBACK_CORE = TARGETS["cortex-m55"]  # The core that Arm pairs with its NPUs.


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
    from arm.backends.ethos_u import estimate

    options = replace(options, io="int8", precision="a8w8", module_precision={})
    sample = [torch.linspace(-1, 1, value.numel).view(value.shape) for value in graph.inputs]
    try:
        cycles = estimate(
            legalize(quantize(graph, [], [sample], options).lowered.graph, options.target), options
        ).cycles
    except Unsupported:
        cycles = None
    return math.inf if cycles is None else cycles


@torch.no_grad()
def compile_program(
    exported: ExportedProgram,
    options: Options,
    samples: Iterable[Sample],
    progress: Callable[..., None] = lambda *_: None,
) -> Compiled:
    """`samples` is read several times. `progress(stage, done=0, total=0)` is told of each long stage."""
    target, is_quantized = options.target, options.quantize and options.target.integers
    spare = _FALLBACK_CORE if options.cpu_fallback == "cortex-m" and target.is_ethos_u else None
    if next(iter(samples), None) is None:
        samples = [example_inputs(exported)]
    progress("tracing")
    warnings: list[str] = []
    traced = trace(exported, keeps(is_quantized) if options.delegate else has_kernel, warnings.append)
    on_cpu = _never_delegated(traced.graph, options)

    # A stage that refuses an operator sends it to the CPU, and the rest is lowered again around it.
    while True:
        graph, refused = lower(traced, target, is_quantized, on_cpu)
        on_cpu |= refused
        if idle := idle_calls(traced.graph, on_cpu):
            on_cpu |= idle
            continue
        graph = optimize(graph, target, is_quantized, partial(_cycles, options))
        quantized, reasons = None, dict[Origin, str]()
        if is_quantized:
            quantized = quantize(graph, traced.states, samples, options, progress)
            graph, reasons = quantized.lowered.graph, quantized.lowered.refused
        if not reasons:
            graph = graph if spare else lookups_on_cpu(graph, target)
            places, reasons = place(graph, target, spare)
        if not reasons:
            progress("compiling for the target")
            try:
                graph = _within_ram_limit(graph, places, traced.states, options)
                break
            except Refused as error:
                reasons = error.reasons
        fresh = {origin.index: reason for origin, reason in reasons.items() if origin.index not in (-1, *on_cpu)}
        if not fresh:
            raise CheckError(f"The model cannot be compiled for {target.name}: {next(iter(reasons.values()))}.")
        on_cpu |= fresh

    if options.cpu_fallback == "error":
        _refuse_cpu_operators(graph)
    delegated = [node.origin for node in traced.graph.nodes if node.origin.index not in on_cpu]
    return Compiled(
        Program(graph, traced.states), delegated, quantized, warnings + (quantized.warnings if quantized else [])
    )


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
