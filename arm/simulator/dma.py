"""The DMA engine. On a U85 it also copies rows and planes, and gathers or scatters rows by index."""

import numpy as np

from arm.simulator.commands import TABLES_BYTES
from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array, Strided
from arm.simulator.operation import State

_INTERNAL, _INDEXED = 8, 11  # Bits of the region registers.
_INT32 = np.dtype("<i4")


def transfer(state: State) -> None:
    registers, memory = state.registers, state.memory
    dimensions, length = registers.bits("DMA0_SRC_REGION", 9, 2) + 1, registers["DMA0_LEN"]
    gathers, scatters = registers.bits("DMA0_SRC_REGION", _INDEXED), registers.bits("DMA0_DST_REGION", _INDEXED)
    if registers.bits("DMA0_SRC_REGION", _INTERNAL) or dimensions > 3 or (gathers and scatters):
        raise SimulationError("this kind of transfer is not simulated")
    rows, planes = (registers[f"DMA0_SIZE{i}"] if dimensions > i + 1 else 1 for i in (0, 1))
    if not length * rows * planes:
        raise SimulationError("the transfer is empty")
    indices = _indices(state, planes, rows) if gathers or scatters else np.empty(0)

    def side(name: str, is_indexed: int) -> tuple[Array, Array]:
        height = int(indices.max()) + 1 if is_indexed else rows
        row_step = registers.signed(f"DMA0_{name}_STRIDE0", 40) if height > 1 else 0
        plane_step = registers.signed(f"DMA0_{name}_STRIDE1", 40) if planes > 1 else 0
        at = Strided(registers[f"DMA0_{name}"], (planes, height, length), (plane_step, row_step, 1))
        is_internal = registers.bits(f"DMA0_{name}_REGION", _INTERNAL)
        region = memory.shram if is_internal else memory.region(registers.bits(f"DMA0_{name}_REGION", 0, 3))
        is_target = name == "DST"
        return memory.view("target" if is_target else "source", region, at, writes=is_target, may_repeat=not is_target)

    sources, targets = side("SRC", gathers), side("DST", scatters)
    if registers.bits("DMA0_DST_REGION", _INTERNAL):
        _note_table(state)
    picked = np.arange(planes)[:, None], indices
    # A copy may take in padding. What nothing wrote stays so, and is an error once it is used.
    for old, new in zip(targets, sources):
        old[picked if scatters else ...] = new[picked] if gathers else new


def _indices(state: State, planes: int, rows: int) -> Array:
    registers = state.registers
    plane_step = 4 * rows + (registers.signed("DMA0_IDX_SKIP1", 40) if planes > 1 else 0)
    at = Strided(registers["DMA0_IDX"], (planes, rows), (plane_step, 4), _INT32)
    indices = state.memory.read("list of indices", state.memory.region(registers["DMA0_IDX_REGION"]), at)
    if indices.min() < 0 or indices.max() > registers["DMA0_IDX_MAX"]:
        raise SimulationError(f"an index is not in 0 to {registers['DMA0_IDX_MAX']}")
    return indices.copy()


def _note_table(state: State) -> None:
    written, first = state.memory.accesses[-1], state.config.shram_bytes - TABLES_BYTES
    unused = state.unused_tables[max(written.start - first, 0) : max(written.end - first, 0)]
    if unused.any():
        raise SimulationError("it overwrites a table that no operation has used yet")
    unused[:] = True
