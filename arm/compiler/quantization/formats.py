"""Chooses the precision and range of each float value.

Choices flow backwards, from readers to producers: a convolution can write any scale at no cost, so it is asked for
the one that the concatenation, ReLU or table after it needs, and no rescale is left between them.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import torch

from arm.compiler.quantization.observer import Observer, Range
from arm.ir.attributes import Function
from arm.ir.builder import producer, scalar_of
from arm.ir.graph import Graph, Node, Quant, Value
from arm.ir.operators import COMPARISONS, CONVOLUTIONS, KEEP_SCALE, SHARE_SCALE
from arm.ir.passes import sole_readers

_SAME_WIDTH = SHARE_SCALE | COMPARISONS | {"add", "sub", "mul", "matmul"}
_MAX_COARSENING = 2.5  # How much wider than its own a range a value takes to save one of its readers a rescale.
_HEADROOM = 1.4  # For 16 bits, where a coarser step costs nothing and clipping would be the larger error.


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype
    quant: Quant

    @classmethod
    def covering(cls, bounds: Range, dtype: torch.dtype) -> "Format":
        low, high = min(bounds.low, 0.0), max(bounds.high, 0.0)
        if dtype == torch.int16:
            return cls(dtype, Quant(float32(max(-low, high) / 32767)))
        scale = float32((high - low) / 255)
        return cls(dtype, Quant(scale, torch.iinfo(dtype).min + min(255, round(-low / scale))))

    @property
    def range(self) -> Range:
        limits = torch.iinfo(self.dtype)
        return Range(*((end - self.quant.zero_point) * self.quant.scale for end in (limits.min, limits.max)))

    @property
    def signed(self) -> "Format":
        is_unsigned = self.dtype == torch.uint8
        return Format(torch.int8, Quant(self.quant.scale, self.quant.zero_point - 128)) if is_unsigned else self


def float32(scale: float) -> float:
    """As the runtime will hold it. A value that was always zero gets a small step, for want of a better guess."""
    return torch.tensor(min(max(scale, 1e-30), 1e36) if scale else 2.0**-10).item()


def _with_headroom(seen: Range) -> Range:
    """A power of two, so that like layers get like tables, which are stored once."""
    peak = max(-seen.low, seen.high)
    growth = 2 ** math.ceil(math.log2(peak * _HEADROOM)) / peak if peak > 1e-30 else 1.0
    return Range(seen.low * growth, seen.high * growth)


def is_float(value: Value) -> bool:
    return value.dtype == torch.float32


def positive_factor(node: Node) -> float | None:
    """The number that a node multiplies by, if that is all it does. It only changes what the integers mean."""
    factors = [scalar_of(value) for value in node.inputs] if node.op == "mul" else []
    same = all(value.data is not None or value.shape == node.outputs[0].shape for value in node.inputs)
    return next((factor for factor in factors if factor and 0 < factor < 1e30 and same), None)


def passes_through(node: Node) -> bool:
    return node.op in KEEP_SCALE or positive_factor(node) is not None


def _sources(value: Value) -> Sequence[Value]:
    """The values that hold the same numbers as this one, so that it needs no measuring of its own."""
    node = value.node
    is_nearest = node and node.op == "resize" and node.attrs.mode == "nearest"
    is_move = node and node.op in ("reshape", "transpose", "tile", "reverse", "concat")
    return node.inputs if node and (is_nearest or is_move) else ()


def unobserved(graph: Graph) -> set[Value]:
    """The values whose range follows from another's."""
    clamped = {value for value, reader in sole_readers(graph).items() if reader.op == "clamp" and value.node}
    return {value for value in clamped if producer(value, *CONVOLUTIONS)}


