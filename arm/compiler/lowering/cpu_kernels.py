"""Splits the calls that stay on the CPU into those that the runtime has kernels for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from arm.base.errors import InputError, Unsupported
from arm.base.target import TARGETS, Target
from arm.compiler.lowering.rules import RULES, Lowering, aten, lower_call
from arm.formats.kernels import has_cpu_kernel
from arm.frontend.trace import split
from arm.ir.attributes import Call
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Origin, Value
from arm.ir.interpreter import run
from arm.ir.passes import rebuild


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
    """A custom operator brings its own."""
    if op.namespace not in ("aten", "prims"):
        return True
    return has_cpu_kernel(op) and (op not in _LIMITS or _LIMITS[op](*args))


def _can_run(node: Node[Call]) -> bool:
    return has_kernel(node.attrs.target, node.attrs.bind(node.inputs)[0])


def cannot_run(origin: Origin, reason: str) -> InputError:
    return InputError(
        f"{origin.source or 'The model'}: {origin.op} cannot run. It is not delegated ({reason}), and ExecuTorch has "
        "no kernel for it. Write it with other operators, or as a custom operator with its own kernel."
    )


def _by_pytorch(node: Node[Call], operands: list[Tensor]) -> Any:
    args, kwargs = node.attrs.bind(operands)
    return node.attrs.target(*args, **kwargs)


def _by_rule(node: Node, wanted: int, operands: list[Tensor]) -> list[Tensor]:
    """Our rule gives TOSA, and the built-in TOSA operators are plain PyTorch."""
    b = Lowering(TARGETS["TOSA-1.0+FP+bf16"], quantized=False)
    b.wanted = wanted
    types = [b.inner_dtype(value.dtype) for value in node.inputs]
    inputs = [Value(v.shape, to) if v.data is None else b.convert(v, to) for v, to in zip(node.inputs, types)]
    graph = b.graph(inputs, lower_call(b, node, inputs)[:wanted])
    results = run(graph, [x.to(dtype) for x, dtype in zip(operands, types)])
    return [y.to(value.dtype) for y, value in zip(results, node.outputs)]


def _parts(node: Node[Call], wanted: int) -> Graph:
    """The graph gives at least the first `wanted` results."""
    for way in [partial(_by_pytorch, node), *[partial(_by_rule, node, wanted)] * (node.attrs.target in RULES)]:
        try:
            parts = split(node, way, has_kernel)
        except Unsupported:
            continue
        if parts and len(parts.outputs) >= wanted and all(map(_can_run, parts.nodes)):
            return parts
    raise cannot_run(node.origin, node.reason)


def split_cpu_calls(graph: Graph, target: Target) -> Graph:
    needed = {*graph.users(), *graph.outputs}

    def rewrite(b: Builder, node: Node, *inputs: Value) -> list[Value] | None:
        if node.op != "call" or _can_run(node):
            return None
        parts = _parts(node, max((at for at, value in enumerate(node.outputs, 1) if value in needed), default=1))
        for part in parts.nodes:
            part.reason = node.reason
        return rebuild(parts, b, None, dict(zip(parts.inputs, (x for x in inputs if x.data is None)))).outputs

    return rebuild(graph, Builder(target, simplify=False), rewrite)
