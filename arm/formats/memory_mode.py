"""Where an Ethos-U program expects its memories, and how to tell Arm's core driver. Needs no torch."""

import re
from collections.abc import Mapping
from enum import Enum

_SPEC = "memory_mode"


class MemoryMode(Enum):
    """Every mode that Vela accepts, a vendor's too, places the program and the arena as one of its own three does."""

    SRAM_ONLY = b"Sram_Only"  # Both are in SRAM.
    SHARED_SRAM = b"Shared_Sram"  # Only the arena is.
    DEDICATED_SRAM = b"Dedicated_Sram"  # Neither is, and the SRAM holds the fast scratch.

    def driver_settings(self) -> dict[str, int]:
        """0 and 1 choose the NPU's SRAM port, and 2 and 3 its external one. Within a port, these are Arm's choices."""
        program = 1 if self is MemoryMode.SRAM_ONLY else 3  # The commands lie beside the weights.
        arena = 3 if self is MemoryMode.DEDICATED_SRAM else 0  # Direct drive's inputs and outputs lie in it too.
        regions = (program, arena, 0, arena, arena)
        return {"NPU_QCONFIG": program} | {f"NPU_REGIONCFG_{i}": value for i, value in enumerate(regions)}


def memory_mode_of(specs: Mapping[str, bytes]) -> MemoryMode | None:
    """From a delegate's compile specs. None if they only name a vendor's mode, as upstream's may."""
    if _SPEC in specs:
        return MemoryMode(specs[_SPEC])
    names = re.findall(rb"--memory-mode[= ](\S+)", specs.get("compile_flags", b""))
    name = re.sub(rb"_\d+[KM]B$", b"", names[-1]) if names else None
    return next((mode for mode in MemoryMode if mode.value == name), None)


def with_memory_mode(specs: dict[str, bytes], mode: MemoryMode) -> dict[str, bytes]:
    """Adds a spec, unless the mode's name among the flags already says the same."""
    return specs if memory_mode_of(specs) is mode else specs | {_SPEC: mode.value}
