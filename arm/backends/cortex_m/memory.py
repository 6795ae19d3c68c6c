"""Places buffers in the scratch area. A layer's output may lie over the part of its input that it has already read."""

import random
from dataclasses import dataclass, field

from arm.backends.cortex_m.payload import ALIGNMENT, aligned

_PLACEMENTS = 4000  # How many buffers the search may place in all, which keeps it to some tens of milliseconds.


@dataclass(eq=False)
class Buffer:
    size: int
    first: int  # The layers between which it is in use.
    last: int
    leads: dict["Buffer", int] = field(default_factory=dict)  # It may overlap these if it starts so far before them.
    offset: int = 0


def plan(buffers: list[Buffer]) -> int:
    """Sets the offsets, and returns the size of the area."""
    # For each buffer and each neighbour, the open range of distances from the neighbour at which they would clash.
    clashes: dict[Buffer, list[tuple[Buffer, int, int]]] = {buffer: [] for buffer in buffers}
    alive: list[Buffer] = []
    for new in sorted(buffers, key=lambda buffer: buffer.first):
        alive = [old for old in alive if old.last >= new.first]
        for old in alive:
            low, high = -min(new.leads.get(old, new.size), new.size), old.size
            clashes[new].append((old, low, high))
            clashes[old].append((new, -high, -low))
        alive.append(new)

    orders = [sorted(buffers, key=key) for key in (lambda buffer: -buffer.size, lambda buffer: -buffer.first)]
    order, offsets = min(((order, _place(order, clashes)) for order in orders), key=lambda pair: _size(pair[1]))
    chance = random.Random(0)
    for _ in range(min(_PLACEMENTS // (len(buffers) + 1), len(buffers) ** 2)):
        # The buffer on top, or one that it may be resting on, gets an earlier choice.
        moved = max(order, key=lambda buffer: offsets[buffer] + buffer.size)
        while clashes[moved] and chance.random() < 0.5:
            moved = chance.choice(clashes[moved])[0]
        trial = [buffer for buffer in order if buffer is not moved]
        trial.insert(chance.randrange(len(order)), moved)
        if _size(placed := _place(trial, clashes)) <= _size(offsets):
            order, offsets = trial, placed
    for buffer, offset in offsets.items():
        buffer.offset = offset
    return _size(offsets)


def _place(order: list[Buffer], clashes: dict[Buffer, list[tuple[Buffer, int, int]]]) -> dict[Buffer, int]:
    """Each as low as it can go."""
    offsets: dict[Buffer, int] = {}
    for buffer in order:
        offset = 0
        ranges = (
            (offsets[other] + low, offsets[other] + high) for other, low, high in clashes[buffer] if other in offsets
        )
        for low, high in sorted(ranges):
            if low < offset < high:
                offset = aligned(high, ALIGNMENT)
        offsets[buffer] = offset
    return offsets


def _size(offsets: dict[Buffer, int]) -> int:
    return max((offset + buffer.size for buffer, offset in offsets.items()), default=0)
