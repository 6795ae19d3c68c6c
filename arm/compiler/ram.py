"""How much RAM a program needs, and what takes it."""

from arm.compiler.backends.ethos_u.tiling import live_at_peak
from arm.formats.needs import ARENA_ALIGNMENT, Needs
from arm.ir.graph import Origin, Value, dtype_name
from arm.ir.program import Program

_TENSORS_NAMED = 5


def room_for_scratch(needed: Needs, limit: int) -> int:
    """What the limit leaves for the delegates' inner tensors, less what aligning them may add."""
    return max(0, limit - needed.weights_in_ram_bytes - needed.arena_bytes + needed.scratch_bytes - ARENA_ALIGNMENT)


def _described(value: Value, size: int) -> str:
    origin = value.node.origin if value.node else Origin()
    maker = " ".join(filter(None, (origin.module, origin.op, origin.source and f"at {origin.source}")))
    shape = "x".join(map(str, value.shape))
    return f"  {size:>11,} bytes  {shape} {dtype_name(value.dtype)}  {maker or 'an input'}"


def over_limit(program: Program, needed: Needs, limit: int) -> str:
    graph, largest = program.union(), max(program.delegates(), key=lambda made: made.ram_bytes, default=None)
    edges = {v: v.nbytes for node in graph.nodes for v in (*node.inputs, *node.outputs) if v.data is None}
    inner = live_at_peak(largest.graph) if largest and largest.graph else {}
    lines = [f"The smallest form found needs {needed.total_ram_bytes:,} bytes of RAM, over the limit of {limit:,}."]
    if needed.weights_in_ram_bytes:
        lines.append(
            f"Of those, {needed.weights_in_ram_bytes:,} are its weights and commands, which the memory mode puts in "
            "SRAM. A --memory_mode such as Shared_Sram leaves them outside."
        )
    for title, sizes in (("The tensors at the delegate's peak:", inner), ("The largest outside delegates:", edges)):
        ranked = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_TENSORS_NAMED]
        lines += [title] * bool(ranked) + [_described(value, sizes[value]) for value in ranked]
    if any(value.dtype.is_floating_point for value in (*graph.inputs, *graph.outputs)):
        lines.append("With --io int8 the float inputs and outputs would take no RAM.")
    return "\n".join(lines)
