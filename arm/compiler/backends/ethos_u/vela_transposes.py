"""The cheapest way to permute axes with the three-dimensional swaps that an Ethos-U has.

Vela's own way takes up to eleven steps, some of them a few bytes wide.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Iterator

from arm.ir.graph import Shape

SWAP_OUTER, SWAP_INNER, SWAP_ENDS = (1, 0, 2), (0, 2, 1), (2, 1, 0)
Step = tuple[Shape, tuple[int, ...]]  # Reshape to this, then transpose by that.
_MAX_AXIS = 1 << 16
_OVERHEAD = 0.01  # So that the fewest steps win a tie.


@functools.cache
def plan_transpose(shape: Shape, perms: tuple[int, ...], on_u55: bool) -> tuple[Step, ...] | None:
    """A shortest path through the orders of the axes. None if the axes are too long for any."""
    goal = tuple(axis for axis in perms if shape[axis] > 1)
    queue: list[tuple[float, tuple[int, ...], tuple[Step, ...]]] = [(0.0, tuple(sorted(goal)), ())]
    done = set()
    while queue:
        cost, order, steps = heapq.heappop(queue)
        if order == goal:
            return steps
        if order not in done:
            done.add(order)
            for step, reached in _swaps(shape, order):
                if reached not in done and max(step[0]) <= _MAX_AXIS:
                    heapq.heappush(queue, (cost + _cost(*step, on_u55) + _OVERHEAD, reached, (*steps, step)))
    return None


def _swaps(shape: Shape, order: tuple[int, ...]) -> Iterator[tuple[Step, tuple[int, ...]]]:
    for first, second in itertools.combinations(range(len(order)), 2):
        groups = order[:first], order[first:second], order[second:]
        sizes = tuple(math.prod(shape[axis] for axis in group) for group in groups)
        for swap in (SWAP_INNER, SWAP_OUTER, SWAP_ENDS) if first else (SWAP_INNER,):
            yield (sizes, swap), tuple(axis for index in swap for axis in groups[index])


def _cost(sizes: Shape, swap: tuple[int, ...], on_u55: bool) -> float:
    """Cycles for each element, roughly as Vela estimates them for int8. Short rows waste the rest of a burst."""
    if on_u55:
        return 0.375 if sizes[2] >= 8 else 1.0
    if swap == SWAP_INNER:  # On the back of an elementwise operation.
        return 0.25
    return 0.55 * max(1.0, 16 / sizes[swap[2]])
