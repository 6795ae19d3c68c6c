"""Stores 4-D inputs channels-last for a target that wants that, without changing what the model computes."""

import torch
from torch import Tensor

from arm.frontend.model import Model
from arm.ir.program import Method

_CHANNELS_LAST = (0, 2, 3, 1)
_TOLERANCE = 0.01  # PyTorch sums in another order for each layout, which may tip a rounding or an argmax.


def _laid(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def with_channels_last(model: Model) -> Model | None:
    """None if its inputs lie like that already."""
    examples = model.signature.examples
    laid = tuple(map(_laid, examples))
    return None if all(x is y for x, y in zip(examples, laid)) else model.with_example(laid)


def agree(first: Model, second: Model) -> bool:
    """A model sees its input's layout through `as_strided`, or through a write to what may be a view or a copy."""

    def results(model: Model) -> list[Tensor]:
        with model.evaluating():
            outputs = model(model.signature.examples)
        return [y.to(torch.promote_types(y.dtype, torch.float64)).nan_to_num(0, 0, 0) for y in outputs]

    return all((x - y).norm() <= _TOLERANCE * x.norm() for x, y in zip(results(first), results(second)))


def store_channels_last(method: Method) -> None:
    """The graph means the same, since only the CPU's calls and a delegate's edge look at a value's layout."""
    for value in method.inputs:
        if not _laid(torch.empty(value.shape, device="meta")).is_contiguous():
            value.dim_order = _CHANNELS_LAST
