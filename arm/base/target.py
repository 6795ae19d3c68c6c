"""The targets, as data. Imports nothing heavy, so that flags are checked at once."""

import difflib
from dataclasses import dataclass
from enum import Enum

from arm.base.errors import InputError


class Family(Enum):
    U55 = "ethos-u55"
    U65 = "ethos-u65"
    U85 = "ethos-u85"
    VGF = "vgf"
    TOSA = "tosa"
    CORTEX_M = "cortex-m"


@dataclass(frozen=True)
class Target:
    name: str
    family: Family
    integers: bool = True
    floats: bool = False
    int16: bool = True
    bfloat16: bool = False

    @property
    def is_ethos_u(self) -> bool:
        return self.family in (Family.U55, Family.U65, Family.U85)

    @property
    def is_u55_like(self) -> bool:
        """The U65 is a U55 with wider memory ports: both have the same operators."""
        return self.family in (Family.U55, Family.U65)


_NPU_SIZES = {Family.U55: (32, 64, 128, 256), Family.U65: (256, 512), Family.U85: (128, 256, 512, 1024, 2048)}
_CORES = ("0", "0plus", "3", "4", "7", "23", "33", "35p", "55", "85")
TARGETS = {
    target.name: target
    for target in (
        *(Target(f"{family.value}-{macs}", family) for family, sizes in _NPU_SIZES.items() for macs in sizes),
        Target("vgf", Family.VGF, floats=True),
        Target("TOSA-1.0+INT", Family.TOSA, int16=False),
        Target("TOSA-1.0+FP", Family.TOSA, integers=False, floats=True, int16=False),
        Target("TOSA-1.0+FP+bf16", Family.TOSA, integers=False, floats=True, int16=False, bfloat16=True),
        Target("TOSA-1.0+INT+int16", Family.TOSA),
        *(Target(f"cortex-m{core}", Family.CORTEX_M) for core in _CORES),
    )
}


def parse_target(name: str) -> Target:
    if name in TARGETS:
        return TARGETS[name]
    if name.upper().startswith("TOSA-0.80"):
        profile = "TOSA-1.0+FP" if "+MI" in name.upper() else "TOSA-1.0+INT"
        raise InputError(f"{name}: TOSA 0.80 is not supported. Use {profile}.")
    close = difflib.get_close_matches(name, TARGETS, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    raise InputError(f"Unknown target {name!r}. {hint}The targets are: {', '.join(TARGETS)}.")
