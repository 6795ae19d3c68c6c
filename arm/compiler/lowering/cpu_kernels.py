"""Splits the calls that stay on the CPU into those that the stock runtime has kernels for, and ours too if it can."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from arm.base.errors import InputError, Unsupported
from arm.base.target import TARGETS, Target
from arm.compiler.lowering.cpu_forms import FORMS
from arm.compiler.lowering.rules import RULES, Lowering, aten, lower_call
from arm.formats.kernels import RESHAPES, has_cpu_kernel, has_own_kernel
from arm.frontend.recurrent import steps_of
from arm.frontend.trace import split
from arm.frontend.trace_recorder import Keep
from arm.ir.attributes import Call
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Origin, Value
from arm.ir.interpreter import evaluate, run
from arm.ir.loops import LOOP_ENDS
from arm.ir.passes import rebuild

_MAX_DEPTH = 4  # Of parts that are split in their turn.
_CALL_BYTES = 300
_OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)
Way = Callable[[list[Tensor]], Any]


def _names_its_dims(x: Tensor | Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> bool:
    return len(dims) == len(shifts)


# What the stock kernels take, where that is less than PyTorch does. An operand may be a Tensor or a Value.
_LIMITS: dict[OpOverload, Callable[..., bool]] = {
    aten.convolution.default: lambda x, *_: len(x.shape) <= 4,
    aten.roll.default: _names_its_dims,
    aten.constant_pad_nd.default: lambda x, pad, *_: min(pad, default=0) >= 0,
    aten.narrow.default: lambda *_: False,  # It aborts on a negative dimension, which a slice takes.
    # With integers, these give the sign that C does.
    aten.remainder.Tensor: lambda x, *_: x.dtype.is_floating_point,
    aten.remainder.Scalar: lambda x, *_: x.dtype.is_floating_point,
}


def has_kernel(op: OpOverload, args: Sequence[Any]) -> bool:
    """A custom operator brings its own. A change of dim order becomes a copy, whose order the writer sets."""
    if op.namespace not in ("aten", "prims"):
        return op.namespace != "dim_order_ops"
    return has_cpu_kernel(op) and (op not in _LIMITS or _LIMITS[op](*args))


def _is_loop(target: Target, op: OpOverload, args: Sequence[Any]) -> bool:
    return steps_of(op, args) > target.max_unrolled_steps


def stays_whole(target: Target, op: OpOverload, args: Sequence[Any]) -> bool:
    """Whether the tracer should keep a call for the CPU. It would unroll a loop."""
    return has_kernel(op, args) or _is_loop(target, op, args)


def _can_run(node: Node[Call]) -> bool:
    return has_kernel(node.attrs.target, node.attrs.bind(node.inputs)[0])


def _runs_on_both(node: Node[Call]) -> bool:
    return _can_run(node) and has_own_kernel(node.attrs.target, *node.attrs.bind(node.inputs), node.outputs)


def cannot_run(origin: Origin, reason: str) -> InputError:
    return InputError(
        f"{origin.source or 'The model'}: {origin.op} cannot run. It is not delegated ({reason}), and ExecuTorch has "
        "no kernel for it. Write it with other operators, or as a custom operator with its own kernel."
    )


def _by_pytorch(node: Node[Call], operands: list[Tensor]) -> Any:
    args, kwargs = node.attrs.bind(operands)
    return node.attrs.target(*args, **kwargs)


def _by_form(node: Node[Call], operands: list[Tensor]) -> Any:
    args, kwargs = node.attrs.bind(operands)
    return FORMS[node.attrs.target](*args, **kwargs)


def _in_float32(node: Node[Call], operands: list[Tensor]) -> list[Tensor]:
    results = tree_leaves(_by_pytorch(node, [x.float() if x.dtype in _OTHER_FLOATS else x for x in operands]))
    return [y.to(value.dtype) for y, value in zip(results, node.outputs)]


def _by_rule(node: Node, wanted: int, operands: list[Tensor]) -> list[Tensor]:
    """Our rule gives TOSA, and the built-in TOSA operators are plain PyTorch."""
    b = Lowering(TARGETS["TOSA-1.0+FP+bf16"], quantized=False)
    b.wanted = wanted
    types = [b.inner_dtype(value.dtype) for value in node.inputs]
    inputs = [Value(v.shape, to) if v.data is None else b.convert(v, to) for v, to in zip(node.inputs, types)]
    graph = b.graph(inputs, lower_call(b, node, inputs)[:wanted])
    results = run(graph, [x.to(dtype) for x, dtype in zip(operands, types)])
    return [y.to(value.dtype) for y, value in zip(results, node.outputs)]


def _splits(node: Node[Call], wanted: int, ways: Sequence[Way], keep: Keep) -> Iterator[Graph]:
    """Each graph gives at least the first `wanted` results."""
    for way in ways:
        with suppress(Unsupported):
            if (parts := split(node, way, keep)) and len(parts.outputs) >= wanted:
                yield parts


def _stock_parts(node: Node[Call], wanted: int) -> Graph | None:
    if _can_run(node):
        return None
    ways = [partial(_by_pytorch, node), *[partial(_by_rule, node, wanted)] * (node.attrs.target in RULES)]
    for parts in _splits(node, wanted, ways, has_kernel):
        if all(map(_can_run, parts.nodes)):
            return parts
    raise cannot_run(node.origin, node.reason)


def _looped(node: Node[Call], target: Target) -> Graph:
    """The rule's loop, with calls in the place of each TOSA operator."""
    b = Lowering(target, quantized=False)
    b.origin = node.origin
    inputs = [x if x.data is not None else Value(x.shape, x.dtype) for x in node.inputs]
    results = lower_call(b, node, [b.convert(x, b.inner_dtype(x.dtype)) for x in inputs])
    results = [b.convert(y, like.dtype) for y, like in zip(results, node.outputs)]

    def as_calls(b: Builder, step: Node, *operands: Value) -> list[Value] | None:
        if step.op in LOOP_ENDS:
            return None
        calls = split(step, partial(evaluate, step), has_kernel)
        assert calls
        return _inlined(b, calls, step, operands)

    graph = b.graph([x for x in inputs if x.data is None], results)
    return rebuild(graph, Builder(target, simplify=False), as_calls)


