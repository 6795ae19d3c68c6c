"""Fits data, in whatever form it was saved, to the inputs of a model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from arm.base.errors import InputError
from arm.frontend.arrays import Array, StoredArray, chunks, describe, from_numpy, whole
from arm.ir.graph import dtype_name

Inputs = tuple[torch.Tensor, ...]
LABEL_KEYS = ("labels", "label", "y", "targets", "target")


class Sample(NamedTuple):
    inputs: Inputs
    labels: torch.Tensor | None = None  # The right class of each row of the first output.


@dataclass(frozen=True)
class Signature:
    """A model's tensor inputs. Each example gives a shape, a type and a layout."""

    names: tuple[str, ...]
    examples: Inputs

    def __str__(self) -> str:
        return ", ".join(f"{name}: {describe(example)}" for name, example in zip(self.names, self.examples))

    def samples(self, data: Any, where: str) -> Iterator[Sample]:
        """The samples in `data`: one, a batch or a list of them. `where` names the data in errors."""
        if isinstance(data, list) and self._is_list_of_samples(data):
            for index, item in enumerate(data):
                yield from self.samples(item, f"{where}[{index}]")
            return
        arrays, labels = self.arrays(data, where)
        counts = [self._count(index, array, where) for index, array in enumerate(arrays)]
        if len(set(counts)) > 1:
            raise InputError(f"{where}: its inputs have {counts} samples. Give each input the same number.")
        count = counts[0] if counts else 1
        rows = repeat(None) if labels is None else _label_rows(labels, count, where)
        places = [f"{where}: {name}" for name in self.names]
        for _, label, *parts in zip(range(count), rows, *(chunks(array, count) for array in arrays)):
            yield Sample(tuple(map(_fit, parts, self.examples, places)), label)

    def arrays(self, data: Any, where: str) -> tuple[list[Array], Array | None]:
        """One array for each input, and the labels if there are any."""
        if isinstance(data, Mapping):
            return self._by_name(data, where)
        if isinstance(data, tuple | list) and len(data) == 2 and _is_label(data[1]):
            first = self._by_name(data[0], where)[0] if isinstance(data[0], Mapping) else arrays_in(data[0])
            if len(first) == len(self.names):
                return first, torch.tensor(data[1]) if isinstance(data[1], int) else arrays_in(data[1])[0]
        arrays = arrays_in(data)
        if len(arrays) == len(self.names) + 1 > 1 and _is_label(arrays[-1]):
            return arrays[:-1], arrays[-1]
        if len(arrays) != len(self.names):
            cause = f"it has {len(arrays)} tensors, but the model takes {len(self.names)} ({self})"
            raise InputError(f"{where}: {cause}. Save one tensor for each input.")
        return arrays, None

    def _is_list_of_samples(self, data: list[Any]) -> bool:
        counts = [len(arrays_in(item)) for item in data]
        if not self.names:  # Each item is a call.
            return bool(data)
        if not data or sum(counts) == len(self.names) or min(counts) < len(self.names):
            return False
        is_pair = len(data) == 2 and _is_label(data[1]) and not _fitting(arrays_in(data[1])[0], self.examples[0])
        return not is_pair

    def _by_name(self, data: Mapping[Any, Any], where: str) -> tuple[list[Array], Array | None]:
        label_key = next((key for key in LABEL_KEYS if key in data and key not in self.names), None)
        keys = [key for key in data if key != label_key and arrays_in(data[key])]
        numbered = ([f"{prefix}_{i}" for i in range(len(self.names))] for prefix in ("input", "arr"))
        choices = [list(self.names), *numbered, ["pixel_values"], keys[:1] * (len(keys) == 1)]
        for choice in choices:
            arrays = arrays_in([data.get(key) for key in choice])
            if len(arrays) == len(self.names):
                extra = [key for key in keys if key not in choice]
                if choice[:1] == ["arr_0"] and extra:  # Unnamed arrays are counted as a tuple's are.
                    return self.arrays(tuple(data[key] for key in keys), where)
                labels = data[label_key] if label_key else None
                return arrays, labels if labels is None or isinstance(labels, Array) else torch.as_tensor(labels)
        cause = f"it has {', '.join(map(str, keys[:8])) or 'no tensors'}, but the model takes {self}"
        raise InputError(f"{where}: {cause}. Use those names, or input_0, input_1 and so on.")

    def _count(self, index: int, array: Array, where: str) -> int:
        example = self.examples[index]
        if count := _fitting(array, example):
            return count
        permuted = sorted(array.shape[-3:]) == sorted(example.shape[-3:]) and array.shape[-3:] != example.shape[-3:]
        cause = f"{self.names[index]} has shape {list(array.shape)}, but the model takes {list(example.shape)}"
        fix = "Permute its axes into that order." if permuted else "Give that shape, or a batch of them."
        raise InputError(f"{where}: {cause}. {fix}")


def check_finite(tensor: torch.Tensor, what: str) -> None:
    # A sum is far quicker, and is finite only if all its terms are.
    if tensor.is_floating_point() and not tensor.sum().isfinite() and not tensor.isfinite().all():
        fault = "NaN" if tensor.isnan().any() else "infinity"
        raise InputError(f"{what} holds {fault}. Remove or replace those values.")


def arrays_in(data: Any) -> list[Array]:
    """The arrays in nested tuples, lists and dicts, in order. Other values are constants of the model."""
    if isinstance(data, Array):
        return [data]
    if isinstance(data, np.ndarray | np.generic):
        return [from_numpy(np.asarray(data))]
    items = data.values() if isinstance(data, Mapping) else data if isinstance(data, tuple | list) else ()
    return [array for item in items for array in arrays_in(item)]


def _fit(tensor: torch.Tensor, example: torch.Tensor, what: str) -> torch.Tensor:
    fitted = torch.empty_like(example).copy_(tensor.reshape(example.shape))
    given, wanted = dtype_name(tensor.dtype), dtype_name(example.dtype)
    if tensor.is_floating_point() != example.is_floating_point():
        raise InputError(f"{what} is {given}, but the model takes {wanted}. Convert and scale it as for training.")
    if not example.is_floating_point() and not torch.equal(fitted.long(), tensor.reshape(example.shape).long()):
        raise InputError(f"{what} has {given} values that do not fit the model's {wanted}. Check it.")
    check_finite(fitted, what)
    return fitted


def _fitting(array: Array, example: torch.Tensor) -> int:
    """How many samples like `example` are in `array`; 0 if it has another shape."""
    given, wanted = tuple(array.shape), tuple(example.shape)
    if wanted in (given, (1, *given)):
        return 1
    if given[1:] == wanted:
        return given[0]
    is_batched = len(wanted) > 1 or wanted == (1,)
    if is_batched and given and given[1:] == wanted[1:] and given[0] % wanted[0] == 0:
        return given[0] // wanted[0]
    return 0


def _is_label(data: Any) -> bool:
    if isinstance(data, StoredArray | np.ndarray | np.generic):
        return data.dtype.kind in "iu" and len(data.shape) <= 2
    if isinstance(data, torch.Tensor):
        return not data.is_floating_point() and data.dim() <= 2
    return type(data) is int


def _label_rows(labels: Array, count: int, where: str) -> torch.Tensor:
    if math.prod(labels.shape) % count or not math.prod(labels.shape):
        raise InputError(f"{where}: it has {count} samples, but labels of shape {list(labels.shape)}. Give one each.")
    return whole(labels).reshape(count, -1)
