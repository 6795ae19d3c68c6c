"""Runs torch.export, explains its failures, and answers questions about the inputs of what it gives."""

import io
import warnings
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, redirect_stderr
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_unflatten

from arm.base.errors import InputError
from arm.frontend.files import check_operator_count
from arm.frontend.hidden_state import Settings, as_buffers, find_hidden_state
from arm.frontend.model import Arguments, Model, blame, tensors_in
from arm.frontend.origins import add_missing_sources
from arm.frontend.recurrent import CountingSteps, WithStandIns, remove_stand_ins
from arm.frontend.untracked_writes import WithoutData

_SPREADS = (1 / 4, 1 / 8, 1 / 8, 1 / 16)  # Standard deviations of noise, as parts of an input's range.


def export(model: Model, notes: list[str], try_strict: bool = True, others: Sequence[Model] = ()) -> ExportedProgram:
    """The model with fixed shapes. Warnings about it go in `notes`. `others` are the program's other methods."""
    notes += model.notes
    if isinstance(model.source, ExportedProgram):
        check_operator_count(model.name, len(model.source.graph.nodes))
        layouts = [fake.is_contiguous() for fake in _inputs(model.source).values()]
        if is_dynamic(model.source):
            notes.append(f"{model.name} has dynamic shapes. It is compiled for the example's alone: {model.signature}.")
        elif layouts == [tensor.is_contiguous() for tensor in model.signature.examples]:
            return model.source
    if any(hasattr(layer, "calculate_qparams") for layer in model.module.modules()):
        raise InputError(f"{model.name}: it is prepared for quantization, and not converted. Call convert_pt2e on it.")
    steps = CountingSteps(model.name)
    with model.evaluating(), _Counter(model.name), steps:  # Far quicker than tracing, and its errors are plainer.
        if not model(model.signature.examples) and not others:
            raise InputError(f"{model.name}: the model returns no tensor. Make forward() return its result.")
    failures, state = [], find_hidden_state(model, others)
    for strict in (False, True)[: 1 + try_strict]:
        try:
            with WithStandIns() if steps.found_long_layer and not strict else nullcontext():
                return _trace(model, strict, state)
        except Exception as error:
            failures.append(error)
    fix = "Change the model until torch.export.export takes it; --debug shows the whole error."
    if "data-dependent" in str(failures[0]):
        fix = "Python cannot branch on a tensor's values in an exported model: use torch.where or torch.cond."
    elif "PackedParams" in str(failures[0]):
        fix = "It was quantized in eager mode. Give the float model, or one that PT2E has quantized."
    raise InputError(f"{model.name}: the model does not export.\n{blame(failures[0])}\n{fix}") from failures[0]


def is_dynamic(exported: ExportedProgram) -> bool:
    return any(not isinstance(size, int) for tensor in _inputs(exported).values() for size in tensor.shape)


def is_quantized(exported: ExportedProgram) -> bool:
    return any(getattr(node.target, "namespace", "") == "quantized_decomposed" for node in exported.graph.nodes)


def example_inputs(exported: ExportedProgram) -> list[torch.Tensor]:
    """The example of each tensor input. Zeros stand in where the program has lost them."""
    if exported.example_inputs:
        return [leaf for leaf in tree_leaves(exported.example_inputs) if isinstance(leaf, torch.Tensor)]
    layouts = ((list(map(int, x.shape)), list(map(int, x.stride())), x.dtype) for x in _inputs(exported).values())
    return [torch.empty_strided(shape, strides, dtype=dtype).zero_() for shape, strides, dtype in layouts]


def input_quantizers(exported: ExportedProgram) -> list[torch.fx.Node | None]:
    """For each tensor input, the call that quantizes it."""
    quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
    return [next((user for user in node.users if user.target is quantize), None) for node in _inputs(exported)]


def spanning_samples(exported: ExportedProgram) -> list[tuple[torch.Tensor, ...]]:
    """The example, and seeded noise within the range of each quantized input. A model that PT2E has converted keeps
    its scales, but the values inside a softmax or a norm need ranges too, and its example may well be all zeros.
    """
    example, generator = tuple(example_inputs(exported)), torch.Generator().manual_seed(0)

    def noise(like: torch.Tensor, quantize: Any, spread: float) -> Any:
        scale, zero_point, least, most = quantize.args[1:5]
        values = torch.empty_like(like).normal_((least + most) / 2, spread * (most - least), generator=generator)
        return (values.clamp(least, most) - zero_point) * scale

    pairs = list(zip(example, input_quantizers(exported), strict=True))
    spreads = _SPREADS if any(node for _, node in pairs) else ()
    return [example, *(tuple(noise(x, node, spread) if node else x for x, node in pairs) for spread in spreads)]


def noise_between(like: torch.Tensor, bounds: tuple[float, float] | None) -> list[torch.Tensor]:
    """Seeded noise of several strengths. Without bounds, `like` itself as many times."""
    if bounds is None:
        return [like] * len(_SPREADS)
    (low, high), generator = bounds, torch.Generator().manual_seed(like.numel())
    noises = (torch.randn(like.shape, generator=generator) * spread + 0.5 for spread in _SPREADS)
    return [(low + noise.clamp(0, 1) * (high - low)).to(like.dtype) for noise in noises]


def arguments(exported: ExportedProgram, tensors: Iterable[torch.Tensor]) -> Arguments:
    """The args and kwargs of a call with these flat tensors."""
    given = iter(tensors)
    specs: list[Any] = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    flat = [next(given) if isinstance(spec, TensorArgument) else spec.value for spec in specs]
    return cast(Arguments, tree_unflatten(flat, exported.call_spec.in_spec))


def _inputs(exported: ExportedProgram) -> dict[torch.fx.Node, torch.Tensor]:
    """The placeholder of each tensor input, and its fake tensor."""
    names = exported.graph_signature.user_inputs
    nodes = (node for node in exported.graph.find_nodes(op="placeholder") if node.name in names)
    return {node: node.meta["val"] for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)}


def _trace(model: Model, strict: bool, state: Settings) -> ExportedProgram:
    args, kwargs = model.arguments(model.signature.examples)
    # A hook flattens the result and, unlike a wrapper, leaves the paths of the submodules as they are.
    hook = model.module.register_forward_hook(lambda _module, _args, result: tuple(tensors_in(result)))
    try:  # A failed trace prints the graph so far.
        with (
            model.evaluating(),
            as_buffers(model.module, state),
            nullcontext() if strict else WithoutData(),
            redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            exported = torch.export.export(model.module, args, kwargs, strict=strict)
    finally:
        hook.remove()
    remove_stand_ins(exported)
    add_missing_sources(exported, model.module)
    return exported


class _Counter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name, self.count = name, 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        check_operator_count(self.name, self.count)
        return func(*args, **(kwargs or {}))
