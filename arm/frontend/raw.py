"""Reads a file of bare elements, and notices when they are of another type than the model's."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from arm.base.errors import InputError
from arm.frontend.arrays import describe
from arm.frontend.files import MAX_DATA_BYTES, check_file

_FIX = "Write the elements in exactly these types, or save a .npy file, which records its type."
_JUDGED_BYTES = 1 << 16
_ENOUGH = 8  # Fewer values than this can form a pattern by chance.


def read_raw(path: Path, examples: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Each input in turn, row-major and little-endian."""
    check_file(path, MAX_DATA_BYTES)
    size, each = path.stat().st_size, sum(example.nbytes for example in examples)
    types = ", ".join(map(describe, examples))
    if not each or size % each:
        raise InputError(f"{path}: it has {size:,} bytes, but a sample ({types}) has {each:,}. {_FIX}")
    with path.open("rb") as file:
        first = [_sample(file, examples) for _ in range(min(size, _JUDGED_BYTES + each) // each)]
        for example, *tensors in zip(examples, *first):
            sign = _sign_of_another_type(torch.stack(tensors).flatten()[:_JUDGED_BYTES])
            if sign and sign != _sign_of_another_type(example.flatten()[:_JUDGED_BYTES]):
                raise InputError(f"{path}: it seems to hold another type than {types}: read so, {sign}. {_FIX}")
        yield from first
        yield from (_sample(file, examples) for _ in range(size // each - len(first)))


def _sample(file: IO[bytes], examples: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(torch.frombuffer(bytearray(file.read(t.nbytes)), dtype=t.dtype).view(t.shape) for t in examples)


def _sign_of_another_type(values: Tensor) -> str | None:
    low, high = values[::2].double(), values[1::2].double()  # The halves of elements that are twice as wide.
    sizes = values.double().abs()
    sizes = sizes[sizes != 0]
    if not values.is_floating_point():
        if len(low.unique()) >= _ENOUGH and torch.equal(high, -(low[: len(high)] < 0).double()) | (not high.any()):
            return "every second value is empty, as in wider integers"
        is_huge = len(sizes) >= _ENOUGH and sizes.median() > 1 << 29
        return "most values are over 500 million, as floats or narrower integers would be" if is_huge else None
    if len(values[values.abs() > 1e15].unique()) > 1:  # A mask has one such value.
        return "its values pass 1e15, as float64 would"
    if (~(sizes > 1e-30)).sum() * 2 > len(sizes):
        return "most values are NaN or under 1e-30, as integers would be"
    if len(kinds := sizes.unique()) >= _ENOUGH and kinds.quantile(0.75) > 1e12 * kinds.quantile(0.25):
        return "its values spread evenly over many powers of ten, as bytes would"
    if len(sizes) >= _ENOUGH and not low.any() and 0.5 <= sizes.min() <= sizes.max() <= 16:
        return "every second value is 0, as in whole float64 numbers"
    return None
