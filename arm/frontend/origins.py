"""Finds the line of the user's for each operator, even in layers that only PyTorch calls, as in an nn.Sequential."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from arm.ir.graph import Origin

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_TORCH = tuple(torch.__path__)
_made_at = WeakIdKeyDictionary()  # A line of a stack trace for each module.


def origin_of(node: torch.fx.Node) -> Origin:
    """The innermost line that is the user's; failing that, PyTorch's own."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if not frame[0].startswith(_TORCH) and "/torch/" not in frame[0]]
    source = ":".join((users or frames)[-1]) if frames else ""
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    in_float = node.meta.get("custom", {}).get("arm_float", False)
    return Origin(str(node.target), source, modules[-1][0] if modules else "", in_float=in_float)


@contextmanager
def noting_where_layers_are_made() -> Iterator[None]:
    """The line that makes a layer's weights or, if it has none, that adds it to its parent."""

    def note(layer: nn.Module | None) -> None:
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code.co_filename.startswith(_TORCH):
            frame = frame.f_back
        if frame and layer is not None and layer not in _made_at:
            _made_at[layer] = f'File "{frame.f_code.co_filename}", line {frame.f_lineno}, in <model>\n'

    hooks = nn.modules.module
    with (
        hooks.register_module_parameter_registration_hook(lambda layer, _name, _parameter: note(layer)),
        hooks.register_module_module_registration_hook(lambda _parent, _name, layer: note(layer)),
    ):
        yield


def add_missing_sources(exported: torch.export.ExportedProgram, model: nn.Module) -> None:
    """Puts that line at the outer end of each stack trace, where any line that really ran outranks it."""
    layers = dict(model.named_modules(remove_duplicate=False))
    for node in exported.graph.nodes:
        stack = (layers.get(path) for path, _ in reversed((node.meta.get("nn_module_stack") or {}).values()))
        line = next((_made_at[layer] for layer in stack if layer is not None and layer in _made_at), "")
        if line and node.meta.get("stack_trace"):
            node.meta["stack_trace"] = line + node.meta["stack_trace"]
