"""Reads tensor and image files without running code from them, and without holding a large one in memory."""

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
from numpy.typing import NDArray

from arm.base.errors import InputError
from arm.frontend.files import MAX_DATA_BYTES, ImageFormat, check_file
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
    with _reading(array.path), array.open() as file:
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
    with _reading(path):
        if path.suffix.lower() == ".npy":
            return _npy(path, lambda: path.open("rb"))
        if path.suffix.lower() == ".npz":
            archive = zipfile.ZipFile(path)  # It stays open for as long as any of its arrays is in use.
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return {name.removesuffix(".npy"): _npy(path, partial(archive.open, name)) for name in names}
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


def read_image(path: Path, example: torch.Tensor, form: ImageFormat) -> torch.Tensor:
    shape = example.shape[1:] if example.dim() == 4 and len(example) == 1 else example.shape
    if len(shape) != 3 or not {shape[0], shape[2]} & {1, 3}:
        cause = f"the model takes {describe(example)}, which is not one image of 1 or 3 channels"
        raise InputError(f"{path}: {cause}. Save the inputs as tensors.")
    planar = shape[0] in (1, 3)
    channels, height, width = shape if planar else (shape[2], *shape[:2])
    if not {len(form.mean), len(form.std)} <= {1, channels}:
        raise InputError(f"{path}: --image_mean and --image_std take one number, or one for each of {channels}.")
    pixels = torch.from_numpy(_pixels(path, (width, height), channels, form.resize)).view(height, width, channels)
    if example.is_floating_point():
        pixels = (pixels / 255 - torch.tensor(form.mean)) / torch.tensor(form.std)
    return (pixels.permute(2, 0, 1) if planar else pixels).reshape(example.shape)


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


def _npy(path: Path, open_file: Callable[[], IO[bytes]]) -> Array:
    npy = np.lib.format
    with open_file() as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(file)  # type: ignore[no-untyped-call]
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
            cause = f"it holds a pickled {found[1]}, and data files may not run code"
            raise InputError(f"{path}: {cause}. Save only tensors, in tuples, lists or dicts.") from error
        raise ValueError("it is not a pickle of tensors") from error


def _pixels(path: Path, size: tuple[int, int], channels: int, resize: str) -> NDArray[np.uint8]:
    from PIL import Image, ImageOps

    check_file(path, MAX_DATA_BYTES)
    try:
        with Image.open(path, formats=("PNG", "JPEG")) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a whole PNG or JPEG image ({first_line(error)}). Save it again.") from error
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGB" if channels == 3 else "L")
    bilinear = Image.Resampling.BILINEAR
    return np.array(ImageOps.fit(image, size, bilinear) if resize == "crop" else image.resize(size, bilinear))
