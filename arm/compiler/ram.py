"""How much RAM a program needs, and what takes it."""

from dataclasses import dataclass

from arm.base.options import Options
from arm.compiler.backends.ethos_u.tiling import live_at_peak
from arm.formats.needs import ARENA_ALIGNMENT, needs
from arm.formats.pte_writer import write_pte
from arm.ir.graph import Graph, Value
from arm.ir.program import Program

_TENSORS_NAMED = 5


@dataclass(frozen=True)
class RamNeeds:
    total: int
    scratch: int  # The part that delegates use for their inner tensors, less what aligning it may add.


def ram_needs(program: Program, options: Options) -> RamNeeds:
    needed = needs(write_pte(program, options).data)
    fast = needed.fast_scratch_bytes
    return RamNeeds(needed.arena_bytes + fast, needed.scratch_bytes + fast - ARENA_ALIGNMENT)


def _described(value: Value, size: int) -> str:
    origin = value.node and value.node.origin
    maker = (
        " ".join(filter(None, (origin.module, origin.op, origin.source and f"at {origin.source}"))) if origin else ""
    )
    shape = "x".join(map(str, value.shape))
    return f"  {size:>11,} bytes  {shape} {str(value.dtype).removeprefix('torch.')}  {maker or 'an input'}"


def over_limit(graph: Graph, needed: RamNeeds, limit: int) -> str:
    edges = {
        value: value.nbytes for node in graph.nodes for value in (*node.inputs, *node.outputs) if value.data is None
    }
    delegates = [node.attrs["delegate"] for node in graph.nodes if node.op == "delegate"]
    largest = max(delegates, key=lambda made: made.scratch_bytes + made.fast_scratch_bytes, default=None)
    inner = live_at_peak(largest.graph) if largest and largest.graph else {}
    lines = [f"It needs at least {needed.total:,} bytes of RAM, over the limit of {limit:,}."]
    for title, sizes in (("The tensors at the delegate's peak:", inner), ("The largest outside delegates:", edges)):
        ranked = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_TENSORS_NAMED]
        lines += [title] * bool(ranked) + [_described(value, sizes[value]) for value in ranked]
    if any(value.dtype.is_floating_point for value in (*graph.inputs, *graph.outputs)):
        lines.append("With --io int8 the float inputs and outputs would take no RAM.")
    return "\n".join(lines)
