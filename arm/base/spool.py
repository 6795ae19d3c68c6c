"""A list that keeps only its first few megabytes in memory."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO, Generic, TypeVar

T = TypeVar("T")
_KEPT_BYTES = 16 << 20


class Spool(Generic[T]):
    def __init__(self) -> None:
        self._items: list[tuple[T] | int] = []  # The item, or its offset in the file.
        self.nbytes = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append(self, item: T, nbytes: int) -> None:
        self.nbytes += nbytes + 1024
        if self.nbytes <= _KEPT_BYTES:
            return self._items.append((item,))
        self._items.append(self._file.seek(0, 2))
        pickle.dump(item, self._file)

    def rearrange(self, order: Iterable[int]) -> None:
        """An index may be left out or repeated."""
        self._items = [self._items[at] for at in order]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[T]:
        for item in self._items:
            if isinstance(item, int):
                self._file.seek(item)
            yield pickle.load(self._file) if isinstance(item, int) else item[0]