def _inlined(b: Builder, parts: Graph, node: Node, operands: Sequence[Value]) -> list[Value]:
    varying = (x for x, before in zip(operands, node.inputs) if before.data is None)
    return rebuild(parts, b, None, dict(zip(parts.inputs, varying))).outputs


def _common_parts(target: Target, depth: int, node: Node[Call], wanted: int) -> Graph | None:
    """Calls that both runtimes take, or None if it is one already. Raises Unsupported."""
    if _runs_on_both(node):
        return None
    op, dtypes = node.attrs.target, {value.dtype for value in node.inputs}
    ways: list[Way] = [partial(_by_pytorch, node), *[partial(_by_rule, node, wanted)] * (op in RULES)]
    if op in FORMS:
        ways = [partial(_by_form, node)]
    elif not dtypes.isdisjoint(_OTHER_FLOATS):
        ways = [partial(_in_float32, node)]

    def keep(each: OpOverload, args: Sequence[Any]) -> bool:
        if each is op:
            return op in FORMS or not dtypes.isdisjoint(_OTHER_FLOATS)
        return each in FORMS or each in RULES or (has_kernel(each, args) and has_own_kernel(each, args, {}, ()))

    def is_itself(part: Node[Call]) -> bool:
        return part.attrs == node.attrs and [*map(str, part.inputs)] == [*map(str, node.inputs)]

    found = []
    for parts in _splits(node, wanted, ways, keep) if depth < _MAX_DEPTH and op.namespace == "aten" else ():
        with suppress(Unsupported):
            if not any(map(is_itself, parts.nodes)):
                found.append(_replace_calls(parts, target, partial(_common_parts, target, depth + 1)))
        if found and torch.int64 in dtypes:  # A rule would hold it in 32 bits.
            break
    if not found:
        raise Unsupported(f"our runtime has no kernel for {op}")
    return min(found, key=_bytes_taken)


def _bytes_taken(graph: Graph) -> int:
    """Of flash and of RAM. Time goes with the results' sizes too."""
    calls = [node for node in graph.nodes if node.attrs.target not in RESHAPES]
    constants = {x for node in calls for x in node.inputs if x.data is not None}
    return sum(x.nbytes for x in (*constants, *(y for node in calls for y in node.outputs))) + _CALL_BYTES * len(calls)


def _replace_calls(graph: Graph, target: Target, parts_of: Callable[[Node, int], Graph | None]) -> Graph:
    needed = {*graph.users(), *graph.outputs}

    def rewrite(b: Builder, node: Node, *inputs: Value) -> list[Value] | None:
        wanted = max((at for at, value in enumerate(node.outputs, 1) if value in needed), default=1)
        if node.op != "call" or not (parts := parts_of(node, wanted)):
            return None
        for part in parts.nodes:
            part.reason = node.reason
        return _inlined(b, parts, node, inputs)

    return rebuild(graph, Builder(target, simplify=False), rewrite)


def split_cpu_calls(graph: Graph, target: Target) -> Graph:
    def parts_of(node: Node[Call], wanted: int) -> Graph | None:
        if _is_loop(target, node.attrs.target, node.attrs.bind(node.inputs)[0]):
            with suppress(Unsupported):  # Such as for weights that are inputs.
                return split_cpu_calls(_looped(node, target), target)
        if target.core:
            with suppress(Unsupported):
                return _common_parts(target, 0, node, wanted)
        return _stock_parts(node, wanted)

    return _replace_calls(graph, target, parts_of)
