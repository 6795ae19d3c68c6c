"""The driver payload (COP1 or COP2) and the commands in it."""

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from arm.simulator import encodings
from arm.simulator.errors import SimulationError

TABLES_BYTES = 2048  # At the end of the NPU's own RAM.


@dataclass(frozen=True)
class Config:
    """What a command stream's meaning depends on, of the NPU that it was compiled for."""

    macs: int
    shram_bytes: int = TABLES_BYTES  # What commands can address of one core's own RAM.
    cores: int = 1  # Each has a weight stream.
    dma_queue: int = 1
    is_u85: bool = False


# By the CONFIG register, which has the product in its top four bits and log2 of the MACs in its lowest.
_CONFIGS = {
    0x0000_1005: Config(32, 16 << 10),
    0x0000_1006: Config(64, 16 << 10),
    0x0000_1807: Config(128, 24 << 10),
    0x0000_3008: Config(256, 48 << 10),
    0x1000_3008: Config(256, 48 << 10, dma_queue=2),
    0x1000_6009: Config(512, 48 << 10, cores=2, dma_queue=2),
    0x2000_0117: Config(128, dma_queue=4, is_u85=True),
    0x2000_0118: Config(256, dma_queue=4, is_u85=True),
    0x2000_1119: Config(512, cores=2, dma_queue=4, is_u85=True),
    0x2000_251A: Config(1024, cores=4, dma_queue=4, is_u85=True),
    0x2000_261B: Config(2048, cores=4, dma_queue=4, is_u85=True),
}


class Command(NamedTuple):
    offset: int  # In bytes.
    name: str
    parameter: int


@dataclass(frozen=True)
class CommandStream:
    config: Config
    words: tuple[int, ...]
    fast_scratch_bytes: int | None  # Only COP2 records it.

    def may_use(self, region: int) -> bool:
        return any(name.endswith("REGION") and parameter & 0x107 == region for _, name, parameter in self.commands)

    @cached_property
    def commands(self) -> list[Command]:
        encoding, commands = encodings.U85 if self.config.is_u85 else encodings.U55, []
        words = enumerate(self.words)
        for at, word in words:
            code, parameter = word & 0xFFFF, word >> 16
            if code not in encoding:
                raise SimulationError(f"Unknown command {code:#06x} at offset {4 * at:#x}.")
            name, allowed = encoding[code]
            command = name if name.startswith("NPU_OP") else f"NPU_SET_{name}"
            if code & encodings.WIDE:
                if (second := next(words, None)) is None:
                    raise SimulationError(f"{command} at offset {4 * at:#x} is cut short.")
                parameter = parameter << 32 | second[1]
            if parameter & ~allowed:
                raise SimulationError(f"{command} at offset {4 * at:#x} sets reserved bits: {parameter:#x}.")
            commands.append(Command(4 * at, name, parameter))
        return commands


def read_driver_payload(data: bytes) -> CommandStream:
    if data[:4] not in (b"COP1", b"COP2"):
        raise SimulationError(f"The command data starts with {data[:4]!r}, not with COP1 or COP2.")
    try:
        config, start, size, fast_scratch_bytes = _read_cop1(data) if data[:4] == b"COP1" else _read_cop2(data)
    except struct.error:
        raise SimulationError("The header of the command data is cut short.") from None
    if config not in _CONFIGS:
        raise SimulationError(f"No Ethos-U has the configuration {config:#010x}.")
    if start + size != len(data) or size % 4:
        raise SimulationError(f"The header announces {size} bytes of commands, and {len(data) - start} follow.")
    return CommandStream(_CONFIGS[config], struct.unpack_from(f"<{size // 4}I", data, start), fast_scratch_bytes)


def _read_cop1(data: bytes) -> tuple[int, int, int, None]:
    set_config, run_stream, no_op = 1, 2, 5
    at, config = 4, 0
    while True:
        action, high, low = struct.unpack_from("<BBH", data, at)
        at += 4
        if action == run_stream:
            return config, at, 4 * (high << 16 | low), None
        if action == set_config:
            config, _architecture = struct.unpack_from("<II", data, at)
            at += 8
        elif action != no_op:
            raise SimulationError(f"Unknown driver action {action} at byte {at - 4} of the command data.")


def _read_cop2(data: bytes) -> tuple[int, int, int, int]:
    major, total, entry, size, metadata, magic = struct.unpack_from("<4xH2xQIII4s", data)
    if (major, total, entry, magic) != (1, len(data) - 16, 1, b"VEUM"):
        raise SimulationError("The COP2 header is not that of one command stream in version 1.")
    config, fast_scratch_bytes = struct.unpack_from("<I8xQ", data, 40)
    return config, 28 + metadata, size - 4 - metadata, fast_scratch_bytes
