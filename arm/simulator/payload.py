"""Reads the payload of an `EthosUBackend` delegate."""

import math
import struct
from dataclasses import dataclass

from arm.simulator.errors import SimulationError

_HEADER, _PLACE = struct.Struct("<16sIB11x"), struct.Struct("<9I")


@dataclass(frozen=True)
class Place:
    region: int
    offset: int
    size: int


@dataclass(frozen=True)
class Payload:
    commands: bytes
    weights: bytes
    scratch_bytes: int
    inputs: list[Place]
    outputs: list[Place]


def read_payload(data: bytes) -> Payload:
    blocks, at = {}, 0
    try:
        while b"vela_end_stream" not in blocks:
            name, size, external = _HEADER.unpack_from(data, at)
            if external:
                raise SimulationError("The Ethos-U payload refers to data that is stored outside it.")
            at += _HEADER.size
            blocks[name.rstrip(b"\0")] = bytes(data[at : at + size])
            at += size + -size % 16
        (scratch_bytes,) = struct.unpack("<I", blocks[b"scratch_size"])
        inputs, outputs = _places(blocks[b"inputs"]), _places(blocks[b"outputs"])
        return Payload(blocks[b"cmd_data"], blocks[b"weight_data"], scratch_bytes, inputs, outputs)
    except (struct.error, KeyError):
        raise SimulationError("The Ethos-U payload is damaged: a block is missing or cut short.") from None


def _places(block: bytes) -> list[Place]:
    return [Place(region, offset, math.prod(sizes)) for *sizes, offset, region in _PLACE.iter_unpack(block[4:])]