def with_same_scale(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """Those, and all that hold the same integers."""
    pending, users, found = list(values), graph.users(), set[Value]()
    for value in pending:
        if value not in found and value.data is None and is_float(value):
            found.add(value)
            for node in filter(None, (value.node, *users.get(value, ()))):
                pending += (*node.inputs, node.output) if passes_through(node) or node.op in SHARE_SCALE else ()
    return found


def wide_values(
    graph: Graph, seeds: Iterable[Value], states: Iterable[Sequence[Value]], narrow: Collection[Value] = ()
) -> set[Value]:
    """The seeds, the inputs of wide nodes, and every value that must have their width. None of them is `narrow`."""
    implied: dict[Value, list[Value]] = {}
    for state in states:
        for value in state:
            implied.setdefault(value, []).extend(state)
    pending = list(seeds)
    for node in graph.nodes:
        inputs = [value for value in node.inputs if is_float(value) and value.data is None]
        outputs = [value for value in node.outputs if is_float(value)]
        if node.wide:
            pending += inputs
        tied = inputs + outputs if passes_through(node) or node.op in SHARE_SCALE else inputs * (node.op in _SAME_WIDTH)
        for value in tied:
            implied.setdefault(value, []).extend(tied)
        if node.op == "function":
            implied.setdefault(node.output, []).extend(inputs)
    wide: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in wide and value not in narrow:
            wide.add(value)
            pending += implied.get(value, ())
    return wide


def _unsaturated(node: Node[Function], bounds: Range, output: Format) -> Range:
    """Without the ends of `bounds` over which a function's quantized result no longer changes."""
    x = torch.linspace(*bounds, 1025)
    y = node.attrs.fn(x).clamp(*output.range)
    moving_up = ((y - y[0]).abs() > output.quant.scale / 4).nonzero()
    moving_down = ((y - y[-1]).abs() > output.quant.scale / 4).nonzero()
    if not len(moving_up) or not len(moving_down) or bool(y.isnan().any()):
        return bounds
    return Range(x[moving_up[0] - 1].item(), x[moving_down[-1] + 1].item())


class Formats:
    def __init__(
        self, graph: Graph, observers: Mapping[Value, Observer], wide: set[Value], states: Collection[Sequence[Value]]
    ) -> None:
        """Each of `states` is the values of one state, before and after each call, which must have one range."""
        self.observers, self.wide = observers, wide
        self._own: dict[tuple[Value, torch.dtype], Range] = {}
        self._held: dict[Value, Range] = {}
        for node in graph.nodes:  # In order, so that a long chain of concatenations needs no deep recursion.
            if is_float(node.outputs[0]) and _sources(node.outputs[0]):
                self.own(node.output)
        self._propagate(graph, {value: reduce(or_, map(self.own, state)) for state in states for value in state})
        if states:  # What each method's readers want of a state settles its range, which its producers must then have.
            self._held = {value: reduce(or_, map(self.range, state)) for state in states for value in state}
            self._propagate(graph, self._held)

    def _propagate(self, graph: Graph, states: Mapping[Value, Range]) -> None:
        self._asked: dict[Value, list[tuple[Range, bool]]] = {}  # By each reader; True if only to save a rescale.
        self._pinned: dict[Value, Format] = {}
        for value in filter(is_float, graph.outputs):
            self._ask(value, self.own(value))
        for value, bounds in states.items():
            self._ask(value, bounds)
        for node in reversed(graph.nodes):
            self._visit(node)

    def dtype(self, value: Value) -> torch.dtype:
        return torch.int16 if value in self.wide else torch.int8

    def own(self, value: Value, dtype: torch.dtype | None = None) -> Range:
        observer = self.observers.get(value)
        if value.node and observer and not observer.is_masked and (sources := _sources(value)):
            dtype = dtype or self.dtype(value)
            key = (value, dtype)
            if key not in self._own:
                self._own[key] = reduce(or_, (self.own(source, dtype) for source in sources))
            return self._own[key]
        if value.data is not None and observer is None:
            finite = value.data.nan_to_num(0.0, 0.0, 0.0) if value.numel else torch.zeros(())
            return Range(finite.min().item(), finite.max().item())
        assert observer is not None
        if value.data is not None:
            return observer.seen
        if (dtype or self.dtype(value)) == torch.int16:
            return _with_headroom(observer.seen)
        if (value, torch.int8) not in self._own:
            self._own[value, torch.int8] = observer.best_range(255)
        return self._own[value, torch.int8]

    def range(self, value: Value) -> Range:
        if value in self._held:
            return self._held[value]
        asked = self._asked.get(value) or [(self.own(value), False)]
        everything = reduce(or_, (bounds for bounds, _ in asked))
        needed = [bounds for bounds, is_optional in asked if not is_optional]
        if len(needed) == len(asked) or len(asked) == 1:
            return everything
        narrowest = min((bounds for bounds, _ in asked), key=lambda each: each.span)
        least = reduce(or_, needed or [narrowest]) | self.own(value)
        return least if everything.span > _MAX_COARSENING * least.span else everything

    def _is_borrowed(self, value: Value) -> bool:
        """Whether its range is far wider than it needs, for a reader's sake. What it is cut from must not suffer."""
        return (
            value not in self._held
            and all(is_optional for _, is_optional in self._asked.get(value, ()))
            and (self.range(value).span > _MAX_COARSENING * self.own(value).span)
        )

    def __getitem__(self, value: Value) -> Format:
        return self._pinned.get(value) or Format.covering(self.range(value), self.dtype(value))

    def of_constant(self, value: Value, dtype: torch.dtype) -> Format:
        """One that the model has quantized keeps its step, if that fits."""
        bounds, limits = self.own(value), torch.iinfo(dtype)
        if value.quant and not value.quant.axes and (step := value.quant.scale * value.quant.scales[0]):
            low, high = round(min(bounds.low, 0) / step), round(max(bounds.high, 0) / step)
            zero_point = limits.min - low if dtype == torch.int8 else 0
            if limits.min <= low + zero_point and high + zero_point <= limits.max:
                return Format(dtype, Quant(step, zero_point))
        return Format.covering(bounds, dtype)

    def narrow(self, value: Value) -> Format:
        """For a reader that takes only 8 bits."""
        return Format.covering(self.own(value, torch.int8), torch.int8)

    def _ask(self, value: Value, bounds: Range, is_optional: bool = False) -> None:
        self._asked.setdefault(value, []).append((bounds, is_optional))

    def _visit(self, node: Node) -> None:
        inputs = [value for value in node.inputs if is_float(value) and value.data is None]
        factor, result = positive_factor(node) or 1.0, node.outputs[0]
        for value in inputs:
            if node.op == "to_integer":
                self._pinned[value] = Format(result.dtype, node.attrs.quant).signed
                self._ask(value, self._pinned[value].range)
            elif passes_through(node) or node.op in SHARE_SCALE:
                is_optional = node.op in SHARE_SCALE or self._is_borrowed(result)
                self._ask(value, Range(*(end / factor for end in self.range(result))), is_optional)
                if result in self._pinned and factor == 1 and len(self._asked[value]) == 1:
                    self._pinned[value] = self._pinned[result]
            elif node.op == "function":
                self._ask(value, _unsaturated(node, self.own(value), self[result]))
            elif node.op in COMPARISONS or node.op == "argmax":
                self._ask(value, reduce(or_, (self.observers[each].seen for each in inputs)))
            else:
                self._ask(value, self.own(value))
            if len(self._asked[value]) > 1 and node.op != "to_integer":
                self._pinned.pop(value, None)
