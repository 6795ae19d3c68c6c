"""The last resort of `auto`: leaves in float, on the CPU, what int16 does not serve."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor

from arm.base.options import DEFAULT_MIN_SQNR_DB, Options
from arm.compiler.quantization.quantize import MARGIN_DB
from arm.compiler.quantization.quantized import Quantized
from arm.compiler.samples.selection import MIN_CHECKED, products, spread
from arm.ir.graph import Node, Origin, Value
from arm.ir.operators import COMPARISONS
from arm.ir.sqnr import EXACT_DB
from arm.ir.strict_sqnr import StrictSqnr

_MAX_STEPS = 3  # Of each kind.
_MAX_NODES = 16  # In one step.
_MAX_FLOAT_PRODUCTS = 4_000_000  # Tens of milliseconds on a Cortex-M55.
_SHARE_FOR_TIES = 0.1  # Of the model's multiplications: a router's gate is worth it, and a detector's head is not.


class Attempt(Protocol):
    @property
    def quantized(self) -> Quantized | None: ...


A = TypeVar("A", bound=Attempt)


def with_float_steps(first: A, options: Options, retry: Callable[[A, set[Origin]], A | None]) -> A:
    """`retry` compiles again with more operators on the CPU. If no attempt is good enough, the result is `first`."""
    quantized, floor = first.quantized, options.floor_db
    if not quantized or not quantized.is_auto or options.cpu_fallback == "error":
        return first
    costs = products(quantized.source)
    is_small = sum(costs.values()) <= _MAX_FLOAT_PRODUCTS
    goal = floor + MARGIN_DB * (is_small and options.min_sqnr is None)  # Each attempt is a whole compile.
    if quantized.figure.decibels >= goal:
        return first
    but_for_ties = quantized.figure_but_for_ties.decibels
    if but_for_ties >= floor and not is_small:
        return first
    # Layers with weights go only to put a wrong program right, never to reach a higher figure that was asked for.
    is_wrong = but_for_ties < min(goal, DEFAULT_MIN_SQNR_DB + MARGIN_DB)
    has_ties = but_for_ties >= goal
    allowance = _MAX_FLOAT_PRODUCTS if is_wrong else _SHARE_FOR_TIES * sum(costs.values()) * has_ties
    tried: list[tuple[set[Origin], A]] = []
    for most in dict.fromkeys((0, allowance)):
        attempt, moved = first, set[Origin]()
        for _ in range(_MAX_STEPS):
            left = most - sum(costs.get(origin.index, 0) for origin in moved)
            moved = moved | (step := _fragile_step(_of(attempt), costs, left))
            next_one = next((each for origins, each in tried if origins == moved), None) or retry(attempt, step)
            if next_one is None or not step:
                break
            tried.append((moved, attempt := next_one))
            if _of(attempt).figure.decibels >= goal or (is_wrong and _of(attempt).figure_but_for_ties.decibels >= goal):
                return attempt
    for attempt in (first, *(each for _, each in tried)):
        if _of(attempt).figure_but_for_ties.decibels >= floor:
            return attempt
    whole = retry(first, {node.origin for node in quantized.source.union().nodes}) if is_wrong and is_small else None
    return whole if whole and _of(whole).figure_but_for_ties.decibels >= floor else first


def _of(attempt: Attempt) -> Quantized:
    assert attempt.quantized
    return attempt.quantized


def _fragile_step(quantized: Quantized, costs: dict[int, int], allowance: float) -> set[Origin]:
    """The operator that loses most, with what leads to it from the last convolutions and matrix products.

    It may be one of those if `allowance` covers its multiplications.
    """
    graph = quantized.source.union()

    def measure(value: Value, expected: list[Tensor], actual: list[Tensor]) -> float:
        total = StrictSqnr(by_channel=value in graph.outputs)
        for pair in zip(expected, actual):
            total.add(*pair)
        return total.worst.decibels

    errors = quantized.layer_errors(spread(quantized.checked, 2 * MIN_CHECKED, bool(quantized.source.states)), measure)
    nodes = [node for node in graph.nodes if node.op != "call" and costs.get(node.origin.index, 0) <= allowance]
    light = {node for node in nodes if node.origin.index not in costs}

    def loss(node: Node) -> float:
        before = [errors.get(value.node.origin, EXACT_DB) for value in node.inputs if value.node]
        return min([60.0, *before]) - errors.get(node.origin, 0.0 if node.op in COMPARISONS else EXACT_DB)

    step = [max(nodes, key=loss)] if nodes else []
    for node in step:
        earlier = (value.node for value in node.inputs if value.node in light and value.node not in step)
        step += [each for each in earlier if each and len(step) < _MAX_NODES]
    return {node.origin for node in step}
