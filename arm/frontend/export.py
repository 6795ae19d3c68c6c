"""Runs torch.export, and explains its failures."""

import io
import warnings
from contextlib import redirect_stderr
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._python_dispatch import TorchDispatchMode

from arm.base.errors import InputError
from arm.frontend.limits import check_operator_count
from arm.frontend.model import Model, blame, tensors_in
from arm.frontend.sources import add_missing_sources


def export(model: Model, notes: list[str], try_strict: bool = True, needs_result: bool = True) -> ExportedProgram:
    """The model with fixed shapes. Warnings about it go in `notes`."""
    if isinstance(model.source, ExportedProgram):
        check_operator_count(model.name, len(model.source.graph.nodes))
        if any(map(_is_training, model.source.graph.nodes)):
            notes.append(f"{model.name} was exported in training mode. Call eval() on the model and export it again.")
        if is_dynamic(model.source):
            notes.append(f"{model.name} has dynamic shapes. It is compiled for the example's alone: {model.signature}.")
        elif _input_layouts(model.source) == [tensor.is_contiguous() for tensor in model.signature.examples]:
            return model.source
    if any(hasattr(layer, "calculate_qparams") for layer in model.module.modules()):
        raise InputError(f"{model.name}: it is prepared for quantization, and not converted. Call convert_pt2e on it.")
    with model.evaluating(), _Counter(model.name):  # Far quicker than tracing, and its errors are plainer.
        if not model(model.signature.examples) and needs_result:
            raise InputError(f"{model.name}: the model returns no tensor. Make forward() return its result.")
    failures = []
    for strict in (False, True)[: 1 + try_strict]:
        try:
            return _trace(model, strict, notes)
        except Exception as error:
            failures.append(error)
    fix = "Change the model until torch.export.export takes it; --debug shows the whole error."
    if "data-dependent" in str(failures[0]):
        fix = "Python cannot branch on a tensor's values in an exported model: use torch.where or torch.cond."
    elif "PackedParams" in str(failures[0]):
        fix = "It was quantized in eager mode. Give the float model, or one that PT2E has quantized."
    raise InputError(f"{model.name}: the model does not export.\n{blame(failures[0])}\n{fix}") from failures[0]


def is_dynamic(exported: ExportedProgram) -> bool:
    return any(not isinstance(size, int) for tensor in _inputs(exported) for size in tensor.shape)


def is_quantized(exported: ExportedProgram) -> bool:
    return any(getattr(node.target, "namespace", "") == "quantized_decomposed" for node in exported.graph.nodes)


def _is_training(node: torch.fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    if schema is None or not ("dropout" in schema.name or "batch_norm" in schema.name):
        return False
    given = dict(zip((formal.name for formal in schema.arguments), node.args))
    return bool((given.get("train") and given.get("p")) or (given.get("training") and given.get("running_mean")))


def _inputs(exported: ExportedProgram) -> list[torch.Tensor]:
    names = {name for name in exported.graph_signature.user_inputs if isinstance(name, str)}
    values = (node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder") if node.name in names)
    return [value for value in values if isinstance(value, torch.Tensor)]


def _input_layouts(exported: ExportedProgram) -> list[bool]:
    return [tensor.is_contiguous() for tensor in _inputs(exported)]


def _trace(model: Model, strict: bool, notes: list[str]) -> ExportedProgram:
    args, kwargs = model.arguments(model.signature.examples)
    # A hook flattens the result and, unlike a wrapper, leaves the paths of the submodules as they are.
    hook = model.module.register_forward_hook(lambda _module, _args, result: tuple(tensors_in(result)))
    try:  # A failed trace prints the graph so far.
        with model.evaluating(), redirect_stderr(io.StringIO()), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            exported = torch.export.export(model.module, args, kwargs, strict=strict)
    finally:
        hook.remove()
    add_missing_sources(exported, model.module)
    for message in (str(warning.message) for warning in caught):
        if "assigned during export" in message and _remembers(model):
            notes.append(f"{message.split('. ')[0]}, so it is not kept between calls. Use register_buffer for state.")
    return exported


def _remembers(model: Model) -> bool:
    """Some layers assign attributes that only cache their weights."""
    with model.evaluating():
        return not all(map(torch.equal, model(model.signature.examples), model(model.signature.examples)))


class _Counter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.count = name, 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        check_operator_count(self.name, self.count)
        return func(*args, **(kwargs or {}))
