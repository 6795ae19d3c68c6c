"""What a compile can be asked for. Imports nothing heavy, so that flags are checked at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from arm.base.target import Target

Precision = Literal["a8w8", "a16w8", "a8w4", "auto"]
DEFAULT_MIN_SQNR_DB = 15.0


@dataclass(frozen=True)
class Options:
    target: Target
    quantize: bool = True
    delegate: bool = True
    io: Literal["float", "int8", "uint8", "int16"] = "float"
    precision: Precision = "auto"
    module_precision: Mapping[str, Precision] = field(default_factory=dict)  # By module path, children included.
    min_sqnr: float | None = None
    sram_limit: int | None = None
    cpu_fallback: Literal["portable", "cortex-m", "error"] = "portable"
    system_config: str | None = None
    memory_mode: str | None = None
    vela_config: str = "Arm/vela.ini"
    extra_flags: tuple[str, ...] = ()  # For Vela or the model converter.
    direct_drive: bool = False
    intermediates: Path | None = None
    debug_mode: Literal["json", "tosa"] | None = None
