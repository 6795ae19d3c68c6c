"""Which system config and memory mode Vela gets, from its own .ini file or a vendor's. Needs no torch."""

import codecs
import configparser
import difflib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from arm.base.errors import InputError
from arm.base.options import Options
from arm.formats.memory_mode import MemoryMode

_MEMORIES = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
_OF_A_MEMORY = ("clock_scale", "burst_length", "read_latency", "write_latency", "max_reads", "max_writes", "ports_used")
_KEYS = {  # Vela passes over any other in silence.
    "System_Config": ["core_clock", "axi0_port", "axi1_port", *(f"{m}_{k}" for m in _MEMORIES for k in _OF_A_MEMORY)],
    "Memory_Mode": ["const_mem_area", "arena_mem_area", "cache_mem_area", "arena_cache_size"],
}
_MAX_FILE_BYTES = 1 << 20
_Sections = dict[str, dict[str, str]]


@dataclass(frozen=True)
class VelaConfig:
    system_config: str
    memory_mode: str
    text: str  # Those two sections in the plainest form, since Vela has two parsers that differ on the rest.
    cache_bytes: int | None  # The memory mode's arena_cache_size.
    sram_bytes: int | None  # What the mode suggests that the program may take. None if the arena lies in DRAM.
    placement: MemoryMode  # Which of Vela's own modes it is like.


def load_config(options: Options) -> VelaConfig:
    """Raises `InputError` if the file, or the choice from it, is wrong for the target."""
    path = _locate(options.vela_config)
    sections = _read(path)
    assert options.target.system
    default_system, default_mode, reference_sram = options.target.system
    system_name, mode_name = options.system_config or default_system, options.memory_mode or default_mode
    system = _choose(sections, "System_Config", system_name, options.vela_config)
    mode = _choose(sections, "Memory_Mode", mode_name, options.vela_config)
    named = re.findall(r"u[568]5", system_name.lower())
    if named and not any(name in options.target.name for name in named):
        raise InputError(
            f"The system config {system_name} is for an Ethos-{named[0].upper()}, but the target is "
            f"{options.target.name}. Change --target, or choose a --system_config such as {default_system}."
        )
    for name, keys, required, choices in (
        (system_name, system, ("axi0_port", "axi1_port"), _MEMORIES),
        (mode_name, mode, ("const_mem_area", "arena_mem_area", "cache_mem_area"), ("Axi0", "Axi1")),
    ):
        if wrong := [key for key in required if keys.get(key) not in choices]:
            raise InputError(f"{options.vela_config}: {name} must set {wrong[0]} to one of: {', '.join(choices)}.")
    # The file's ports are only names for its memories. The NPU's port follows from the kind of memory.
    constants, arena = (system[f"{mode[area].lower()}_port"] for area in ("const_mem_area", "arena_mem_area"))
    if "Flash" in arena:
        raise InputError(
            f"The memory mode {mode_name} puts activations in {arena} on {system_name}, which cannot be written. "
            "Choose a --memory_mode such as Shared_Sram, or a --system_config with DRAM."
        )
    size = mode.get("arena_cache_size")
    if size is not None and not size.isdecimal():
        raise InputError(f"{options.vela_config}: arena_cache_size must be a number of bytes, not {size!r}.")
    cache_bytes = None if size is None else int(size)
    text = "".join(
        f"[{section}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items())
        for section, keys in ((f"System_Config.{system_name}", system), (f"Memory_Mode.{mode_name}", mode))
    )
    sram_bytes = (cache_bytes or reference_sram) if arena == "Sram" else None
    placement = MemoryMode.SRAM_ONLY if constants == "Sram" else MemoryMode.SHARED_SRAM
    placement = placement if arena == "Sram" else MemoryMode.DEDICATED_SRAM
    return VelaConfig(system_name, mode_name, text, cache_bytes, sram_bytes, placement)


def _locate(name: str) -> Path:
    package = importlib.util.find_spec("ethosu")
    if package is None:
        raise InputError("Vela is not installed. Install ethos-u-vela to compile for an Ethos-U.")
    bundled = [Path(folder, "config_files", name) for folder in package.submodule_search_locations or ()]
    for path in (Path(name).expanduser(), *bundled):
        if path.is_file():
            return path
    raise InputError(f"{name}: no such Vela configuration. Give --config the path of an .ini file, or leave it out.")


def _read(path: Path) -> _Sections:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, so it is not a Vela configuration. Give --config an .ini file.")
        data = path.read_bytes()
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        parser.read_file((line.strip() for line in data.decode(encoding, "replace").splitlines()), path.name)
    except (OSError, configparser.Error) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} cannot be read as a Vela configuration. {cause}") from None
    return {
        name: {_spelled(key): value.strip("\"'") for key, value in parser[name].items()} for name in parser.sections()
    }


def _spelled(key: str) -> str:
    """One of Vela's parsers ignores letter case, and the other ignores a key in the wrong case."""
    memory, underscore, rest = key.partition("_")
    return next((name for name in _MEMORIES if name.lower() == memory), memory) + underscore + rest


def _choose(sections: _Sections, kind: str, name: str, file: str) -> dict[str, str]:
    """The keys of a section, with those that it inherits."""
    if f"{kind}.{name}" not in sections:
        names = [section.partition(".")[2] for section in sections if section.startswith(f"{kind}.")]
        close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, names, 1, 0.8))
        fix = f"Give --{kind.lower()} one of: {', '.join(names)}." if names else f"Add a [{kind}.NAME] section."
        raise InputError(f"{file} has no {kind.lower().replace('_', ' ')} {name}.{close} {fix}")
    keys = dict(sections[f"{kind}.{name}"])
    seen = set()
    while parent := keys.pop("inherit", None):
        if parent in seen or parent not in sections:
            raise InputError(f"{file}: {name} inherits from {parent}, which is missing or inherits from it in turn.")
        seen.add(parent)
        keys = sections[parent] | keys
    for key in (key for key in keys if key not in _KEYS[kind]):
        close = "".join(f"Did you mean {m}?" for m in difflib.get_close_matches(key, [*_KEYS[kind], "inherit"], 1))
        raise InputError(f"{file}: {name} sets {key}, which Vela does not read in a {kind}. {close or 'Remove it.'}")
    return keys
