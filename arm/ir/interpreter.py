"""Runs a graph at any stage, so that constants fold, ranges are measured and passes are tested.

Beside TOSA's operators, a real-valued graph has these. Quantization, or `arm/compiler/passes/sums.py`, removes them.

    function      fn(x), element by element. It becomes a table.
    sum           the sum over `axes`, which are kept, times `factor`. A `reduce_sum` may have a factor too.
    to_integer    real to integer by `quant`, which the model itself chose.
    from_integer  the reverse.
    reinterpret   the same memory, between a value with a dim order and one in the shape in which it is stored.

A `cast` with the attribute `fits` never wraps.
Two attributes are hints for quantization: `wide` (the node wants 16-bit inputs) and `logits` (a softmax reads them).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from arm.ir import builtin
from arm.ir.graph import Graph, InputRef, Node, Quant, Value


def quantized(x: Tensor, quant: Quant, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    steps = (x.double() / quant.scale).nan_to_num(0.0).round() + quant.zero_point
    return steps.clamp(limits.min, limits.max).to(dtype)


def dequantized(x: Tensor, quant: Quant) -> Tensor:
    return (x.float() - quant.zero_point) * quant.scale


def call_arguments(node: Node, operands: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a `call`, with `operands` in the places of its tensors."""
    return tree_map_only(InputRef, lambda o: operands[o.index], (node.attrs["args"], node.attrs["kwargs"]))


def _call(node: Node, *operands: Tensor) -> tuple[Tensor, ...]:
    target = node.attrs["target"]
    if "body_graph" in node.attrs:
        return _loop(node, *operands)
    args, kwargs = call_arguments(node, operands)
    if target is torch.ops.aten.view.default:  # Our values have no strides, so any of them can be viewed.
        target = torch.reshape
    elif target is torch.ops.aten.as_strided.default:
        args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
    return tuple(leaf for leaf in tree_leaves(target(*args, **kwargs)) if isinstance(leaf, Tensor))


def loop_steps(node: Node, operands: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """What a while_loop holds at each test of its condition."""
    for _ in range(builtin.MAX_LOOP_STEPS):
        yield operands
        if not run(node.attrs["cond_graph"], operands)[0]:
            return
        operands = run(node.attrs["body_graph"], operands)
    raise builtin.endless(node)


def _loop(node: Node, *operands: Tensor) -> tuple[Tensor, ...]:
    *_, last = loop_steps(node, operands)
    return tuple(last)


def _reinterpret(node: Node, x: Tensor) -> Tensor:
    if order := node.inputs[0].dim_order:
        return x.permute(order)
    order = node.output.dim_order or ()
    return x.permute([order.index(axis) for axis in range(len(order))])


def _quant(value: Value) -> Quant:
    assert value.quant is not None
    return value.quant


_OPERATORS: dict[str, Callable[..., Any]] = {
    "call": _call,
    "reinterpret": _reinterpret,
    "while_loop": _loop,
    "function": lambda node, x: node.attrs["fn"](x),
    "sum": lambda node, x: x.sum(node.attrs["axes"], keepdim=True) * node.attrs["factor"],
    "reduce_sum": lambda node, x: builtin.OPERATORS[node.op](node, x) * node.attrs.get("factor", 1),
    "to_integer": lambda node, x: quantized(x, node.attrs["quant"], node.output.dtype),
    "from_integer": lambda node, x: dequantized(x, node.attrs["quant"]),
    "quantize": lambda node, x: quantized(x, _quant(node.output), node.output.dtype),
    "dequantize": lambda node, x: dequantized(x, _quant(node.inputs[0])),
}


def evaluate(node: Node, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    result = (_OPERATORS.get(node.op) or builtin.OPERATORS[node.op])(node, *operands)
    return (result,) if isinstance(result, Tensor) else tuple(result)


Visitor = Callable[[Value, Tensor], Tensor]


def _last_reads(graph: Graph) -> Iterator[list[Value]]:
    """For each node, the values that nothing reads after it."""
    last = {value: node for node in graph.nodes for value in node.inputs}
    for value in graph.outputs:
        last.pop(value, None)
    for node in graph.nodes:
        yield [value for value in set(node.inputs) if last.get(value) is node]


def run(graph: Graph, inputs: Sequence[Tensor], visit: Visitor = lambda _, tensor: tensor) -> list[Tensor]:
    """`visit` sees each input and each result, and what it returns is used in its place."""
    tensors = {value: visit(value, tensor) for value, tensor in zip(graph.inputs, inputs, strict=True)}

    def read(value: Value) -> Tensor:
        return tensors[value] if value.data is None else value.data

    for node, dead in zip(graph.nodes, _last_reads(graph)):
        for value, tensor in zip(node.outputs, evaluate(node, [read(v) for v in node.inputs]), strict=True):
            tensors[value] = visit(value, tensor)
        for value in dead:
            tensors.pop(value, None)
    return [read(value) for value in graph.outputs]
