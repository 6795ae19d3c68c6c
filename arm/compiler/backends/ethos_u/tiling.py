"""Lowers the peak RAM of an integer graph by making its largest tensors a tile at a time.

Tiles of channels cost almost nothing. Tiles of rows work through any window, but compute the rows that overlap
twice and fetch the weights for each tile. A tensor with several readers is computed again for each. The integers
that come out are the same in every case.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

import torch

from arm.base.target import Target
from arm.compiler.backends.ethos_u.costs import graph_cycles
from arm.compiler.passes.tiles import CHANNELS, ROWS, Tiles, makes_tiles, reads_tiles
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Origin, Value
from arm.ir.passes import sole_readers
from arm.ir.program import Delegate

_BRICK = 16  # The NPU stores channels this many at a time.
_SIZES_TRIED = 6
_MOST_ESTIMATES = 2
_MOST_UNMADE = 150  # Through more nodes than this, the overlap outgrows the tiles.
_WORTHWHILE_BYTES = 16 << 10  # Nobody trades cycles for less.
_FREE_SHARE = 0.01  # Of the work, which may go into saving RAM that nobody asked to save.


def _fused(graph: Graph) -> set[Value]:
    """The values that exist only inside an operation of the NPU."""
    return {
        value
        for value, reader in sole_readers(graph).items()
        if value.node is not None
        and value.node.op not in ("reshape", "transpose", "slice", "concat", "pad", "tile", "while_loop")
        and (reader.op in ("rescale", "table", "clamp") or (value.node.op == "rescale" and value.dtype == torch.int32))
    }


def _stored_bytes(value: Value) -> int:
    depth = value.shape[-1]
    is_bricked = value.rank == 4 and value.node is not None and value.node.op not in ("transpose", "reshape", "concat")
    return value.nbytes // depth * (-(-depth // _BRICK) * _BRICK if is_bricked else depth)


def live_at_peak(graph: Graph) -> dict[Value, int]:
    """The tensors in RAM when most is in use, with their sizes."""
    fused, sole = _fused(graph), sole_readers(graph)
    home: dict[Value, Value] = {}  # Views, and the parts of a concatenation that are written in place.
    for node in graph.nodes:
        if node.op in ("slice", "reshape") and node.inputs[0].data is None:
            home[node.output] = home.get(node.inputs[0], node.inputs[0])
        elif node.op == "concat":
            home |= {v: node.output for v in node.inputs if v in sole and v.node and v not in home}
    spans = {value: [0, 0] for value in graph.inputs}
    waiting: dict[Value, list[Value]] = {}  # What a fused value was made from is read when its operation ends.
    for at, node in enumerate(graph.nodes):
        read = [each for value in node.inputs if value.data is None for each in waiting.get(value, [value])]
        if node.outputs[0] in fused:
            waiting[node.output] = read
            continue
        for value in (*read, *node.outputs):
            while value in home:
                value = home[value]
            spans.setdefault(value, [at, at])[1] = at
    changes = [0] * (len(graph.nodes) + 2)
    for value, span in spans.items():
        span[1] = len(graph.nodes) if value in graph.outputs else span[1]
        changes[span[0]] += _stored_bytes(value)
        changes[span[1] + 1] -= _stored_bytes(value)
    in_use = list(accumulate(changes))
    peak = in_use.index(max(in_use))
    return {value: _stored_bytes(value) for value, (first, last) in spans.items() if first <= peak <= last}


def _unmade(graph: Graph, axis: int, at_least: int) -> tuple[set[Value], set[Node]]:
    """The values that will exist only in tiles, and the nodes whose results are put together from them."""
    users, fused, outputs = graph.users(), _fused(graph), set(graph.outputs)
    able = {node for node in graph.nodes if makes_tiles(node, axis)}
    unmade: set[Value] = set()
    for node in reversed(graph.nodes):
        value = node.outputs[0]
        readers = users.get(value, [])
        if node in able and value not in outputs and all(reads_tiles(reader, axis) for reader in readers):
            is_large = value not in fused and _stored_bytes(value) >= at_least
            if is_large or (value in fused and readers[0].output in unmade):
                unmade.add(value)
    ends: set[Node] = set()
    for node in graph.nodes:
        if node.outputs[0] not in unmade and not unmade.isdisjoint(node.inputs):
            if node.output in fused and reads_tiles(users[node.output][0], axis):
                unmade.add(node.output)
            else:
                ends.add(node)
    # An operand that is cast to int32 on its way into such an operation goes with it, or the two would not fuse.
    for node in reversed(graph.nodes):
        if node in ends or node.outputs[0] in unmade:
            unmade.update(v for v in node.inputs if v in fused and v.node in able and v.dtype == torch.int32)
    return unmade, ends


def _in_tiles(graph: Graph, target: Target, axis: int, unmade: set[Value], ends: set[Node], count: int) -> Graph:
    b, new = Builder(target), dict[Value, Value]()
    for node in graph.nodes:
        b.origin = node.origin
        if node in ends:
            size, unit = node.output.shape[axis], _BRICK if axis == CHANNELS else 1
            cuts = sorted({min(size, -(-size * i // count // unit) * unit) for i in range(count)} | {size})
            parts = [Tiles(b, new, unmade, axis).compute(node, *span) for span in pairwise(cuts)]
            new[node.output] = b.concat(parts, axis)
        elif node.outputs[0] not in unmade:
            b.append(node.over(*(new.get(value, value) for value in node.inputs)))
            new.update(zip(node.outputs, b.nodes[-1].outputs))
    return b.graph(graph.inputs, [new.get(value, value) for value in graph.outputs])


@dataclass(frozen=True)
class Tiling:
    graph: Graph
    peak: int
    work: float
    origins: frozenset[Origin]  # Of the nodes that changed, and of those that read what they make.

    @classmethod
    def of(cls, graph: Graph, target: Target, origins: frozenset[Origin] = frozenset()) -> "Tiling":
        return cls(graph, sum(live_at_peak(graph).values()), graph_cycles(graph, _fused(graph), target), origins)


def _tilings(start: Tiling, target: Target, counts: tuple[int, ...], most_work: float) -> Iterator[Tiling]:
    graph, fused = start.graph, _fused(start.graph)
    sizes = {_stored_bytes(node.outputs[0]) for node in graph.nodes if node.outputs[0] not in fused}
    largest = sorted((size for size in sizes if size * 4 * max(counts) > start.peak), reverse=True)[:_SIZES_TRIED]
    tried = set()
    for axis, at_least in product((CHANNELS, ROWS), largest):
        unmade, ends = _unmade(graph, axis, at_least)
        if ends and len(unmade) <= _MOST_UNMADE and (key := (axis, frozenset(unmade))) not in tried:
            tried.add(key)
            made = unmade | {node.output for node in ends}
            origins = frozenset(n.origin for n in graph.nodes if not made.isdisjoint((*n.inputs, *n.outputs)))
            for count in counts:
                tiling = Tiling.of(_in_tiles(graph, target, axis, unmade, ends, count), target, origins)
                if tiling.work > most_work or tiling.peak >= start.peak:
                    break
                yield tiling


def with_free_savings(graph: Graph, target: Target, estimate: Callable[[Graph], Delegate]) -> Graph:
    """As little RAM as next to no cycles buy. Our own model proposes, and Vela's estimate of that stretch decides."""
    best = Tiling.of(graph, target)
    budget = best.work * _FREE_SHARE
    while best.peak > 2 * _WORTHWHILE_BYTES:
        saving = max(_WORTHWHILE_BYTES, best.peak // 10)
        found = [t for t in _tilings(best, target, (2, 4, 8), best.work + budget) if t.peak <= best.peak - saving]
        # RAM counts in steps of 5%, so that of two that save about the same, the one with less work comes first.
        ranked = sorted(found, key=lambda t: (20 * t.peak // best.peak, t.work))
        cheapest = sorted(ranked[_MOST_ESTIMATES:], key=lambda t: t.work)
        for tiling in (*ranked[:_MOST_ESTIMATES], *cheapest[:1]):
            before, after = (estimate(_stretch(each.graph, tiling.origins)) for each in (best, tiling))
            added = (after.cycles or 0) - (before.cycles or 0)
            if added <= budget and after.scratch_bytes <= before.scratch_bytes - saving / 2:
                best, budget = tiling, budget - added
                break
        else:
            break
    return best.graph


def _stretch(graph: Graph, origins: frozenset[Origin]) -> Graph:
    return graph.part([node for node in graph.nodes if node.origin in origins])


def ever_smaller(graph: Graph, target: Target) -> list[Tiling]:
    """The trade-offs between RAM and cycles: each needs less RAM and more work than the one before."""
    start = Tiling.of(graph, target)
    front = [start]
    for tiling in sorted(_tilings(start, target, (2, 4, 8, 16, 32), 4 * start.work), key=lambda t: t.work):
        if tiling.peak < 0.97 * front[-1].peak:
            front.append(tiling)
    return front[1:]
