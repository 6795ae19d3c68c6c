"""Carries out each transpose in the fewest and cheapest steps that the NPU has.

The NPU swaps two of three axes in one operation; Vela makes a dozen of anything more. A convolution in front does
some of the work for nothing: it can make its channels in any order, and write groups of them to different places.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations, pairwise, permutations

import torch

from arm.compiler.backends.ethos_u.costs import MAX_COPIES, swap_cycles
from arm.compiler.backends.ethos_u.editor import MAX_SIDE
from arm.compiler.passes.splits import convolution_behind, wastes_lanes
from arm.compiler.passes.tiles import picked
from arm.ir.builder import Builder, unreshaped
from arm.ir.graph import Graph, Node, Value
from arm.ir.passes import rebuild, sole_readers

Order = tuple[int, ...]
Swap = tuple[int, int, int]  # Axes [i, j) change places with axes [j, k).
_MAX_PLANNED_RANK = 6


def _blocks(sizes: Sequence[int], order: Order, swap: Swap) -> list[int]:
    cuts = (0, *swap, len(order))
    return [math.prod(sizes[axis] for axis in order[start:stop]) for start, stop in pairwise(cuts)]


def _swapped(order: Order, swap: Swap) -> Order:
    i, j, k = swap
    return order[:i] + order[j:k] + order[i:j] + order[k:]


def _plan(sizes: Sequence[int], starts: dict[Order, float], goal: Order) -> tuple[Order, list[Swap]]:
    """The cheapest way to `goal` from any of the `starts`, which have costs of their own."""
    swaps = list(combinations(range(len(goal) + 1), 3))
    heap = sorted((cost, order, order, list[Swap]()) for order, cost in starts.items())
    seen = set()
    while True:
        cost, order, start, steps = heapq.heappop(heap)
        if order == goal:
            return start, steps
        if order not in seen:
            seen.add(order)
            for swap in swaps:
                if (after := _swapped(order, swap)) not in seen:
                    total = cost + swap_cycles(*_blocks(sizes, order, swap))
                    heapq.heappush(heap, (total, after, start, [*steps, swap]))


def _swap(b: Builder, x: Value, outer: int, first: int, second: int, inner: int) -> Value:
    if inner == 1 and b.target.family == "u85" and (size := max(first, second)) > MAX_SIDE:
        # In one piece it is hundreds of times slower. Small pieces keep the copies in between small.
        x, axis = b.reshape(x, (1, outer, first, second)), 2 if first > second else 3
        step = min(MAX_SIDE, max(MAX_SIDE // 4, -(-size // MAX_COPIES)))
        pieces = (b.slice(x, axis, at, min(size, at + step)) for at in range(0, size, step))
        return b.concat([b.transpose(piece, (0, 1, 3, 2)) for piece in pieces], 5 - axis)
    if inner == 1:
        return b.transpose(b.reshape(x, (1, outer, first, second)), (0, 1, 3, 2))
    if outer == 1 and b.target.family != "u85":
        return b.transpose(b.reshape(x, (1, first, second, inner)), (0, 2, 1, 3))
    if outer > 1 and second <= min(first, MAX_COPIES):
        return _channels_to(b, b.reshape(x, (1, outer, first, second * inner)), second, 2)
    if outer > 1 and first <= MAX_COPIES:
        rows = b.reshape(x, (1, outer, first * second, inner))
        return b.concat([b.slice(rows, 2, at, at + second) for at in range(0, first * second, second)], 3)
    # Two swaps with the channels. On a U85 each rides on an elementwise operation, which is faster than one copy.
    return _swap(b, _swap(b, x, outer, first, second * inner, 1), outer * second, inner, first, 1)


def _channels_to(b: Builder, x: Value, groups: int, axis: int) -> Value:
    """Equal groups of channels, one after another along `axis`."""
    width = x.shape[3] // groups
    return b.concat([b.slice(x, 3, at, at + width) for at in range(0, x.shape[3], width)], axis)


def _free_starts(sizes: Sequence[int], made: Sequence[int], lanes: int) -> Iterator[tuple[Order, Order, int]]:
    """What a convolution with a result of shape `made` can give: the order, that of its channels, and where the first
    of those goes (axis 1 or 2; 3 is nowhere)."""
    tails = [math.prod(sizes[at:]) for at in range(len(sizes))]
    if made[0] == 1 and made[3] in tails:
        split = tails.index(made[3])
        for channels in permutations(range(split, len(sizes))):
            order = (*range(split), *channels)
            yield order, channels, 3
            groups = sizes[channels[0]]
            may_split = groups <= MAX_COPIES and not wastes_lanes([made[3] // groups] * groups, lanes)
            for axis in (1, 2) if may_split else ():
                if (tail := math.prod(made[axis:])) in tails[:split]:
                    yield _swapped(order, (tails.index(tail), split, split + 1)), channels, axis


def _with_channels(b: Builder, chain: Sequence[Node], x: Value, order: torch.Tensor) -> Value:
    conv, *functions = chain
    (x,) = b.copy(conv, [x, *(picked(constant, 0, order) for constant in conv.inputs[1:])])
    for node in functions:
        (x,) = b.copy(node, [x, *node.inputs[1:]])
    return x


def _on_own_axes(sizes: Sequence[int], perms: Order, made: Sequence[int]) -> list[int] | None:
    """The same transpose in terms of the height, width and channels of `made`, if it cuts none of them."""
    ends, made_ends = (list(accumulate(shape, lambda a, b: a * b)) for shape in (sizes, made))
    if made[0] != 1 or not set(ends) <= set(made_ends):
        return None
    owner = [next(axis for axis, end in enumerate(ends) if made_end <= end) for made_end in made_ends]
    return [0, *sorted(range(1, 4), key=lambda axis: perms.index(owner[axis]))]


def plan_transposes(graph: Graph, b: Builder) -> Graph:
    sole, new = sole_readers(graph), dict[Value, Value]()

    def rewrite(b: Builder, node: Node, *inputs: Value) -> Value | None:
        if node.op != "transpose" or node.output.rank > _MAX_PLANNED_RANK:
            return None
        (x,), source, goal = inputs, node.inputs[0], node.attrs.perms
        sizes, is_sole = source.shape, source in sole
        source = unreshaped(source)
        chain = convolution_behind(source, sole) if is_sole and source in sole else None
        fuses = b.target.family == "u85" and source.rank == 4 and source.node is not None
        if fuses and (perms := _on_own_axes(sizes, goal, source.shape)):
            return b.reshape(b.transpose(new[source], perms), node.output.shape)

        starts = _free_starts(sizes, source.shape, b.target.lanes) if chain else ()
        free = {order: (channels, axis) for order, channels, axis in starts}
        unchanged = tuple(range(len(sizes)))
        order, swaps = _plan(sizes, dict.fromkeys(free, 1.0) | {unchanged: 0.0}, goal)
        if chain and order != unchanged:
            channels, axis = free[order]
            numbers = torch.arange(source.shape[3]).view(sizes[-len(channels) :])
            picks = numbers.permute([axis - min(channels) for axis in channels]).flatten()
            b.origin = chain[0].origin
            x = _with_channels(b, chain, new.get(chain[0].inputs[0], chain[0].inputs[0]), picks)
            b.origin = node.origin
            x = x if axis == 3 else _channels_to(b, x, sizes[channels[0]], axis)
        for swap in swaps:
            x, order = _swap(b, x, *_blocks(sizes, order, swap)), _swapped(order, swap)
        return b.reshape(x, node.output.shape)

    return rebuild(graph, b, rewrite, new)
