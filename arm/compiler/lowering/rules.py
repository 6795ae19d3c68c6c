"""The table of rules, and how one is applied to a call.

An operator has a `rule`, which builds TOSA, or an `expansion`, which writes it in PyTorch with other operators.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from arm.base.errors import Unsupported
from arm.frontend.trace_decompositions import expansion
from arm.ir.attributes import Call
from arm.ir.builder import Builder, Number
from arm.ir.graph import Node, Value
from arm.ir.interpreter import evaluate

__all__ = ["RULES", "TOO_WIDE", "Lowering", "Number", "aten", "data_of", "expansion", "keeps", "lower_call", "rule"]

aten = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])
TOO_WIDE = "it works with a constant that does not fit in 32 bits"
_HALF_FLOATS = (torch.float16, torch.bfloat16)


class Lowering(Builder):
    """The builder that rules get. `results` are the outputs of the call at hand, as PyTorch types them."""

    results: Sequence[Value] = ()
    wanted = 1  # How many of the first results it takes to cover those that are used.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    @property
    def dtype(self) -> torch.dtype:
        return self.inner_dtype(self.results[0].dtype)

    def inner_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type that stands for a PyTorch type inside a delegate."""
        if dtype == torch.int64:
            return torch.int32
        if dtype == torch.float64 or (dtype.is_floating_point and self.quantized):
            return torch.float32
        if dtype == torch.bfloat16 and not self.target.bfloat16:
            return torch.float32
        return dtype

    def convert(self, x: Value | Number, dtype: torch.dtype) -> Value:
        """A cast as PyTorch means it. TOSA's rounds to nearest, and has no form between floats and bools."""
        if not isinstance(x, Value):
            if dtype == torch.int32 and isinstance(x, int) and not -(1 << 31) <= x < 1 << 31:
                raise Unsupported(TOO_WIDE)
            return Value.constant(torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None).to(dtype))
        if x.data is not None:
            return x if x.dtype == dtype else Value.constant(x.data.to(dtype))
        if x.dtype == dtype:
            return x
        if x.dtype.is_floating_point and dtype == torch.bool:
            return self.elementwise("logical_not", self.elementwise("equal", x, 0))
        if x.dtype.is_floating_point and not dtype.is_floating_point:
            with self.wide():  # Eight bits would not keep more than 256 whole numbers apart.
                down, up = self.elementwise("floor", x), self.elementwise("ceil", x)
                x = self.cast(self.select(self.elementwise("greater_equal", x, 0), down, up), torch.int32)
        elif x.dtype == torch.bool and dtype.is_floating_point and not self.quantized:
            x = self.cast(x, torch.int8)
        elif x.dtype.is_floating_point and dtype != torch.float32:
            x = self.cast(x, torch.float32)
        return self.cast(x, dtype)


RULES: dict[OpOverload, Callable[..., Any]] = {}
_FLOATS_ONLY: set[OpOverload] = set()  # A quantized graph uses a table in their rules' place.


def rule(*ops: OpOverload | OpOverloadPacket, table: bool = False) -> Callable[[Function], Function]:
    """Registers `lower(b, *arguments)`, which gets every argument of the schema, in order, with defaults filled in.

    It returns the result, or a tuple of them, which may leave out trailing ones that it cannot make. They are
    reshaped and cast to what PyTorch gives. A packet stands for all of its overloads over tensors. With `table`, the
    rule is for float targets and for calls that are not functions of one tensor: the others become tables.
    """

    def register(lower: Function) -> Function:
        for op in ops:
            for overload in [op] if isinstance(op, OpOverload) else _tensor_overloads(op):
                RULES[overload] = lower
                _FLOATS_ONLY.update([overload] * table)
        return lower

    return register


def _tensor_overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    overloads = (getattr(packet, name) for name in packet.overloads())
    pure = (op for op in overloads if not op._schema.is_mutable and op._schema.returns)
    return [op for op in pure if str(op._schema.returns[0].type) == "Tensor"]


def keeps(quantized: bool) -> Callable[[OpOverload, tuple[Any, ...]], bool]:
    """Which calls the tracer should leave whole."""

    def keep(op: OpOverload, args: tuple[Any, ...]) -> bool:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        is_function = len(tensors) == 1 and tensors[0].is_floating_point() and torch.Tag.pointwise in op.tags
        is_predicate = op._opname.startswith("is") or op is aten.signbit.default
        return op in RULES or (quantized and is_function and not is_predicate)

    return keep


def data_of(value: Value, what: str) -> Tensor:
    if value.data is None:
        raise Unsupported(f"its {what} must be constant")
    return value.data


def lower_call(b: Lowering, node: Node[Call], inputs: Sequence[Value]) -> list[Value]:
    """The first results of a call, over `inputs` of the delegate's own types."""
    op, found = node.attrs.target, RULES.get(node.attrs.target)
    b.results = node.outputs
    if b.quantized and (found is None or op in _FLOATS_ONLY) and _is_function(node):
        return [b.function(inputs[0], lambda x: evaluate(node, [x])[0].float())]
    if found is None:
        raise Unsupported("there is no rule for this operator")
    if torch.Tag.reduction in op.tags or any(word in op._opname for word in ("norm", "softmax", "attention")):
        # As in PyTorch, sums of half floats and of their squares are made in float32, where they do not overflow.
        inputs = [b.convert(x, torch.float32) if x.dtype.is_floating_point else x for x in inputs]
        b.results = [Value(y.shape, torch.float32) if y.dtype in _HALF_FLOATS else y for y in node.outputs]
    args, kwargs = node.attrs.bind(inputs)
    rest = (kwargs.get(formal.name, formal.default_value) for formal in op._schema.arguments[len(args) :])
    made = found(b, *args, *rest)
    return [
        b.convert(b.reshape(value, result.shape), b.inner_dtype(result.dtype))
        for value, result in zip(made if isinstance(made, tuple) else (made,), node.outputs)
    ]


def _is_function(node: Node[Call]) -> bool:
    op = node.attrs.target
    is_pointwise = torch.Tag.pointwise in op.tags or op in RULES
    floats = all(value.dtype.is_floating_point for value in (*node.inputs, *node.outputs))
    is_square = op is aten.pow.Tensor_Scalar and node.attrs.args[1] == 2  # A product is exact, and can stay wide.
    return is_pointwise and floats and len(node.inputs) == len(node.outputs) == 1 and not is_square
