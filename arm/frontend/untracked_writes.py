"""Writes that torch.export loses or crashes on, made into ones that it or the search for hidden state can follow."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class WithoutData(TorchFunctionMode):
    """Reads `tensor.data` as `detach()`, and writes it with `copy_()`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is not Tensor.data:
            return func(*args, **(kwargs or {}))
        tensor, *written = args
        if not written:
            return tensor.detach()
        if not _fits(tensor, written[0]):
            raise ValueError("a write to .data changes the tensor's shape or type")
        with torch.no_grad():
            tensor.copy_(written[0])
        return None


def divert_new_buffers(layer: nn.Module) -> None:
    """A buffer that a call makes, fills for the first time or reshapes becomes a plain attribute, which hides it."""
    if not type(layer).__module__.startswith("torch."):
        vars(layer).setdefault("register_buffer", partial(_register, layer))


def _register(layer: nn.Module, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
    if name not in vars(layer) and _fits(layer._buffers.get(name), tensor):
        type(layer).register_buffer(layer, name, tensor, persistent)
    else:
        vars(layer)[name] = tensor


def _fits(old: Tensor | None, new: Tensor | None) -> bool:
    return old is not None and new is not None and (old.shape, old.dtype) == (new.shape, new.dtype)
