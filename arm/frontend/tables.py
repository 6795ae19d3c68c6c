"""Decides which columns of a table are a model's inputs and which is the label, and makes samples of the rows."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from arm.base.errors import InputError
from arm.frontend.labels import LABEL_NAMES
from arm.frontend.signature import Signature, squeezed
from arm.frontend.table_text import Column, read_columns

_INDEX = re.compile(r"|unnamed: \d+|index|idx|row|no\.?|nr\.?|(\w+[_ ])?id", re.I)
_TIME = re.compile(r"(t|ts|time|timestamp|date|datetime|seconds|millis|ms|sample|frame|step)([\W_].*)?", re.I)


class Table(NamedTuple):
    inputs: list[torch.Tensor]  # A batch for each of the model's.
    labels: NDArray[Any] | None
    names: list[str]  # Of the inputs' columns, if they have any.


def read_table(path: Path, signature: Signature, wants_labels: bool, warn: Callable[[str], None]) -> Table:
    """A row is a sample, or else a step of one, as in a recording of a sensor."""
    inputs, label = _choose(path, read_columns(path), signature, warn)
    label = label if wants_labels else None
    for column in (column for column in (*inputs, label) if column and column.fault):
        raise InputError(f"{path}: {column.fault}. Write a number there, or remove the row.")
    values = torch.from_numpy(np.stack([column.values for column in inputs], 1))
    steps = _steps(signature)[len(inputs)]
    if steps == 1:
        _check_order(path, values, inputs, signature)
    count, left_over = divmod(len(values), steps)
    if not count:
        raise InputError(f"{path}: it has {len(values)} rows, but the model takes {steps} ({signature}). Give more.")
    if left_over:
        warn(f"The last rows of {path} do not fill a window of {steps}, so {left_over} are not used.")
    windows, sizes = values[: count * steps].view(count, steps, -1), squeezed(signature.examples[0].shape)
    if steps > 1 and sizes == (len(inputs), steps):
        if steps == len(inputs) and inputs[0].is_named:
            raise InputError(f"{path}: either axis of {signature} may be the columns. Save the samples as a .npy file.")
        windows = windows if steps == len(inputs) else windows.transpose(1, 2)
    parts = windows.reshape(count, -1).split([example.numel() for example in signature.examples], 1)
    batches = [_typed(part, like).reshape(count, *like.shape) for part, like in zip(parts, signature.examples)]
    labels = _window_labels(label.values[: count * steps].reshape(count, steps), signature) if label else None
    return Table(batches, labels, [column.name.lower() for column in inputs if column.name])


def read_label_table(path: Path) -> NDArray[Any]:
    columns = [column for column in read_columns(path) if not _is_index(column)]
    for column in (column for column in columns if column.fault):
        raise InputError(f"{path}: {column.fault}. Write a number there.")
    return np.stack([column.values for column in columns], 1)


def _check_order(path: Path, values: torch.Tensor, columns: list[Column], signature: Signature) -> None:
    """A model has no names for its features, but an example that is a row of the table shows their order."""
    example = torch.cat([each.flatten().double() for each in signature.examples])
    outside = (example - example.clamp(values.amin(0), values.amax(0))).abs() > 1e-4 * example.abs()
    if outside.any() and len(example.unique()) == len(example) > 2:
        for row in values[torch.isclose(values.sort().values, example.sort().values).all(1)][:1]:
            order = ", ".join(str(columns[at]) for at in row.argsort()[example.argsort().argsort()][:8])
            cause = f"one of its rows is the model's example, which has the columns in another order: {order}"
            raise InputError(f"{path}: {cause}{', ...' * (len(columns) > 8)}. Save them in that order.")


def _steps(signature: Signature) -> dict[int, int]:
    """For each number of columns that the model can take, how many rows make a sample."""
    total = sum(example.numel() for example in signature.examples)
    sizes = squeezed(signature.examples[0].shape) if len(signature.examples) == 1 else ()
    widths = [total, *(math.prod(sizes[at:]) for at in range(1, len(sizes))), *sizes[:1] * (len(sizes) == 2)]
    return {width: total // width for width in widths + [1] * (len(sizes) == 1) if width}


def _choose(
    path: Path, columns: list[Column], signature: Signature, warn: Callable[[str], None]
) -> tuple[list[Column], Column | None]:
    """Names decide first. Only then may the values show what a column too many is."""
    widths, named = _steps(signature), {(column.name or "").lower(): column for column in columns}
    own = [named[name.lower()] for name in signature.names if name.lower() in named]
    label = next((named[name] for name in LABEL_NAMES if name in named and named[name] not in own), None)
    if len(own) == len(signature.names) == max(widths) and not any(column.is_text for column in own):
        return own, label
    rest = [column for column in columns if column is not label and not _is_index(column)]
    untimed = [column for column in rest if not _TIME.fullmatch(column.name or "")]
    numbers, texts = [c for c in rest if not c.is_text], [c for c in untimed if c.is_text]
    fits_with_it = len([column for column in numbers if column in untimed]) + 1 in widths
    if label and label is named.get("y") and not label.is_text and "x" in named and ("z" in named or fits_with_it):
        numbers, untimed, label = sorted([*numbers, label], key=columns.index), [*untimed, label], None  # A coordinate.
    if len(numbers) != max(widths):  # Or the model takes the time too.
        numbers = [column for column in numbers if column in untimed]
    if len(numbers) not in widths and len(numbers) > 1 and _rises(numbers[0]):
        is_label_left = not label and len(numbers) - 2 in widths
        if len(numbers) - 1 in widths or is_label_left:
            if not is_label_left and not label and not texts and _holds_classes(numbers[-1], signature):
                cause = f"{numbers[0]} may be an index, or {numbers[-1]} the label"
                raise InputError(f"{path}: {cause}. Name the one that is no input 'index' or 'label' in a header.")
            warn(f"In {path}, {numbers[0]} only rises, so it is taken for an index or a time.")
            numbers = numbers[1:]
    if len(numbers) not in widths and len(numbers) - 1 in widths and not label:
        ends = [numbers[-1], *numbers[:1] * (not numbers[0].is_named)]
        ends = [column for column in ends if _holds_classes(column, signature)]
        ends = [column for column in ends if np.ptp(column.values) or len(ends) == 1]
        if len(ends) == 1:
            warn(f"In {path}, {ends[0]} is taken for the label.")
            numbers.remove(label := ends[0])
    if len(numbers) not in widths:
        aside = "".join(f", and {column} is not numbers" for column in texts[:1])
        cause = f"it has {len(numbers)} columns of inputs{aside}, but the model takes {max(widths)} ({signature})"
        fix = "In a header, name the label or target 'label' and an index 'index', and remove other columns."
        raise InputError(f"{path}: {cause}. {fix if len(numbers) > max(widths) else 'Give a number for each input.'}")
    repeating = [column for column in texts if len(set(column.values)) < len(column.values)]
    if len(repeating) > 1:
        repeating = [column for column in repeating if len(set(column.values)) == signature.class_count()]
    if not label and len(repeating) == 1:
        texts.remove(label := repeating[0])
    if texts:
        warn(f"In {path}, text is no input, so these are not used: {', '.join(map(str, texts))}.")
    return numbers, label


def _is_index(column: Column) -> bool:
    return (
        column.name is not None and bool(_INDEX.fullmatch(column.name)) and (column.position == 1 or column.name != "")
    )


def _rises(column: Column) -> bool:
    """Too regularly or for too long to be chance. One with a name may as well be what the rows are sorted by."""
    steps = np.diff(column.values)
    is_even = len(steps) >= 2 and steps[0] > 0 and np.allclose(steps, steps[0] if len(steps) >= 7 else 1)
    return bool(is_even or (not column.is_named and len(steps) >= 7 and (steps > 0).all()))


def _holds_classes(column: Column, signature: Signature) -> bool:
    classes = signature.class_count()  # One score tells two classes apart, but may as well be a quantity.
    if classes == 1 and column.position == 1:
        return False
    values = column.values
    return bool(((values % 1 == 0) & (values >= 0) & (values <= (classes or 100))).all())


def _typed(values: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """Text has no types, so whole numbers serve either kind of input."""
    return values if example.is_floating_point() or values.frac().any() else values.long()


def _window_labels(labels: NDArray[Any], signature: Signature) -> NDArray[Any]:
    """A batch has one for each row. A window of steps has its most frequent one."""
    if labels.shape[1] in (1, *signature.examples[0].shape[:1]):
        return labels
    counted = (np.unique(row, return_counts=True) for row in labels)
    return np.array([values[counts.argmax()] for values, counts in counted])
