"""Where arm-run leaves the firmware that it built, without replacing the user's own."""

import os
import tempfile
from itertools import chain, count
from pathlib import Path

from arm.base.files import write_files

_MARK = b"\nBuilt by arm-run.\n"  # After the end of the ELF file, where no loader looks.


def keep_firmware(built: Path, program: Path, chosen: Path | None) -> Path:
    folder = program.parent if chosen or os.access(program.parent, os.W_OK) else Path(tempfile.mkdtemp("", "arm-run-"))
    paths = (folder / f"{program.stem}{ending}.elf" for ending in chain([""], (f".run{i}" for i in count(1))))
    path = chosen or next(path for path in paths if _is_free(path))
    write_files({path: built.read_bytes() + _MARK})
    return path


def _is_free(path: Path) -> bool:
    is_ours = path.is_file() and os.access(path, os.R_OK | os.W_OK) and path.read_bytes().endswith(_MARK)
    return is_ours or not os.path.lexists(path)
