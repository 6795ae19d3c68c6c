"""Runs Ethos-U programs on the host."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from arm.errors import InputError
from arm.simulator.commands import read_driver_payload
from arm.simulator.errors import SimulationError
from arm.simulator.memory import Buffer, Memory, Region
from arm.simulator.npu import Npu
from arm.simulator.payload import read_payload

_WEIGHTS, _SCRATCH, _FAST_SCRATCH, _INPUTS, _OUTPUTS = range(5)
_LARGEST_FAST_SCRATCH = 16 << 20
_LARGEST_REGION = 1 << 30


def run_driver_payload(
    cmd_data: bytes, regions: Sequence[Buffer | None], unwritten: Mapping[int, Iterable[tuple[int, int]]] | None = None
) -> None:
    """What the driver's `ethosu_invoke` does. `regions[i]` is the memory at base address i, and is changed in place.

    `unwritten` gives, by region, the offset and size of each part that must not be read before it is written.
    """
    memory = [
        None if buffer is None else Region(f"region {index}", buffer, (unwritten or {}).get(index, ()))
        for index, buffer in enumerate(regions)
    ]
    Npu(read_driver_payload(bytes(cmd_data)), memory).run()


def run_payload(payload: bytes, inputs: Sequence[bytes], fast_scratch_bytes: int | None = None) -> list[bytes]:
    """Runs an `EthosUBackend` delegate. Only direct drive's payloads hold the size of the fast scratch."""
    program = read_payload(payload)
    stream = read_driver_payload(program.commands)
    given, wanted = [len(data) for data in inputs], [place.size for place in program.inputs]
    if given != wanted:
        raise InputError(f"The Ethos-U program takes inputs of {wanted} bytes, and was given {given}.")
    if fast_scratch_bytes is None:
        fast_scratch_bytes = _LARGEST_FAST_SCRATCH if stream.fast_scratch_bytes is None else stream.fast_scratch_bytes
    sizes = {_SCRATCH: program.scratch_bytes, _FAST_SCRATCH: fast_scratch_bytes}
    for place in (*program.inputs, *program.outputs):
        if place.region in (_INPUTS, _OUTPUTS):  # Vela gives each tensor a multiple of 16 bytes.
            sizes[place.region] = max(sizes.get(place.region, 0), place.offset + place.size + -place.size % 16)
    if max(sizes.values()) > _LARGEST_REGION:
        raise SimulationError(f"The program asks for a region of {max(sizes.values())} bytes.")
    regions: list[Region | None] = [Region("region 0", program.weights), None, None, None, None]
    for index, size in sizes.items():
        regions[index] = Region(f"region {index}", np.zeros(size, np.uint8), [(0, size)])

    host = Memory(regions, 0)
    try:
        for index, (place, data) in enumerate(zip(program.inputs, inputs)):
            where = host.region(place.region), place.offset, (place.size,)
            values, unwritten = host.view(f"input {index}", *where, writes=True)
            values[:], unwritten[:] = np.frombuffer(data, np.uint8), 0
    except SimulationError as error:
        raise SimulationError(f"Before the first command: {error}.") from None
    Npu(stream, regions).run()
    try:
        return [
            host.read(f"output {index}", host.region(place.region), place.offset, (place.size,)).tobytes()
            for index, place in enumerate(program.outputs)
        ]
    except SimulationError as error:
        raise SimulationError(f"After NPU_OP_STOP: {error}.") from None
