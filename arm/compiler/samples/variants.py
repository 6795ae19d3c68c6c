"""Makes more samples like the few that were given, for a small model whose outputs they leave without a range."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from arm.compiler.samples.selection import Inputs, Made
from arm.compiler.samples.trials import Seen
from arm.ir.interpreter import Rereadable
from arm.ir.program import Program
from arm.ir.strict_sqnr import Trial

VARIED = Trial("variants of the samples", counts_as_given=True)
_FEW = 8  # Samples, and values in an output.
_COUNT = 48
_MAX_SIZE = 100_000  # Of all tensors. A larger model may tell noise from data, and give all variants one answer.
_ALIKE = 12  # Values of one kind lie within this many median deviations.


def variants(traced: Program, method: str, given: Rereadable[Inputs], seen: Sequence[Seen]) -> Iterator[Made]:
    outputs = [y.numel for y in traced.methods[method].outputs if y.dtype.is_floating_point]
    values = traced.methods[method].graph.users()
    has_layers = any(value.data is not None and value.rank > 1 for value in values)
    is_small = has_layers and sum(value.numel for value in values) <= _MAX_SIZE and not traced.states
    if len(given) >= _FEW or not is_small or min(outputs, default=_FEW + 1) > _FEW:
        return
    samples = list(given)
    stacks = {
        at: torch.stack([sample[at] for sample in samples])
        for at, each in enumerate(seen)
        if samples[0][at].is_floating_point() and each.constant is None and not each.is_binary
    }
    stacks = {at: x for at, x in stacks.items() if x.isfinite().all() and (len(x) > 1 or _are_alike(x))}
    generator = torch.Generator().manual_seed(0)
    for count in range(_COUNT if stacks else 0):
        inputs = samples[count % len(samples)]
        drawn = {at: torch.empty_like(inputs[at]).copy_(_drawn(x, generator)) for at, x in stacks.items()}
        yield Made.of([drawn.get(at, x) for at, x in enumerate(inputs)], VARIED)


def _are_alike(x: Tensor) -> bool:
    """Whether the values could stand in each other's places, as those in different units cannot."""
    deviations = (x - x.median()).abs()
    return bool(x.numel()) and bool(deviations.max() <= _ALIKE * deviations.median())


def _drawn(samples: Tensor, generator: torch.Generator) -> Tensor:
    """With a wider spread than the samples have, since so few understate it."""
    values, noise = samples.flatten(), torch.randn(samples.shape[1:], generator=generator)
    if _are_alike(values) and (len(samples) == 1 or samples.var(0).mean() > values.var() / 2):
        shuffled = values[torch.randint(len(values), noise.shape, generator=generator)]
        drawn = shuffled + noise * values.std() * min(1.0, 4 / len(values) ** 0.5)
    else:
        drawn = samples.mean(0) + 1.5 * noise * samples.std(0)
    return drawn.clamp(min=0) if values.min() >= 0 and len(values) >= _FEW else drawn  # Fewer may be so by chance.
