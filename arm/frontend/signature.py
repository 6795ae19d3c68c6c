"""Fits data, in whatever form it was saved, to the inputs of a model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch

from arm.base.errors import InputError
from arm.frontend.arrays import Array, chunks, describe, from_numpy, whole
from arm.frontend.labels import CLASS_LIST_NAMES, LABEL_NAMES, numbered
from arm.ir.graph import Quant, dtype_name
from arm.ir.memory import dequantized, quantized

Inputs = tuple[torch.Tensor, ...]
INPUT_NAMES = ("pixel_values", "x", "data", "inputs", "input", "images", "features")


class Sample(NamedTuple):
    inputs: Inputs
    labels: torch.Tensor | None = None  # The right class of each row of the first output. Floats are no classes.


@dataclass(frozen=True)
class Signature:
    """A model's tensor inputs. Each example gives a shape, a type and a layout."""

    names: tuple[str, ...]
    examples: Inputs
    sample_rate: int | None = None  # Of a model that takes sound, if it is known.
    class_count: Callable[[], int | None] = field(default=lambda: None, compare=False)  # It may run the model.
    quants: tuple[Quant | None, ...] = ()  # Of a model that takes quantized integers. Floats are converted for it.
    is_noise: bool = False  # Nobody gave the examples.

    @property
    def in_floats(self) -> "Signature":
        """For data that is measured in the units that the integers stand for."""
        pairs = zip_longest(self.examples, self.quants)
        return replace(self, examples=tuple(dequantized(x, quant) if quant else x for x, quant in pairs), quants=())

    def __str__(self) -> str:
        return ", ".join(f"{name}: {describe(example)}" for name, example in zip(self.names, self.examples))

    def samples(self, data: Any, where: str, warn: Callable[[str], None] = lambda _: None) -> Iterator[Sample]:
        """The samples in `data`: one, a batch or a list of them. `where` names the data in errors."""
        if isinstance(data, list) and self._is_list_of_samples(data):
            for index, item in enumerate(data):
                yield from self.samples(item, f"{where}[{index}]", warn)
            return
        arrays, labels = self.arrays(data, where)
        counts = [self._count(index, array, where) for index, array in enumerate(arrays)]
        if len(set(counts)) > 1:
            raise InputError(f"{where}: its inputs have {counts} samples. Give each input the same number.")
        count = counts[0] if counts else 1
        if isinstance(labels, np.ndarray):
            is_text = labels.dtype.kind in "OSU"
            labels = numbered(labels.astype(str), self.class_count(), where, warn) if is_text else from_numpy(labels)
        rows = repeat(None) if labels is None else _label_rows(labels, count, where)
        places = [f"{where}: {name}" for name in self.names]
        for _, label, *parts in zip(range(count), rows, *(chunks(array, count) for array in arrays)):
            yield Sample(tuple(map(_fit, parts, self.examples, places, chain(self.quants, repeat(None)))), label)

    def arrays(self, data: Any, where: str) -> tuple[list[Array], Any]:
        """One array for each input, and the labels if there are any."""
        if isinstance(data, Mapping):
            return self._by_name(data, where)
        if isinstance(data, tuple | list) and len(data) > 1 and self._is_label(data[-1]):
            is_named = len(data) == 2 and isinstance(data[0], Mapping)
            first = self._by_name(data[0], where)[0] if is_named else arrays_in(data[:-1])
            if len(first) == len(self.names):
                return first, _as_labels(data[-1])
        arrays = arrays_in(data)
        if len(arrays) != len(self.names):
            cause = f"it has {len(arrays)} tensors, but the model takes {len(self.names)} ({self})"
            raise InputError(f"{where}: {cause}. Save one tensor for each input.")
        return arrays, None

    def _is_label(self, data: Any) -> bool:
        """Floats that the model could take are an input too many."""
        if isinstance(data, list) and data:
            return all(type(item) in (int, float, str) for item in data)
        if not (arrays := arrays_in(data)) or isinstance(data, tuple | Mapping):
            return type(data) in (int, float) or isinstance(data, np.ndarray)
        dtype = arrays[0].dtype
        is_float = dtype.is_floating_point if isinstance(dtype, torch.dtype) else dtype.kind == "f"
        return len(arrays[0].shape) <= 2 and not (is_float and any(_fitting(arrays[0], x) for x in self.examples))

    def _is_list_of_samples(self, data: list[Any]) -> bool:
        counts = [len(arrays_in(item)) for item in data]
        if not self.names:  # Each item is a call.
            return bool(data)
        if not data or sum(counts) == len(self.names) or min(counts) < len(self.names):
            return False
        is_pair = len(data) == 2 and self._is_label(data[1]) and not _fitting(arrays_in(data[1])[0], self.examples[0])
        return not is_pair

    def _by_name(self, given: Mapping[Any, Any], where: str) -> tuple[list[Array], Any]:
        names = [name.lower() for name in self.names]
        data = {str(key).lower(): value for key, value in given.items()}
        if len(data) < len(given):  # Some differ only in case.
            data, names = dict(given), list(self.names)
        label_key = next((key for key in LABEL_NAMES if key in data and key not in names), None)
        keys = [key for key in data if key != label_key and arrays_in(data[key])]
        counted = ([f"{prefix}_{i}" for i in range(len(names))] for prefix in ("input", "arr"))
        fitting = [key for key in keys if any(map(_fitting, arrays_in(data[key]), self.examples))]
        alone = (each for each in (keys, fitting) if len(each) == 1)
        for choice in [names, *counted, *([name] for name in INPUT_NAMES), *alone]:
            arrays = arrays_in([data.get(key) for key in choice])
            if len(arrays) == len(names):
                if choice[:1] == ["arr_0"] and len(data) > len(choice) and not label_key:  # As a tuple's are.
                    return self.arrays(tuple(data.values()), where)
                classes = next((data[key] for key in CLASS_LIST_NAMES if key in data), None)
                return arrays, _as_labels(data[label_key], classes) if label_key else None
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


