"""Finds the sums of squares that need 32 bits: squares span twice the octaves of their roots.

A power is a value that is never negative, and is made of squares or magnitudes by sums, gains and moves. It stays in
int32 up to the function that reads it, such as a logarithm or a root.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from arm.base.options import Options
from arm.compiler.quantization.formats import is_float, passes_through, positive_factor
from arm.compiler.quantization.observer import Observer
from arm.ir.attributes import Function
from arm.ir.builder import is_square, producer
from arm.ir.graph import Node, Value
from arm.ir.operators import CONVOLUTIONS, MOVEMENT
from arm.ir.program import Program

_FAINT = 2.0**-11  # Of the largest power. In int16 a smaller one has under 8 steps.
_MANY_FAINT = 0.12  # As a share of all values. The power of steady noise is faint in one case of a hundred.
_STEEP = 0.01  # How much of its range a function covers over the faint values, if they matter to it.
_MAX_SPREAD = 16  # Between the largest value and the smallest, for half the bits to do.
_MAX_TERMS = 1 << 15
_SUMS = CONVOLUTIONS | {"reduce_sum"}
_LINEAR = MOVEMENT | _SUMS | {"pad", "concat", "add", "sub", "cast"}


def monomial(node: Node[Function], seen: Observer) -> tuple[float, int] | None:
    """The factor and the degree of a function that is c * x or c * x**2, such as the square of a root or of abs(x)."""
    low, high = seen.seen
    steps = torch.cat([torch.logspace(-6, 0.6, 32), torch.linspace(0.1, 1, 16)])
    x = torch.cat([steps, -steps] if low < 0 else [steps]) * (max(-low, high) or 1)
    for degree in (1, 2):
        ratios = node.attrs.fn(x) / x**degree
        if 0 < ratios[0] < 1e30 and bool(((ratios / ratios[0] - 1).abs() < 1e-4).all()):
            return ratios[0].item(), degree
    return None


@dataclass(frozen=True)
class Powers:
    values: set[Value]  # Those that are held in int32.
    precise: set[Value]  # Those around them that need all of 16 bits.

    def __or__(self, other: "Powers") -> "Powers":
        return Powers(self.values | other.values, self.precise | other.precise)


class PowerFinder:
    def __init__(self, program: Program, observers: Mapping[Value, Observer], options: Options) -> None:
        self.graph, self.observers = (graph := program.union()), observers
        self.powers: set[Value] = set()
        self.of_inputs = set(graph.inputs)  # Linear in the inputs: a quiet input makes them quiet too.
        for node in graph.nodes:
            varying = [value for value in node.inputs if value.data is None]
            is_linear = node.op in _LINEAR or (node.op == "mul" and len(varying) == 1)
            if node.op == "call" or (is_linear and self.of_inputs.issuperset(varying)):
                self.of_inputs.update(node.outputs)
            is_observed = varying and len(node.outputs) == 1 and is_float(node.output) and node.output in observers
            if options.target.int16 and is_observed and self._makes_power(node):
                self.powers.add(node.output)
        functions = [node for node in graph.nodes if node.op == "function" and node.output not in self.powers]
        outputs = [value for method in program.methods.values() for value in method.outputs if options.io == "float"]
        ends = [*((node.inputs[0], node) for node in functions), *((value, None) for value in outputs)]
        self.ends = [(value, reader) for value, reader in ends if value in self.powers]  # No reader: it is an output.

    def _makes_power(self, node: Node) -> bool:
        first, varying = node.inputs[0], [value for value in node.inputs if value.data is None]
        if is_square(node.output):
            return first not in self.powers
        if node.op == "function":
            found = first in self.observers and monomial(node, self.observers[first])
            return bool(found and (found[1] == 1) == (first in self.powers))
        if node.op in CONVOLUTIONS:
            is_positive = all(value.data is not None and bool((value.data >= 0).all()) for value in node.inputs[1:])
            return is_positive and (first in self.powers or self._is_magnitude(first))
        if node.op == "reduce_sum":
            return first.shape[node.attrs.axis] <= _MAX_TERMS and (first in self.powers or self._is_magnitude(first))
        is_move = node.op in MOVEMENT - {"reinterpret"} or (node.op == "pad" and not node.attrs.value)
        is_join = node.op in ("add", "concat") and len(varying) == len(node.inputs)
        return bool(is_move or is_join or positive_factor(node)) and self.powers.issuperset(varying)

    def _is_magnitude(self, value: Value) -> bool:
        """Such as the root of a power, or a rectified signal."""
        while move := producer(value, *MOVEMENT, "pad"):
            value = move.inputs[0]
        if not (node := producer(value, "function")) or not (
            node.inputs[0] in self.powers or node.inputs[0] in self.of_inputs
        ):
            return False
        low, high = self.observers[node.inputs[0]].seen if node.inputs[0] in self.observers else (0, 0)
        zero, *ends = node.attrs.fn(torch.tensor([0.0, low, high])).tolist()
        return bool(min(zero, *ends) >= 0 and zero < _STEEP * max(ends))

    def _is_often_faint(self, value: Value, reader: Node[Function] | None) -> bool:
        seen = self.observers[value]
        if seen.share_below(faint := seen.seen.high * _FAINT) < _MANY_FAINT:
            return False
        if reader is None:
            return any(producer(each, "add", *_SUMS) for each in self._behind(value))
        least, middle, most = reader.attrs.fn(torch.tensor([seen.seen.low, faint, seen.seen.high])).nan_to_num(0.0)
        return bool((middle - least).abs() > _STEEP * (most - least).abs())

    def _behind(self, value: Value) -> set[Value]:
        """The power, those that it is made of, and their roots."""
        found, pending = {value}, [value]
        for each in pending:
            fresh = set(_operands(each)) - found if each in self.powers else set()
            found |= fresh
            pending += fresh
        return found

    def asked_for(self, precise: Collection[Value]) -> Powers:
        """Those among the values in `precise` for which 16 bits are too few."""
        found = Powers(set(), set())
        for value, reader in self.ends:
            low, high = self.observers[value].seen
            if value in precise and high > _MAX_SPREAD * low and (reader or self._is_often_faint(value, reader)):
                found.values.update(self._behind(value) & self.powers)
        found.precise.update(x for value in found.values for x in _operands(value) if x not in found.values)
        return found

    def often_faint(self) -> Powers:
        """Those that calibration often finds faint, with 16 bits for all that leads to them from the inputs."""
        needed, results = set[Value](), set[Value]()
        for value, reader in reversed(self.ends):
            if self._is_often_faint(value, reader) or (reader and reader.output in needed):
                needed |= self._behind(value)
                if reader and reader.output in self.observers:
                    low, high = self.observers[reader.output].seen
                    results.update([reader.output] if 0 <= _MAX_SPREAD * low < high else [])
        for result in (node.outputs[0] for node in reversed(self.graph.nodes) if node.op != "call"):
            is_scaled = result in self.of_inputs or (result.node and passes_through(result.node))
            if result in needed and (is_scaled or self._is_magnitude(result)):
                needed.update(_operands(result))
        return Powers(needed & self.powers, (needed - self.powers) | results)


def _operands(value: Value) -> list[Value]:
    return [x for x in value.node.inputs if x.data is None and is_float(x)] if value.node else []
