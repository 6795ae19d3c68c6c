"""Compile specs: a target and its options, in the form that partitioners and quantizers take."""

import re
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any, Self

from arm.base.errors import InputError
from arm.base.options import Options
from arm.base.target import NPUS, parse_target

_PROFILES = ("INT", "FP")
_EXTENSIONS = ("int16", "int4", "var", "cf", "u55", "8k", "bf16", "fp8e4m3", "fp8e5m2", "fft")


@dataclass(frozen=True)
class TosaSpecification:
    """A TOSA version with its profiles and extensions, such as TOSA-1.0+INT+int16."""

    version: str
    profiles: tuple[str, ...]
    extensions: tuple[str, ...] = ()

    @staticmethod
    def create_from_string(repr: str) -> "TosaSpecification":
        version, *parts = repr.split("+")
        if version.upper().startswith("TOSA-0.80"):
            parse_target(repr)  # Names the profile that replaces it.
        profiles = tuple(profile for profile in _PROFILES if profile in map(str.upper, parts))
        extensions = tuple(part.lower() for part in parts if part.upper() not in _PROFILES)
        if not (re.fullmatch(r"TOSA-1\.0(\.\d+)?", version) and profiles and set(extensions) <= set(_EXTENSIONS)):
            raise InputError(f"{repr!r} is not a TOSA 1.0 specification such as TOSA-1.0+INT+int16 or TOSA-1.0+FP.")
        return TosaSpecification("1.0", profiles, extensions)

    def __repr__(self) -> str:
        return "+".join((f"TOSA-{self.version}", *self.profiles, *self.extensions))

    @property
    def is_U55_subset(self) -> bool:
        return "u55" in self.extensions

    def support_integer(self) -> bool:
        return "INT" in self.profiles

    def support_float(self) -> bool:
        return "FP" in self.profiles

    def support_extension(self, extension: str) -> bool:
        return extension in self.extensions


class ArmCompileSpec:
    """`options` are those of the compile, and may be replaced to set what the constructors do not."""

    class DebugMode(Enum):
        JSON = 1
        TOSA = 2

    def __init__(self, target: str, tosa_spec: TosaSpecification | str, **settings: Any) -> None:
        spec = TosaSpecification.create_from_string(str(tosa_spec))
        integers, floats, int16 = spec.support_integer(), spec.support_float(), spec.support_extension("int16")
        narrowed = replace(parse_target(target), integers=integers, floats=floats, int16=int16)
        self.tosa_spec, self.options = spec, Options(narrowed, **settings)

    def dump_intermediate_artifacts_to(self, output_path: str | None) -> Self:
        """Write each delegate's .tosa file, and the backend's own files, to a folder."""
        self.options = replace(self.options, intermediates=Path(output_path) if output_path else None)
        return self

    def dump_debug_info(self, debug_mode: DebugMode | None) -> Self:
        """Map each TOSA operator to its source line, in a JSON file or in the .tosa file."""
        mode: Any = debug_mode and debug_mode.name.lower()
        self.options = replace(self.options, debug_mode=mode)
        return self


@dataclass(frozen=True)
class VelaExternalBlockPlacements:
    cmd_data: str | None = None
    weight_data: str | None = None


class EthosUCompileSpec(ArmCompileSpec):
    def __init__(
        self,
        target: str,
        system_config: str | None = None,
        memory_mode: str | None = None,
        extra_flags: list[str] | None = None,
        config_ini: str | None = "Arm/vela.ini",
        external_block_placements: VelaExternalBlockPlacements | None = None,
    ) -> None:
        self.target, npu = target, parse_target(target.lower())
        if npu not in NPUS:
            raise InputError(f"{target} is not an Ethos-U. Use a target such as ethos-u55-128.")
        if external_block_placements not in (None, VelaExternalBlockPlacements()):
            raise InputError("external_block_placements is not supported: commands and weights stay in the .pte file.")
        flags = [word for flag in extra_flags or () for word in flag.split()]
        direct_drive = ["--separate-io-regions", "--cop-format=COP2"]
        is_direct = all(flag in flags for flag in direct_drive)
        super().__init__(
            npu.name,
            npu.tosa_spec,
            system_config=system_config,
            memory_mode=memory_mode,
            vela_config=config_ini or Options.vela_config,
            extra_flags=tuple(flag for flag in flags if not (is_direct and flag in direct_drive)),
            direct_drive=is_direct,
        )


class VgfCompileSpec(ArmCompileSpec):
    def __init__(
        self, tosa_spec: TosaSpecification | str | None = None, compiler_flags: list[str] | None = None
    ) -> None:
        super().__init__("vgf", tosa_spec or "TOSA-1.0+FP+INT+int4+int16", extra_flags=tuple(compiler_flags or ()))


class TosaCompileSpec(ArmCompileSpec):
    def __init__(self, tosa_spec: TosaSpecification | str) -> None:
        is_integer = TosaSpecification.create_from_string(str(tosa_spec)).support_integer()
        super().__init__("TOSA-1.0+INT" if is_integer else "TOSA-1.0+FP", tosa_spec)
