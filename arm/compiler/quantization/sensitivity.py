"""Where quantization hurts."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from arm.compiler.quantization.formats import is_float
from arm.compiler.quantization.integer import Fixed
from arm.compiler.quantization.observer import Observer
from arm.ir.builder import producer
from arm.ir.graph import Graph, Value
from arm.ir.interpreter import Calls, run
from arm.ir.memory import dequantized, quantized
from arm.ir.program import Program

_COST_OF_ANY_LAYER = 1000
_MIN_LEVELS = 16  # With fewer than this of a shared scale, a tensor has lost half of its 8 bits.


def by_noise_per_cost(
    program: Program, samples: Calls, fixed: Mapping[Value, Fixed], candidates: Sequence[Value]
) -> list[Value]:
    """First the candidates whose rounding reaches the outputs most for their size, on the samples at both ends."""
    noise = dict.fromkeys(candidates, 0.0)
    ends = {name: list(each) for name, each in samples.items()}
    for end in (0, -1)[: max(map(len, ends.values()))]:  # The quietest, and the loudest or else a trial.
        for value, power in _noise_at_outputs(program, {name: each[end] for name, each in ends.items()}, fixed):
            if value in noise:
                noise[value] += power
    return sorted(candidates, key=lambda value: -noise[value] / _cost(value))


def _noise_at_outputs(
    program: Program, sample: Mapping[str, Sequence[Tensor]], fixed: Mapping[Value, Fixed]
) -> list[tuple[Value, float]]:
    """From the rounding of each value. One backward pass finds it."""
    errors: dict[Value, Tensor] = {}
    probes: dict[Value, Tensor] = {}

    def visit(value: Value, tensor: Tensor) -> Tensor:
        if value not in fixed or not is_float(value):
            return tensor
        x, plain = fixed[value], tensor.detach()
        errors[value] = dequantized(quantized(plain, x.quant, x.value.dtype), x.quant) - plain
        probes[value] = torch.zeros_like(plain, requires_grad=True)
        return tensor + probes[value]

    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        outputs = []
        for name, method in program.methods.items():
            given = (*sample[name], *(program.states[state].initial for state in method.states))
            outputs += run(differentiable(method.graph), [x.clone() for x in given], visit)
        if not (live := [y for y in outputs if y.requires_grad]):
            return []
        terms = [(y * torch.randn(y.shape, generator=generator)).sum() / (y.detach().norm() + 1e-30) for y in live]
        slopes = torch.autograd.grad(sum(terms[1:], terms[0]), list(probes.values()), allow_unused=True)
    reached = ((value, slope * error) for (value, error), slope in zip(errors.items(), slopes) if slope is not None)
    return [(value, noise.nan_to_num(0.0, 0.0, 0.0).square().sum().item()) for value, noise in reached]


def _cost(value: Value) -> int:
    """Of moving it to int16, in elements. A looked-up value takes its whole table with it."""
    lookup = producer(value, "gather")
    return (lookup.inputs[0] if lookup else value).numel + _COST_OF_ANY_LAYER


def differentiable(graph: Graph) -> Graph:
    """Autograd refuses to keep the constants that tracing made in inference mode, so they are copied."""
    for value in graph.users():
        if value.data is not None and value.data.is_inference():
            value.data = value.data.clone()
    return graph


def shared_scale_warnings(graph: Graph, observers: Mapping[Value, Observer], fixed: Mapping[Value, Fixed]) -> list[str]:
    warnings = []
    for node in graph.nodes:
        if node.op == "concat" and node.output in fixed:
            spans = [observers[value].seen.span for value in node.inputs if value in observers]
            smallest = min(filter(None, spans), default=None)
            if smallest and smallest < _MIN_LEVELS * fixed[node.output].quant.scale and max(spans) > 8 * smallest:
                warnings.append(
                    f"{node.origin.source or node.origin.op}: tensors of very different ranges ({smallest:.3g} and"
                    f" {max(spans):.3g}) are joined and share one scale, which leaves the smaller"
                    f" {smallest / fixed[node.output].quant.scale:.0f} quantized values."
                    " Keep them apart, or use --precision a16w8."
                )
    return warnings
