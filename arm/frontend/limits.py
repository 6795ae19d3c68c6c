"""Sizes past which an input is refused. Imports nothing heavy, so that the refusal comes at once."""

import os
from pathlib import Path

from arm.base.errors import InputError

MAX_MODEL_BYTES = 2 << 30
MAX_DATA_BYTES = 16 << 30
MAX_INPUT_BYTES = 1 << 30
MAX_OPERATORS = 100_000
MAX_CALIBRATION_SAMPLES = 1000


def check_file(path: Path, limit: int) -> None:
    """Refuse what is not a readable file of 1 to `limit` bytes."""
    if not path.is_file():
        cause = "this is not a file" if path.exists() else "no such file"
        raise InputError(f"{path}: {cause}. Check the path, which is taken from {Path.cwd()}.")
    if not os.access(path, os.R_OK):
        raise InputError(f"{path}: permission denied. Make the file readable.")
    size = path.stat().st_size
    if size == 0:
        raise InputError(f"{path}: the file is empty. Save it again.")
    if size > limit:
        raise InputError(f"{path}: {size:,} bytes is over the limit of {limit >> 30} GiB. Is it the right file?")
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise InputError(f"{path}: this is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def check_operator_count(name: str, operators: int) -> None:
    if operators > MAX_OPERATORS:
        raise InputError(
            f"{name}: the model has more than {MAX_OPERATORS:,} operators. Export unrolls loops: "
            "compile one step, and call it in a loop."
        )
