"""The driver payload (COP1 or COP2) and the commands in it, as Ethos-U55 and U65 encode them."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from arm.base.errors import InputError
from arm.simulator.errors import SimulationError

_WIDE = 0x4000  # A second word follows the command.
_ADDRESS = 0xFF_FFFF_FFFF
_SCALE = 0x3F_FFFF_FFFF  # The shift is above the 32-bit multiplier.


def _from(code: int, **masks: int) -> dict[int, tuple[str, int]]:
    """Commands whose codes follow each other."""
    return dict(enumerate(masks.items(), code))


def _feature_map(name: str, short: int, wide: int) -> dict[int, tuple[str, int]]:
    fields = _from(short + 10, WIDTH0_M1=0xFFFF, HEIGHT0_M1=0xFFFF, HEIGHT1_M1=0xFFFF) | _from(short + 15, REGION=7)
    fields |= _from(wide, BASE0=_ADDRESS, BASE1=_ADDRESS, BASE2=_ADDRESS, BASE3=_ADDRESS)
    fields |= _from(wide + 4, STRIDE_X=_ADDRESS, STRIDE_Y=_ADDRESS, STRIDE_C=_ADDRESS)
    return {code: (f"{name}_{field}", mask) for code, (field, mask) in fields.items()}


# By code: the name, and the bits of the parameter that are not reserved. All but NPU_OP_* set a register.
_COMMANDS = {
    **_from(0x000, NPU_OP_STOP=0xFFFF, NPU_OP_IRQ=0xFFFF, NPU_OP_CONV=0, NPU_OP_DEPTHWISE=0),
    **_from(0x005, NPU_OP_POOL=7, NPU_OP_ELEMENTWISE=0x3F),
    **_from(0x010, NPU_OP_DMA_START=0, NPU_OP_DMA_WAIT=1, NPU_OP_KERNEL_WAIT=3, NPU_OP_PMU_MASK=1),
    **_from(0x100, IFM_PAD_TOP=0x7F, IFM_PAD_LEFT=0x7F, IFM_PAD_RIGHT=0xFF, IFM_PAD_BOTTOM=0xFF),
    **_from(0x104, IFM_DEPTH_M1=0xFFFF, IFM_PRECISION=0xC34D),
    **_from(0x107, IFM_UPSCALE=3),
    **_from(0x109, IFM_ZERO_POINT=0xFFFF),
    **_from(0x10D, IFM_IB_END=0x3F),
    **_from(0x111, OFM_WIDTH_M1=0xFFFF, OFM_HEIGHT_M1=0xFFFF, OFM_DEPTH_M1=0xFFFF, OFM_PRECISION=0xC147),
    **_from(0x115, OFM_BLK_WIDTH_M1=0x3F, OFM_BLK_HEIGHT_M1=0x1F, OFM_BLK_DEPTH_M1=0x7F, OFM_ZERO_POINT=0xFFFF),
    **_from(0x120, KERNEL_WIDTH_M1=0xFFFF, KERNEL_HEIGHT_M1=0xFFFF, KERNEL_STRIDE=0x27F, PARALLEL_MODE=1),
    **_from(0x124, ACC_FORMAT=3, ACTIVATION=0x701F, ACTIVATION_MIN=0xFFFF, ACTIVATION_MAX=0xFFFF),
    **_from(0x128, WEIGHT_REGION=7, SCALE_REGION=7),
    **_from(0x12D, AB_START=0x3F),
    **_from(0x12F, BLOCKDEP=3, DMA0_SRC_REGION=0x707, DMA0_DST_REGION=0x707),
    **_from(0x180, IFM2_BROADCAST=0xC7, IFM2_SCALAR=0xFFFF),
    **_from(0x185, IFM2_PRECISION=0x4D),
    **_from(0x189, IFM2_ZERO_POINT=0xFFFF),
    **_from(0x18D, IFM2_IB_START=0x3F),
    **_from(0x4020, WEIGHT_BASE=_ADDRESS, WEIGHT_LENGTH=0xFFFF_FFF0, SCALE_BASE=_ADDRESS, SCALE_LENGTH=0xF_FFF0),
    **_from(0x4024, OFM_SCALE=_SCALE, OPA_SCALE=_SCALE, OPB_SCALE=0xFFFF),
    **_from(0x4030, DMA0_SRC=_ADDRESS, DMA0_DST=_ADDRESS, DMA0_LEN=_ADDRESS),
    **_from(0x4090, WEIGHT1_BASE=_ADDRESS, WEIGHT1_LENGTH=0xFFFF_FFF0, SCALE1_BASE=_ADDRESS, SCALE1_LENGTH=0xF_FFF0),
    **_feature_map("IFM", 0x100, 0x4000),
    **_feature_map("OFM", 0x110, 0x4010),
    **_feature_map("IFM2", 0x180, 0x4080),
}


@dataclass(frozen=True)
class Config:
    """What a command stream's meaning depends on, of the NPU that it was compiled for."""

    shram_bytes: int  # Of one core.
    micro_block_depth: int = 8  # Output channels whose weights are stored together.
    cores: int = 1
    dma_queue: int = 1


# By the CONFIG register: product, KiB of shared RAM, log2 of the MACs.
_CONFIGS = {
    0x0000_1005: Config(16 << 10, micro_block_depth=4),
    0x0000_1006: Config(16 << 10),
    0x0000_1807: Config(24 << 10),
    0x0000_3008: Config(48 << 10),
    0x1000_3008: Config(48 << 10, dma_queue=2),
    0x1000_6009: Config(48 << 10, cores=2, dma_queue=2),
}
_U85 = 2


@dataclass(frozen=True)
class CommandStream:
    config: Config
    words: tuple[int, ...]
    fast_scratch_bytes: int | None  # Only COP2 records it.

    def may_use(self, region: int) -> bool:
        selects = {region << 16 | code for code, (name, _) in _COMMANDS.items() if name.endswith("REGION")}
        return not selects.isdisjoint(self.words)

    def commands(self) -> Iterator[tuple[int, str, int]]:
        """The byte offset, name and parameter of each command."""
        words = enumerate(self.words)
        for at, word in words:
            code, parameter = word & 0xFFFF, word >> 16
            if code not in _COMMANDS:
                raise SimulationError(f"Unknown command {code:#06x} at offset {4 * at:#x}.")
            name, allowed = _COMMANDS[code]
            if code & _WIDE:
                if (second := next(words, None)) is None:
                    raise SimulationError(f"NPU_SET_{name} at offset {4 * at:#x} is cut short.")
                parameter = parameter << 32 | second[1]
            if parameter & ~allowed:
                command = name if name.startswith("NPU_OP") else f"NPU_SET_{name}"
                raise SimulationError(f"{command} at offset {4 * at:#x} sets reserved bits: {parameter:#x}.")
            yield 4 * at, name, parameter


def read_driver_payload(data: bytes) -> CommandStream:
    if data[:4] not in (b"COP1", b"COP2"):
        raise SimulationError(f"The command data starts with {data[:4]!r}, not with COP1 or COP2.")
    try:
        config, start, size, fast_scratch_bytes = _read_cop1(data) if data[:4] == b"COP1" else _read_cop2(data)
    except struct.error:
        raise SimulationError("The header of the command data is cut short.") from None
    if config >> 28 == _U85:
        raise InputError("The simulator runs Ethos-U55 and Ethos-U65 programs, and this one is for an Ethos-U85.")
    if config not in _CONFIGS:
        raise SimulationError(f"No Ethos-U55 or Ethos-U65 has the configuration {config:#010x}.")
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
