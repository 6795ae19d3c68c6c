"""Calibration and test data, checked once and then streamed as often as needed."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from arm.base.errors import InputError
from arm.base.spool import Spool
from arm.frontend.data import DataFiles
from arm.frontend.files import ImageFormat
from arm.frontend.signature import Inputs, Sample, Signature

_KEPT_BYTES = 16 << 20  # Data up to this size stays in memory; more is read again for each pass.
_MAX_STREAMED_SAMPLES, _MAX_STREAMED_BYTES = 100_000, 8 << 30


class Samples:
    """Iterates over tuples of input tensors, which are the caller's to change."""

    def __init__(self, read: Callable[[], Iterable[Sample]], images: bool = False) -> None:
        self._read = read
        self._count = size = 0
        self._kept: list[Sample] = []
        self.has_images = images
        self.notes: list[str] = []  # What was assumed or passed over in reading them.
        self.ranges: list[tuple[float, float]] = []  # Of each input.
        self.vary = False  # Some sample differs from the first.
        for sample in read():
            self._count += 1
            size += sum(tensor.nbytes + 1024 for tensor in sample.inputs)
            if size <= _KEPT_BYTES or not self._kept:
                self._kept.append(sample)
            self._observe(sample.inputs)

    @classmethod
    def of(cls, *calls: Sequence[torch.Tensor]) -> "Samples":
        return cls(lambda: (Sample(tuple(inputs)) for inputs in calls))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Inputs]:
        return (sample.inputs for sample in self.labelled())

    def labelled(self) -> Iterator[Sample]:
        for inputs, labels in self._kept if len(self._kept) == self._count else islice(self._read(), self._count):
            yield Sample(tuple(tensor.clone() for tensor in inputs), labels)

    def _observe(self, inputs: Inputs) -> None:
        ranges = [(float(t.min()), float(t.max())) if t.numel() and not t.is_complex() else (0, 0) for t in inputs]
        self.ranges = [(min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(ranges, self.ranges or ranges)]
        self.vary = self.vary or not all(map(torch.equal, inputs, self._kept[0].inputs))


def load_samples(data: Any, signature: Signature, images: ImageFormat, what: str) -> Samples:
    """`data` is a path, a list of paths, a sample, a batch, or an iterable of samples or batches."""
    paths = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(paths, list | tuple) and paths and all(isinstance(path, str | os.PathLike) for path in paths):
        files = DataFiles(map(Path, paths), signature, images, is_test=what == "test_data")
        samples = Samples(lambda: files, files.has_images)
        samples.notes += files.notes
        return samples
    if isinstance(data, tuple | list | Mapping) or hasattr(data, "__array__"):
        return Samples(lambda: signature.samples(data, what))
    if not isinstance(data, Iterable):
        raise InputError(f"{what}: a {type(data).__name__} is not data. Give a path, a batch or an iterable.")

    def read() -> Iterator[Sample]:
        return (sample for at, item in enumerate(data) for sample in signature.samples(item, f"{what}[{at}]"))

    samples = Samples(_spooled(read(), what).__iter__ if isinstance(data, Iterator) else read)
    if not samples:
        raise InputError(f"{what}: it is empty. Give at least one sample.")
    return samples


def _spooled(samples: Iterator[Sample], what: str) -> Spool[Sample]:
    """An iterator can be read only once, and may never end."""
    spool = Spool[Sample]()
    for sample in samples:
        spool.append(
            sample._replace(inputs=tuple(x.clone() for x in sample.inputs)), sum(x.nbytes for x in sample.inputs)
        )
        if len(spool) > _MAX_STREAMED_SAMPLES or spool.nbytes > _MAX_STREAMED_BYTES:
            limit = f"{_MAX_STREAMED_SAMPLES:,} samples or {_MAX_STREAMED_BYTES >> 30} GiB"
            raise InputError(f"{what}: the iterator gives more than {limit}. Take a part of it with itertools.islice.")
    return spool


def only_sample(samples: Iterator[Sample], where: str) -> Inputs:
    first = next(samples)
    if next(samples, None) is not None:
        raise InputError(f"{where}: it has several samples, but the model's input is one. Save just one.")
    return first.inputs
