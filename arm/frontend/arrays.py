"""Reads tensor files without running code from them, and without holding a large one in memory."""

import math
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from arm.base.errors import InputError
from arm.frontend.files import MAX_DATA_BYTES, check_file
from arm.ir.graph import dtype_name


@dataclass(frozen=True)
class StoredArray:
    """A row-major array that is still in its file."""

    path: Path
    open: Callable[[], IO[bytes]]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


Array = torch.Tensor | StoredArray


def chunks(array: Array, count: int) -> Iterator[torch.Tensor]:
    """The elements of `array` in row-major order, in `count` equal parts."""
    if isinstance(array, torch.Tensor):
        yield from array.detach().chunk(count) if count > 1 else [array.detach()]
        return
    size = math.prod(array.shape) // count * array.dtype.itemsize
    with reading(array.path), array.open() as file:
        file.seek(array.offset)
        for _ in range(count):
            data = file.read(size)
            if len(data) < size:
                raise EOFError("it ends before its last element")
            yield from_numpy(np.frombuffer(data, array.dtype))


def whole(array: Array) -> torch.Tensor:
    (only,) = chunks(array, 1)
    return only.reshape(array.shape)


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def read_tensors(path: Path) -> Any:
    """The arrays of a .pt, .npy or .npz file, in the tuples, lists and dicts that it has them in."""
    check_file(path, MAX_DATA_BYTES)
    with reading(path):
        if path.suffix.lower() == ".npy":
            array = _npy(path, lambda: path.open("rb"))
            return _refuse_objects(path) if array is None else array
        if path.suffix.lower() == ".npz":
            archive = zipfile.ZipFile(path)  # It stays open for as long as any of its arrays is in use.
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            arrays = {name.removesuffix(".npy"): _npy(path, partial(archive.open, name)) for name in names}
            return arrays if any(isinstance(array, Array) for array in arrays.values()) else _refuse_objects(path)
        return _torch_file(path)


def describe(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        cause = first_line(error).split(". ")[0]
        raise InputError(f"{path}: truncated, or not a {path.suffix} file ({cause}). Save it again.") from error


def _npy(path: Path, open_file: Callable[[], IO[bytes]]) -> Array | NDArray[np.str_] | None:
    """Text is read at once. None stands for what is neither text nor plain numbers."""
    npy = np.lib.format
    with open_file() as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(file)  # type: ignore[no-untyped-call]
        offset = file.tell()
    if dtype.kind not in "biufSU":
        return None
    if math.prod(shape) * dtype.itemsize > MAX_DATA_BYTES:
        raise InputError(f"{path}: shape {list(shape)} is over the limit of {MAX_DATA_BYTES >> 30} GiB. Split it.")
    if dtype.kind in "SU":
        with open_file() as file:
            return np.asarray(np.load(file), str)
    if column_major:
        return whole(StoredArray(path, open_file, offset, shape[::-1], dtype)).permute(*range(len(shape))[::-1])
    return StoredArray(path, open_file, offset, shape, dtype)


def _refuse_objects(path: Path) -> NoReturn:
    raise InputError(f"{path}: it holds no array of plain numbers, and pickles are not loaded. Save such arrays.")


def _torch_file(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            cause = f"it holds a pickled {found[1]}, and data files may not run code"
            raise InputError(f"{path}: {cause}. Save only tensors, in tuples, lists or dicts.") from error
        raise ValueError("it is not a pickle of tensors") from error