def check_input(tensor: torch.Tensor, what: str) -> None:
    """An additive mask, which has only 0 and -inf, is the one input that need not be finite."""
    if not (
        tensor.is_floating_point() and tensor.numel() and tensor.max() <= 0 and tensor[tensor != 0].isneginf().all()
    ):
        check_finite(tensor, what)


def arrays_in(data: Any) -> list[Array]:
    """The arrays in nested tuples, lists and dicts, in order. Other values are constants of the model."""
    if isinstance(data, Array):
        return [data]
    if hasattr(data, "__array__"):
        return [from_numpy(array)] if (array := np.asarray(data)).dtype.kind in "biufc" else []
    items = data.values() if isinstance(data, Mapping) else data if isinstance(data, tuple | list) else ()
    return [array for item in items for array in arrays_in(item)]


def class_count(outputs: Sequence[torch.Tensor]) -> int | None:
    """If the first output can be the scores of classes."""
    is_scores = outputs and outputs[0].is_floating_point() and outputs[0].dim() and len(squeezed(outputs[0].shape)) <= 1
    return outputs[0].numel() if is_scores else None


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _fit(tensor: torch.Tensor, example: torch.Tensor, what: str, quant: Quant | None) -> torch.Tensor:
    if quant and tensor.is_floating_point():
        check_finite(tensor, what)
        floats, tensor = tensor, quantized(tensor, quant, example.dtype)
        ends = torch.iinfo(example.dtype)
        low, high = ((end - quant.zero_point) * quant.scale for end in (ends.min, ends.max))
        if ((floats - floats.clamp(low, high)).abs() > high - low).float().mean() > 0.5:
            cause = f"{what} goes from {floats.min():.4g} to {floats.max():.4g}, far beyond the input's range"
            raise InputError(f"{cause} of {low:.4g} to {high:.4g}. Scale it as for training, or give its integers.")
    fitted = torch.empty_like(example).copy_(tensor.reshape(example.shape))
    given, wanted = dtype_name(tensor.dtype), dtype_name(example.dtype)
    if tensor.is_floating_point() != example.is_floating_point():
        raise InputError(f"{what} is {given}, but the model takes {wanted}. Convert and scale it as for training.")
    if not example.is_floating_point() and not torch.equal(fitted.long(), tensor.reshape(example.shape).long()):
        raise InputError(f"{what} has {given} values that do not fit the model's {wanted}. Check it.")
    check_input(fitted, what)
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
    if len(given) != len(wanted) and squeezed(given) == squeezed(wanted):
        return 1
    return given[0] if given and squeezed(given[1:]) == squeezed(wanted) else 0


def _as_labels(labels: Any, classes: Any = None) -> Any:
    """Names are numbered by their place in `classes`, where that has them all."""
    if labels is None or isinstance(labels, Array):
        return labels
    labels = np.asarray(labels)
    places = {name: at for at, name in enumerate(classes)} if isinstance(classes, list | tuple | np.ndarray) else {}
    is_listed = labels.dtype.kind == "U" and set(labels.flat) <= set(places)
    return np.array([places[name] for name in labels.flat]) if is_listed else labels


def _label_rows(labels: Array, count: int, where: str) -> torch.Tensor:
    if math.prod(labels.shape) % count or not math.prod(labels.shape):
        raise InputError(f"{where}: it has {count} samples, but labels of shape {list(labels.shape)}. Give one each.")
    rows = whole(labels).reshape(count, -1)
    return rows if rows.is_floating_point() and rows.frac().any() else rows.long()
