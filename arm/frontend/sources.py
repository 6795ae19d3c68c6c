"""Gives a line of the user's to layers that only PyTorch's own code calls, such as those of a bare nn.Sequential."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_TORCH = tuple(torch.__path__)
_added_at = WeakIdKeyDictionary()  # A line of a stack trace for each module.


@contextmanager
def noting_where_layers_are_added() -> Iterator[None]:
    def note(_parent: nn.Module, _name: str, layer: nn.Module | None) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_filename.startswith(_TORCH):
            frame = frame.f_back
        if frame and layer is not None:
            _added_at.setdefault(layer, f'File "{frame.f_code.co_filename}", line {frame.f_lineno}, in <model>\n')

    with nn.modules.module.register_module_module_registration_hook(note):
        yield


def add_missing_sources(exported: torch.export.ExportedProgram, model: nn.Module) -> None:
    """Puts that line at the outer end of each stack trace, where any line that really ran outranks it."""
    layers = dict(model.named_modules(remove_duplicate=False))
    for node in exported.graph.nodes:
        stack = (layers.get(path) for path, _ in reversed((node.meta.get("nn_module_stack") or {}).values()))
        line = next((_added_at[layer] for layer in stack if layer is not None and layer in _added_at), "")
        if line and node.meta.get("stack_trace"):
            node.meta["stack_trace"] = line + node.meta["stack_trace"]
