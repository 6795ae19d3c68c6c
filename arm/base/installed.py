"""Finds the programs and files that other packages install.

Bazel puts the root of each package on the import path, so those come first and PATH is left to other installs.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from arm.base.errors import InputError


@contextmanager
def needing(purpose: str, requirement: str, label: str = "the full compiler, //arm:aot_compiler") -> Iterator[None]:
    """Goes around the import of an optional package."""
    try:
        yield
    except ImportError as error:
        fix = f"With pip, install {requirement}. With Bazel, use {label}."
        raise InputError(f"{purpose} needs a package that does not load ({error}). {fix}") from error


def find_program(name: str) -> str | None:
    folders = [str(root / "bin") for root in _roots()]
    return shutil.which(name, path=os.pathsep.join([*folders, *os.get_exec_path()]))


def find_file(relative_path: str) -> Path | None:
    """The file at a path such as `share/vulkan/icd.d/NAME.json`, below a package's root or the system's."""
    candidates = (root / relative_path for root in [*_roots(), Path("/usr/local"), Path("/usr")])
    return next((path for path in candidates if path.exists()), None)


def _roots() -> list[Path]:
    # The first entry is the script's or the current folder, whose programs nobody installed.
    return [*map(Path, sys.path if sys.flags.safe_path else sys.path[1:]), Path(sys.prefix)]
