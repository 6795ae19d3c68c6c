"""ONNX's branches and loops. They fold or unroll once the sizes are fixed."""

from typing import Any

import torch
from torch import Tensor

from arm.frontend.files import MAX_UNROLLED_STEPS
from arm.frontend.onnx.entries import STEPS, Entry, Ints, Invalid, is_constant, require

_TOO_LONG = f"it takes more than {MAX_UNROLLED_STEPS:,} steps"


def _if(condition: Tensor, /, *, then_branch: Entry, else_branch: Entry) -> Any:
    if is_constant(condition):
        return then_branch() if condition else else_branch()
    steps, results, failures = STEPS.get(), [], []
    origin = steps.recorder.origin
    for branch in (then_branch, else_branch):
        try:
            results.append(branch())
        except Invalid as error:  # The file has no result for an input that takes this branch.
            failures.append(error)
            steps.recorder.origin = origin
    if not results:
        raise failures[0]
    if failures:
        steps.warn(
            f"{origin.source}: this If always takes one branch, as the other does not fit the sizes. {failures[0]}"
        )
        return results[0]
    pairs = list(zip(*results, strict=True))
    require(all(a.shape == b.shape for a, b in pairs), "the model's input chooses between results of different shapes")
    return tuple(torch.where(condition.reshape(()), a, b) for a, b in pairs)


def _loop(trips: Tensor | None, goes_on: Any = None, /, *carried: Any, body: Entry) -> Any:
    require(trips is None or is_constant(trips), "its trip count must not depend on the model's input")
    count, rows = MAX_UNROLLED_STEPS + 1 if trips is None else int(trips), list[Any]()
    has_condition, goes_on = goes_on is not None, torch.tensor(True) if goes_on is None else goes_on
    for step in range(count):
        require(not has_condition or is_constant(goes_on), "its condition must not depend on the model's input")
        if has_condition and not goes_on:
            break
        require(step < MAX_UNROLLED_STEPS, _TOO_LONG)
        goes_on, *results = body(torch.tensor(step), goes_on, *carried)
        carried = tuple(results[: len(carried)])
        rows.append(results[len(carried) :])
    return (*carried, *map(torch.stack, zip(*rows)))


def _scan(
    *tensors: Tensor,
    body: Entry,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Any:
    state, sequences, rows = tensors[:-num_scan_inputs], [], []
    for at, x in enumerate(tensors[-num_scan_inputs:]):
        x = x.movedim(scan_input_axes[at], 0) if scan_input_axes else x
        require(len(x) <= MAX_UNROLLED_STEPS, _TOO_LONG)
        sequences.append(x.unbind()[:: -1 if scan_input_directions and scan_input_directions[at] else 1])
    for parts in zip(*sequences, strict=True):
        results = body(*state, *parts)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    zeros = [0] * len(rows[0])
    columns = zip(zip(*rows), scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return (*state, *(torch.stack(parts[:: -1 if is_reversed else 1], axis) for parts, axis, is_reversed in columns))


CONTROL: dict[str, Entry] = {"If": _if, "Loop": _loop, "Scan": _scan}
