"""Places buffers in the scratch area. A layer's output may lie over the part of its input that it has already read."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from arm.formats.cortex_m_payload import ALIGNMENT
from arm.formats.layout import aligned

_PLACEMENTS = 12000  # How many buffers the search may place in all, which keeps it to some tens of milliseconds.


@dataclass(eq=False)
class Buffer:
    size: int
    first: int  # The layers between which it is in use.
    last: int
    leads: dict["Buffer", int] = field(default_factory=dict)  # It may overlap these if it starts so far before them.
    offset: int = 0


# For each buffer and each neighbour, the open range of distances from the neighbour at which they would clash.
Clashes = dict[Buffer, list[tuple[Buffer, int, int]]]
# The largest first; or from the last layer back, so that each input can settle just above its output.
_ORDERS: tuple[Callable[[Buffer], tuple[int, ...]], ...] = (
    lambda buffer: (-buffer.size, -buffer.first),
    lambda buffer: (buffer.first == buffer.last, -buffer.first),
)


def plan(buffers: list[Buffer]) -> int:
    """Sets the offsets, and returns the size of the area."""
    clashes: Clashes = {buffer: [] for buffer in buffers}
    alive: list[Buffer] = []
    for new in sorted(buffers, key=lambda buffer: buffer.first):
        alive = [old for old in alive if old.last >= new.first]
        for old in alive:
            low, high = -min(new.leads.get(old, new.size), new.size), old.size
            clashes[new].append((old, low, high))
            clashes[old].append((new, -high, -low))
        alive.append(new)

    tries = min(_PLACEMENTS // (len(buffers) + 1), 2 * len(buffers) ** 2) // len(_ORDERS)
    offsets = min((_search(sorted(buffers, key=key), clashes, tries) for key in _ORDERS), key=_size)
    for buffer, offset in offsets.items():
        buffer.offset = offset
    return _size(offsets)


def _search(order: list[Buffer], clashes: Clashes, tries: int) -> dict[Buffer, int]:
    offsets, chance = _place(order, clashes), random.Random(0)
    for _ in range(tries):
        # The buffer on top, or one that it may be resting on, gets another chance to choose its place.
        moved = max(order, key=lambda buffer: offsets[buffer] + buffer.size)
        while clashes[moved] and chance.random() < 0.5:
            moved = chance.choice(clashes[moved])[0]
        trial = [buffer for buffer in order if buffer is not moved]
        trial.insert(chance.randrange(len(order)), moved)
        if _size(placed := _place(trial, clashes)) <= _size(offsets):
            order, offsets = trial, placed
    return offsets


def _place(order: list[Buffer], clashes: Clashes) -> dict[Buffer, int]:
    """Each as low as it can go."""
    offsets: dict[Buffer, int] = {}
    for buffer in order:
        offset = 0
        ranges = [(offsets[near] + low, offsets[near] + high) for near, low, high in clashes[buffer] if near in offsets]
        for low, high in sorted(ranges):
            if low < offset < high:
                offset = aligned(high, ALIGNMENT)
        offsets[buffer] = offset
    return offsets


def _size(offsets: dict[Buffer, int]) -> int:
    return max((offset + buffer.size for buffer, offset in offsets.items()), default=0)
