"""Makes firmware with a cross-compiler alone, and gives the command that runs it on QEMU."""

import atexit
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from arm.base.errors import ArmError, InputError
from arm.base.installed import find_program
from arm.engines.embed import embedded, program_of
from arm.formats.needs import Needs, needs

CROSS_COMPILER, QEMU = "arm-none-eabi-g++", "qemu-system-arm"
NPU_HOST = "cortex-m55"  # The core beside an Ethos-U, unless the program names one.
RUNTIME = Path(__file__).parents[1] / "runtime"


class Core(NamedTuple):
    flags: str
    board: str  # QEMU's machine with this core, or with one that runs all of its instructions.


_M4_BOARD, _M55_BOARD = "mps2-an386", "mps3-an547"
_CONSTANTS_BYTES = 8192
CORES = {
    "cortex-m0": Core("-mcpu=cortex-m0", _M4_BOARD),
    "cortex-m0plus": Core("-mcpu=cortex-m0plus", _M4_BOARD),
    "cortex-m3": Core("-mcpu=cortex-m3", _M4_BOARD),
    "cortex-m4": Core("-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16", _M4_BOARD),
    "cortex-m7": Core("-mcpu=cortex-m7 -mfloat-abi=hard -mfpu=fpv5-sp-d16", _M55_BOARD),
    "cortex-m23": Core("-mcpu=cortex-m23", _M55_BOARD),
    "cortex-m33": Core("-mcpu=cortex-m33 -mfloat-abi=hard", _M55_BOARD),
    "cortex-m35p": Core("-mcpu=cortex-m35p -mfloat-abi=hard", _M55_BOARD),
    "cortex-m55": Core("-mcpu=cortex-m55 -mfloat-abi=hard", _M55_BOARD),
    "cortex-m85": Core("-march=armv8.1-m.main+mve.fp+fp.dp -mtune=cortex-m55 -mfloat-abi=hard", _M55_BOARD),
}
_OPTIONS = "-std=c++17 -Os -fno-exceptions -fno-rtti -ffp-contract=off -ffunction-sections -fdata-sections"
FLAGS = (*_OPTIONS.split(), f"-I{RUNTIME.parents[1]}", f"-I{RUNTIME / 'ethos_u/simulated'}")
_WITHOUT_CORTEX_M = ("*.cc", "ethos_u/*.cc", "ethos_u/simulated/driver.cc")
LIBRARY = (*_WITHOUT_CORTEX_M, "cortex_m/*.cc", "cortex_m/*.S")
RUNNER = ("runner/runner.cc", "runner/link.cc", "ethos_u/simulated/linked_npu.cc")
QEMU_BOARD = ("boards/startup.cc", "boards/memory.cc", "boards/mps.cc", "boards/semihosting.cc")


def build(file: bytes, core: str, elf: Path) -> None:
    """The runner with a .pte or .bpte and only the kernels that it uses, for the core's QEMU board."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.cc")
        source.write_text(embedded(file))
        link(core, [*library_for(needs(program_of(file))), *RUNNER, *QEMU_BOARD], elf, source)


def library_for(found: Needs) -> tuple[str, ...]:
    return LIBRARY if found.core else _WITHOUT_CORTEX_M


def compiler_for(core: str) -> tuple[str, ...]:
    return (tool(CROSS_COMPILER, "gcc-arm-none-eabi"), *CORES[core].flags.split(), "-mthumb", "-ffreestanding")


def has_room(core: str, file_bytes: int, arena_bytes: int) -> bool:
    """By the board's linker script, less a little for the runtime's own constants."""
    if CORES[core].board == _M4_BOARD:
        return file_bytes + arena_bytes <= (16 << 20) - _CONSTANTS_BYTES
    return file_bytes <= (256 << 20) - _CONSTANTS_BYTES and arena_bytes <= 512 << 20


def link(core: str, patterns: Iterable[str], elf: Path, *more: Path | str) -> None:
    compiler = compiler_for(core)
    scripts = [f"-T{RUNTIME}/boards/{name}.ld" for name in (CORES[core].board.replace("-", "_"), "sections")]
    compiled = objects((*compiler, *FLAGS), patterns)
    run_tool([*compiler, *FLAGS, *more, *compiled, *scripts, "-nostdlib", "-Wl,--gc-sections", "-lgcc", "-o", elf])


def qemu_command(core: str, elf: Path) -> list[str]:
    # A fixed 128 ns for each instruction makes the board's timer an exact count of them.
    options = "-nodefaults -display none -semihosting -icount shift=7,align=off,sleep=off"
    return [tool(QEMU, QEMU), "-M", CORES[core].board, *options.split(), "-kernel", str(elf.absolute())]


def objects(command: tuple[str, ...], patterns: Iterable[str]) -> list[Path]:
    """Compiles the runtime's files that match, unless the user's cache has them from the same sources and command."""
    sources = [path for pattern in patterns for path in sorted(RUNTIME.glob(pattern))]
    headers = b"".join(path.read_bytes() for pattern in ("*.h", "*.inc") for path in sorted(RUNTIME.rglob(pattern)))
    common = repr((command, _version(command[0]))).encode() + headers
    results = []
    for source in sources:
        results.append(_cache() / f"{source.stem}-{hashlib.sha256(common + source.read_bytes()).hexdigest()[:24]}.o")
        if not results[-1].exists():
            with tempfile.TemporaryDirectory(dir=_cache()) as folder:
                run_tool([*command, "-c", source, "-o", Path(folder, "new.o")])
                Path(folder, "new.o").replace(results[-1])
    return results


def run_tool(command: Sequence[Path | str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if "will not fit in region" in done.stderr:
        raise InputError(f"The program does not fit in the board's memory:\n{done.stderr}")
    if done.returncode:
        raise ArmError(f"{Path(command[0]).name} failed:\n{done.stderr}")
    return done.stdout


def tool(name: str, package: str) -> str:
    if path := find_program(name):
        return path
    raise InputError(f"{name} is not on PATH. On Debian and Ubuntu, install the package {package}.")


@cache
def _version(compiler: str) -> str:
    return run_tool([compiler, "--version"])


@cache
def _cache() -> Path:
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("TEST_TMPDIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (folder := folder / "arm-aot/objects").mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
