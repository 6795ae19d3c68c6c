"""Runs Ethos-U programs on the host."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from arm.base.errors import InputError
from arm.formats.ethos_u_payload import unpack
from arm.formats.layout import aligned
from arm.simulator.commands import read_driver_payload
from arm.simulator.errors import SimulationError
from arm.simulator.memory import Buffer, Memory, Region, Strided
from arm.simulator.npu import Npu
from arm.simulator.operation import DecodedWeights

_SCRATCH, _FAST_SCRATCH, _INPUTS, _OUTPUTS = 1, 2, 3, 4  # Region 0 holds the weights.
_LARGEST_FAST_SCRATCH = 16 << 20
_LARGEST_REGION = 1 << 30
Unwritten = Mapping[int, Iterable[tuple[int, int]]]


def run_driver_payload(cmd_data: bytes, regions: Sequence[Buffer | None], unwritten: Unwritten | None = None) -> None:
    """What the driver's `ethosu_invoke` does. `regions[i]` is the memory at base address i, and is changed in place.

    `unwritten` gives, by region, the offset and size of each part that must not be read before it is written.
    """
    Simulator().run_driver_payload(cmd_data, regions, unwritten)


def run_payload(payload: bytes, inputs: Sequence[bytes], fast_scratch_bytes: int | None = None) -> list[bytes]:
    """Runs an `EthosUBackend` delegate. Only direct drive's payloads hold the size of the fast scratch."""
    return Simulator().run_payload(payload, inputs, fast_scratch_bytes)


class Simulator:
    """The two functions above, for a loaded program: it decodes each command stream and weight stream only once."""

    def __init__(self) -> None:
        self._unpack, self._read_stream = cache(unpack), cache(read_driver_payload)
        self._weights: DecodedWeights = {}

    def run_driver_payload(
        self, cmd_data: bytes, regions: Sequence[Buffer | None], unwritten: Unwritten | None = None
    ) -> None:
        memory = [
            None if buffer is None else Region(f"region {index}", buffer, (unwritten or {}).get(index, ()))
            for index, buffer in enumerate(regions)
        ]
        Npu(self._read_stream(bytes(cmd_data)), memory, self._weights).run()

    def run_payload(
        self, payload: bytes, inputs: Sequence[bytes], fast_scratch_bytes: int | None = None
    ) -> list[bytes]:
        program = self._unpack(bytes(payload))
        stream = self._read_stream(program.commands)
        given, wanted = [len(data) for data in inputs], [port.nbytes for port in program.inputs]
        if given != wanted:
            raise InputError(f"The Ethos-U program takes inputs of {wanted} bytes, and was given {given}.")
        if fast_scratch_bytes is None:
            fast_scratch_bytes = stream.fast_scratch_bytes
        if fast_scratch_bytes is None:
            fast_scratch_bytes = _LARGEST_FAST_SCRATCH if stream.may_use(_FAST_SCRATCH) else 0
        sizes = {_SCRATCH: program.scratch_bytes, _FAST_SCRATCH: fast_scratch_bytes}
        for port in (*program.inputs, *program.outputs):
            if port.offset < 0 or port.nbytes < 1:
                raise SimulationError(f"An input or output has {port.nbytes} bytes at offset {port.offset}.")
            if port.region in (_INPUTS, _OUTPUTS):  # Vela gives each tensor a multiple of 16 bytes.
                sizes[port.region] = max(sizes.get(port.region, 0), port.offset + aligned(port.nbytes, 16))
        if max(sizes.values()) > _LARGEST_REGION:
            raise SimulationError(f"The program asks for a region of {max(sizes.values())} bytes.")
        regions: list[Region | None] = [Region("region 0", program.weights), None, None, None, None]
        for index, size in sizes.items():
            regions[index] = Region(f"region {index}", np.zeros(size, np.uint8), [(0, size)])

        host = Memory(regions, 0)
        try:
            for index, (port, data) in enumerate(zip(program.inputs, inputs)):
                where = host.region(port.region), Strided(port.offset, (port.nbytes,))
                values, unwritten = host.view(f"input {index}", *where, writes=True)
                values[:], unwritten[:] = np.frombuffer(data, np.uint8), 0
        except SimulationError as error:
            raise SimulationError(f"Before the first command: {error}.") from None
        Npu(stream, regions, self._weights).run()
        try:
            return [
                host.read(f"output {index}", host.region(port.region), Strided(port.offset, (port.nbytes,))).tobytes()
                for index, port in enumerate(program.outputs)
            ]
        except SimulationError as error:
            raise SimulationError(f"After NPU_OP_STOP: {error}.") from None
