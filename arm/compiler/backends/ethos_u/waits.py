"""Adds the waits that Vela leaves out between a DMA and the commands that run beside it.

Vela finds the end of what an operation touches at a coordinate whose batch index is one too high, modulo the batch.
For the second of two items that is the item's own start, so the operation seems to touch nothing. It also counts only
one byte for each of a gather's or a scatter's indices.
"""

from collections import deque
from itertools import accumulate

from arm.compiler.backends.ethos_u.commands import (
    BRANCH,
    CONV,
    DMA,
    DMA_WAIT,
    KERNEL_WAIT,
    RESIZE,
    WIDE,
    Command,
    Registers,
    Stream,
)

_KERNEL_QUEUE, _DMA_QUEUES = 2, (1, 2, 4)  # The commands that can be running, on a U55, a U65 and a U85.
_Touched = list[tuple[int, int, int, bool]]  # A region, a start, an end, and whether it is written.


def with_missing_waits(data: bytes) -> bytes:
    """The driver's payload, unchanged if no wait is missing."""
    stream, registers, in_chain = Stream(data), Registers(), False
    running: dict[int, deque[_Touched]] = {
        KERNEL_WAIT: deque(maxlen=_KERNEL_QUEUE),
        DMA_WAIT: deque(maxlen=_DMA_QUEUES[stream.product]),
    }

    def wait(code: int, left: int) -> Command:
        while len(running[code]) > left:
            running[code].popleft()
        return code, left

    added: dict[int, list[Command]] = {}
    for at, (code, parameter) in enumerate(stream.commands):
        if code in running:
            wait(code, parameter)
        elif code == DMA or CONV <= code <= RESIZE:
            accesses = stream.accesses(code, parameter, registers)
            touched = [(region, registers[base], registers[base] + size, w) for region, base, size, w in accesses]
            for kind in (DMA_WAIT, KERNEL_WAIT) if code == DMA else (DMA_WAIT,):
                if clashes := [age for age, other in enumerate(reversed(running[kind])) if _clash(touched, other)]:
                    added.setdefault(at, []).append(wait(kind, clashes[0]))
            if in_chain:  # A chain is one entry of the queue.
                running[KERNEL_WAIT][-1] += touched
            else:
                running[DMA_WAIT if code == DMA else KERNEL_WAIT].append(touched)
            in_chain = code != DMA and stream.continues_chain(registers)
        else:
            registers[code] = parameter
    return stream.encoded(_inserted(stream.commands, added)) if added else data


def _clash(ours: _Touched, theirs: _Touched) -> bool:
    return any(a[0] == b[0] and a[1] < b[2] and b[1] < a[2] and (a[3] or b[3]) for a in ours for b in theirs)


def _inserted(commands: list[Command], added: dict[int, list[Command]]) -> list[Command]:
    """A branch goes to a byte offset, in the low half of its parameter."""
    offsets = accumulate((8 if code & WIDE else 4 for code, _ in commands), initial=0)
    moves = dict(zip(offsets, accumulate((4 * len(added.get(at, ())) for at in range(len(commands))), initial=0)))
    result: list[Command] = []
    for at, (code, parameter) in enumerate(commands):
        move = moves[parameter & 0xFFFF_FFFF] if code == BRANCH else 0
        result += [*added.get(at, ()), (code, parameter + move)]
    return result
