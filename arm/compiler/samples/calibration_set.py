"""Turns the samples that were given into those that calibrate a model."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from arm.base.spool import Spool
from arm.compiler.samples import masks, trials
from arm.compiler.samples.long_run import FAILURES, long_run
from arm.compiler.samples.markers import markers
from arm.compiler.samples.selection import LONG_RUN, Inputs, Made, chosen, evenly, nbytes, outline
from arm.compiler.samples.variants import variants
from arm.ir.graph import Origin, Value
from arm.ir.interpreter import Calls, Executor, Rereadable
from arm.ir.program import Method, Program

_MAX_TRIALS = 16  # Of each kind.
_MAX_QUIET_CALLS = 64
_ARITHMETIC = frozenset({"_to_copy", "add", "sub", "mul", "div"})


@dataclass
class CalibrationSet:
    samples: dict[str, Rereadable[Inputs]] = field(default_factory=dict)
    given: dict[str, int] = field(default_factory=dict)  # How many of them were given.
    notes: list[str] = field(default_factory=list)
    constant: list[str] = field(default_factory=list)  # The inputs of whose range the samples say nothing.
    growing: list[Origin] = field(default_factory=list)  # The operators whose floats have no range at all.
    has_variants: bool = False


def calibration_set(
    traced: Program, given: Calls, names: Mapping[str, Sequence[str]], has_scales: bool
) -> CalibrationSet:
    """`names` are those of each method's inputs. A model that has its own scales needs only the choice."""
    found = CalibrationSet()
    for method, samples in given.items():
        found.samples[method] = spool = chosen(samples, in_order=bool(traced.states))
        if not has_scales and (marked := _marked(traced, method, spool, names[method], found)):
            spool.rearrange(at for at in range(len(spool)) if at not in marked)
        found.given[method] = len(spool)
        for made in () if has_scales else list(_trials(traced, method, spool, names[method], found)):
            spool.append(made, nbytes(made))
            found.has_variants |= made.trial.counts_as_given
    if traced.states and not has_scales:
        run = long_run(traced, found.samples)
        found.growing = run.growing
        for method, each in found.samples.items():
            count = max(found.given[method], int(run.rounds * len(each)))
            quiet = trials.quiet_start(each, min(count, _MAX_QUIET_CALLS)) if len(given) == 1 else []
            found.samples[method] = _Repeated(each, count, quiet)
    return found


@dataclass(frozen=True)
class _Repeated:
    samples: Rereadable[Inputs]
    count: int
    after: Sequence[Inputs]

    def __len__(self) -> int:
        return self.count + len(self.after)

    def __iter__(self) -> Iterator[Inputs]:
        for start in range(0, self.count, len(self.samples)):
            for _, sample in zip(range(start, self.count), self.samples):
                yield Made.of(sample, LONG_RUN) if start and not isinstance(sample, Made) else sample
        yield from self.after


def _marked(
    traced: Program, method: str, samples: Rereadable[Inputs], names: Sequence[str], found: CalibrationSet
) -> set[int]:
    """The samples with a marker in an input, unless the model tests that input and so may look for the marker."""
    marked, called = set[int](), traced.methods[method]
    for at, value in enumerate(called.inputs):
        is_tested = any(not y.dtype.is_floating_point for node in trials.readers(called, value) for y in node.outputs)
        is_plain = value.dtype.is_floating_point and value.numel and not is_tested
        for marker, holders in markers(samples, at) if is_plain and not masks.reaches_softmax(called, value) else ():
            marked |= holders
            found.notes.append(
                f"{marker:g} in {names[at]} lies far from all other values, and is taken for a marker of missing data."
                f" Calibration leaves out the samples with it ({len(holders):,} of {len(samples):,})."
            )
    return marked if len(marked) < len(samples) else set()


def _trials(
    traced: Program, method: str, samples: Spool[Inputs], names: Sequence[str], found: CalibrationSet
) -> Iterator[Made]:
    called, call = traced.methods[method], partial(_outputs, traced, method)
    seen = [trials.Seen.of(samples, at) for at in range(len(called.inputs))]
    few = _some(samples, min(-(-len(samples) // 4), _MAX_TRIALS))
    read = {*called.graph.users(), *called.graph.outputs}
    constant = [at for at, x in enumerate(called.inputs) if x in read and seen[at].constant is not None]
    made = [*trials.quieter(heapq.nlargest(len(few), samples, key=outline), seen)]
    made += variants(traced, method, samples, seen)
    if any(each.constant is None for each in seen):  # A mask or a state comes with data.
        for at, value in enumerate(called.inputs):
            if ways := masks.hidings(called, value, seen[at]):
                made += masks.masked(_some(samples, min(len(few) * len(ways), 2 * _MAX_TRIALS)), at, ways)
                constant = [each for each in constant if each != at]
        sources = trials.feedback(called, [at for at in constant if not seen[at].low and _is_float(traced, method, at)])
        made += trials.fed_back(few, sources, call)
        for at, output in sorted(sources.items()):
            constant.remove(at)
            found.notes.append(
                f"{names[at]} is zero in every sample, so it is calibrated as state, fed from output {output}."
            )
    for at in constant:
        is_float = _is_float(traced, method, at)
        is_one_number = len(samples) == called.inputs[at].numel == 1  # As varied as it can be, unless it is 0.0.
        if _is_quantity(called, called.inputs[at]) and not (is_one_number and (seen[at].low or not is_float)):
            found.constant.append(names[at])
    return (each for each in made if call(each) is not None)


def _some(samples: Rereadable[Inputs], count: int) -> list[Inputs]:
    picked = set(evenly(range(len(samples))[::-1], count))
    return [sample for at, sample in enumerate(samples) if at in picked]


def _is_quantity(method: Method, value: Value) -> bool:
    """A float, or integers that are computed with as floats are. Indices need no range."""
    if value.dtype.is_floating_point or value.dtype == torch.bool:
        return value.dtype.is_floating_point
    arithmetic = (n for n in trials.readers(method, value) if n.op == "call" and n.attrs.target._opname in _ARITHMETIC)
    return any(node.outputs[0].dtype.is_floating_point for node in arithmetic)


def _is_float(traced: Program, method: str, position: int) -> bool:
    return traced.methods[method].inputs[position].dtype.is_floating_point


def _outputs(traced: Program, method: str, inputs: Inputs) -> Sequence[Tensor] | None:
    try:
        outputs = Executor(traced).run(inputs, method)
    except FAILURES:
        return None
    return None if any(y.isnan().any() for y in outputs) else outputs
