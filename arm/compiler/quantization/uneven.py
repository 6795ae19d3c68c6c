"""Finds the tensors whose channels or parts differ too much to share a scale."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from arm.compiler.passes.affine import as_affine
from arm.compiler.quantization.extents import Extents, survey
from arm.compiler.quantization.formats import Format, is_float
from arm.compiler.samples.selection import for_checking
from arm.ir.graph import Node, Value
from arm.ir.interpreter import Calls, Executor, interleaved
from arm.ir.masks import before_softmax
from arm.ir.memory import dequantized, encoded, quantized
from arm.ir.operators import CONVOLUTIONS, MOVEMENT
from arm.ir.program import Program

UNEVEN = 6  # A channel with this much less than the tensor's range has about 26 dB in int8.
VERY_UNEVEN = 12  # From here on it is worth a risk, or a further operator.
_HARMLESS_DB = 32.0  # Of the outputs, when only one input is rounded.
_MASK_BELOW = -1000.0
_READINGS = (torch.int16, torch.int32)  # As an analogue-to-digital converter gives them.
POOLS = frozenset({"max_pool2d", "resize", "reduce_max", "reduce_min"})
_CARRIERS = MOVEMENT | POOLS | {"pad", "concat", "gather", "sum", "clamp", "add", "sub"}
_JOINS = ("concat", "select")


class Uneven(NamedTuple):
    seen: Mapping[Value, Extents]
    entries: list[Value]  # The uneven ones among the floats that the CPU gives a delegate.
    leading: set[Value]  # Other uneven values, and all that they can get their units from.


def varying(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if is_float(value) and value.data is None and value.numel]


def carries_units(node: Node) -> bool:
    if len(node.outputs) > 1 or not is_float(node.output) or node.wide or node.logits or not node.output.numel:
        return False
    if affine := as_affine(node.op, node.inputs):
        return bool(affine.scale.all() and affine.scale.isfinite().all() and affine.offset.isfinite().all())
    if node.op == "select":
        return node.inputs[0].data is not None
    return node.op in _CARRIERS and (node.op not in ("add", "sub") or len(varying(node.inputs)) == 2)


class _Places:
    """Where units can enter and leave the integers, and the nodes that can carry them between."""

    def __init__(self, program: Program, io: str) -> None:
        self.graph = graph = program.union()
        methods, calls = program.methods.values(), [node for node in graph.nodes if node.op == "call"]
        self.carriers = [node for node in graph.nodes if carries_units(node)]
        self.maskable = before_softmax(graph, or_maximum=True)
        on_cpu = varying([*(y for n in calls for y in n.outputs), *(x for m in methods for x in m.inputs)])
        given = {value for method in methods for value in method.inputs if value.dtype in _READINGS}
        on_cpu += varying(node.output for node in graph.nodes if node.op == "cast" and node.inputs[0] in given)
        read = {value for node in graph.nodes if node.op != "call" for value in node.inputs}
        self.entries = [value for value in on_cpu if value in read and (value.node or io == "float")]
        leaving = [*(x for n in calls for x in n.inputs), *(y for m in methods for y in m.outputs if io == "float")]
        self.exits = [value for value in varying(leaving) if value.node and value.node.op != "call"]
        takers = (node for node in graph.nodes if node.op in CONVOLUTIONS or node.op == "slice")
        taken = self.before([*self.exits, *(node.inputs[0] for node in takers)])
        self.sharing = [n for n in self.carriers if n.op == "slice" or (n.op in _JOINS and n.output in taken)]

    def before(self, values: Iterable[Value]) -> set[Value]:
        found = set(values)
        for node in reversed(self.carriers):
            if node.output in found:
                found.update(varying(node.inputs))
        return found

    def after(self, values: Iterable[Value]) -> set[Value]:
        found = set(values)
        for node in self.carriers:
            if not found.isdisjoint(node.inputs):
                found.add(node.output)
        return found

    def survey(self, program: Program, samples: Calls, by_channel: Collection[Value]) -> dict[Value, Extents]:
        nodes = (*self.sharing, *(node for node in self.carriers if node.output in by_channel))
        seen = survey(program, samples, varying(v for node in nodes for v in (*node.inputs, node.output)), by_channel)
        return {v: each for v, each in seen.items() if v not in self.maskable or each.likely.low > _MASK_BELOW}

    def uneven(self, seen: Mapping[Value, Extents]) -> Uneven:
        def is_lopsided(node: Node) -> bool:
            sides = [seen[value] for value in (*node.inputs, node.output) if value in seen]
            spans = [side.likely.span for side in sides if side.likely.span]
            return bool(spans) and node.output in seen and max(spans) > VERY_UNEVEN * min(spans)

        entries = [value for value in self.entries if value in seen and seen[value].is_uneven(UNEVEN)]
        exits = [value for value in self.exits if value in seen and seen[value].is_uneven(UNEVEN)]
        leading = self.before([*exits, *(node.output for node in self.sharing if is_lopsided(node))])
        return Uneven(seen, entries, leading)


def _is_harmed(program: Program, samples: Calls, value: Value, seen: Extents) -> bool:
    """Whether the outputs suffer if that one value has 8 bits and one scale. A faint channel need not matter."""
    quant = Format.covering(seen.likely, torch.int8).quant

    def rounded(each: Value, tensor: Tensor) -> Tensor:
        return dequantized(quantized(tensor, quant, torch.int8), quant) if each is value else tensor

    exact, coarse, pairs = Executor(program), Executor(program), dict[Value, list[Tensor]]()
    for name, sample in interleaved(samples, program, exact, coarse):
        method = program.methods[name]
        given = list(map(encoded, sample, method.inputs))
        for output, *results in zip(method.outputs, exact.run(given, name), coarse.run(given, name, rounded)):
            pairs.setdefault(output, []).append(torch.stack(results).double().nan_to_num(0, 0, 0))

    def is_noisy(calls: list[Tensor]) -> bool:
        wanted, got = torch.stack(calls, 1)
        signal = wanted - (wanted.mean(0) if len(calls) > 1 else wanted.mean())
        return bool(signal.square().sum() < 10 ** (_HARMLESS_DB / 10) * (wanted - got).square().sum())

    return any(not is_float(output) or is_noisy(calls) for output, calls in pairs.items())


def find_uneven(program: Program, samples: Calls, io: str) -> Uneven | None:
    """Most models show in a few samples that they have none."""
    places, few = _Places(program, io), for_checking(samples, program)
    seen, entries, leading = places.uneven(places.survey(program, few, {*places.entries, *places.exits}))
    entries = [value for value in entries if _is_harmed(program, few, value, seen[value])]
    if not entries and not leading:
        return None
    found = places.uneven(places.survey(program, samples, places.after({*entries, *leading})))
    return Uneven(found.seen, [value for value in entries if value in found.entries], leading & found.leading)
