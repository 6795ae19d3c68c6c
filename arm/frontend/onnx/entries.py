"""What the entries of the operator table share.

An entry is a function of torch calls. It gets a node's inputs in order, and its attributes by ONNX's names, so it
refuses any that it does not list. An input that it lists after the `/` must be constant, and comes as Python numbers.
An entry that lists `opset` or `outputs` gets the version of the operators or the count of outputs that the node has.
A subgraph comes as a function.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from arm.base.errors import InputError
from arm.frontend.imported import Steps

Entry = Callable[..., Any]
Ints = Sequence[int]

STEPS: ContextVar[Steps] = ContextVar("steps")  # Of the graph that is running.
# By the numbers of TensorProto.DataType.
DTYPES = {1: torch.float32, 2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32, 7: torch.int64}
DTYPES |= {9: torch.bool, 10: torch.float16, 11: torch.float64}


class Invalid(InputError):
    """ONNX itself does not allow a node on tensors of these sizes and types."""


def require(condition: bool, cause: str) -> None:
    if not condition:
        raise ValueError(cause)


def dtype_of(number: int) -> torch.dtype:
    require(number in DTYPES, f"ONNX's type number {number} is not supported")
    return DTYPES[number]


def is_constant(x: Tensor) -> bool:
    return STEPS.get().is_constant(x)


def number_or(x: Tensor) -> Any:
    """A single constant as a number, for which PyTorch's operators have simpler forms."""
    return x.item() if x.numel() == 1 and is_constant(x) else x
