"""Reads tensor files without running code from them, and without holding a large one in memory."""

import math
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from arm.base.errors import InputError
from arm.frontend.limits import MAX_DATA_BYTES, check_file
from arm.ir.graph import dtype_name


@dataclass(frozen=True)
class StoredArray:
    """A row-major array that is still in its file."""

    path: Path
    open: Callable[[], IO[bytes]]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def chunks(self, count: int) -> Iterator[torch.Tensor]:
        """Its elements, as `count` flat tensors of one size."""
        size = math.prod(self.shape) // count * self.dtype.itemsize
        with _reading(self.path), self.open() as file:
            file.seek(self.offset)
            for _ in range(count):
                data = file.read(size)
                if len(data) < size:
                    raise EOFError("it ends before its last element")
                yield from_numpy(np.frombuffer(data, self.dtype))


Array = torch.Tensor | StoredArray


def chunks(array: Array, count: int) -> Iterator[torch.Tensor]:
    """The elements of `array` in row-major order, in `count` equal parts."""
    if isinstance(array, StoredArray):
        return array.chunks(count)
    return iter(array.detach().chunk(count) if count > 1 else [array.detach()])


def whole(array: Array) -> torch.Tensor:
    (only,) = chunks(array, 1)
    return only.reshape(array.shape)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def read_tensors(path: Path) -> Any:
    """The arrays of a .pt, .npy or .npz file, in the tuples, lists and dicts that it has them in."""
    check_file(path, MAX_DATA_BYTES)
    with _reading(path):
        if path.suffix.lower() == ".npy":
            return _npy(path, lambda: path.open("rb"))
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
            return {name.removesuffix(".npy"): _npy(path, partial(_member, path, name)) for name in names}
        return _torch_file(path)


def read_raw(path: Path, examples: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, ...]]:
    """The samples of a file of bare elements: each input in turn, row-major and little-endian."""
    check_file(path, MAX_DATA_BYTES)
    size, each = path.stat().st_size, sum(example.nbytes for example in examples)
    if not each or size % each:
        raise InputError(
            f"{path}: it has {size:,} bytes, but a sample ({', '.join(map(describe, examples))}) has {each:,}. "
            "Write the elements in exactly these types, or save a .npy file, which records its type."
        )
    with path.open("rb") as file:
        for _ in range(size // each):
            yield tuple(torch.frombuffer(bytearray(file.read(t.nbytes)), dtype=t.dtype).view(t.shape) for t in examples)


def describe(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        cause = first_line(error).split(". ")[0]
        raise InputError(f"{path}: truncated, or not a {path.suffix} file ({cause}). Save it again.") from error


def _member(path: Path, name: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # The file stays open until its last member is closed.
        return archive.open(name)


def _npy(path: Path, open_file: Callable[[], IO[bytes]]) -> Array:
    npy = np.lib.format
    with open_file() as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
        offset = file.tell()
    if dtype.kind not in "biuf":
        raise InputError(f"{path}: it holds {dtype} values, and pickles are not loaded. Save arrays of plain numbers.")
    if math.prod(shape) * dtype.itemsize > MAX_DATA_BYTES:
        raise InputError(f"{path}: shape {list(shape)} is over the limit of {MAX_DATA_BYTES >> 30} GiB. Split it.")
    if column_major:
        return whole(StoredArray(path, open_file, offset, shape[::-1], dtype)).permute(*range(len(shape))[::-1])
    return StoredArray(path, open_file, offset, shape, dtype)


def _torch_file(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise InputError(
                f"{path}: it holds a pickled {found[1]}, and data files may not run code. "
                "Save only tensors, in tuples, lists or dicts."
            ) from error
        raise ValueError("it is not a pickle of tensors") from error
