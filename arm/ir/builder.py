"""Appends operators to a graph: it infers shapes, folds constants, and drops what does nothing or is there already."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from arm.base.errors import Unsupported
from arm.base.target import Target
from arm.ir.attributes import Call, InputRef, Limits
from arm.ir.graph import Graph, Node, Origin, Quant, Shape, Value
from arm.ir.interpreter import evaluate
from arm.ir.operators import COMPARISONS, MAX_TENSOR_LIST, MOVEMENT, OPERATORS

Number = bool | int | float
ValueLike = Value | Tensor | Number
Padding = Sequence[tuple[int, int]]


def with_axis(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def inverse(perms: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perms)), key=perms.__getitem__))


def producer(value: Value, *ops: str) -> Node | None:
    """The node that makes `value`, if it is one of `ops`."""
    return value.node if value.node is not None and value.node.op in ops else None


def unreshaped(value: Value) -> Value:
    """What `value` is a reshape of, or itself. The builder never leaves two reshapes in a row."""
    reshape = producer(value, "reshape")
    return reshape.inputs[0] if reshape else value


def is_square(value: Value) -> bool:
    product = producer(value, "mul")
    return product is not None and product.inputs[0] is product.inputs[1]


def scalar_of(value: Value) -> float | None:
    """The one number that fills a constant."""
    if value.data is None or not value.numel:
        return None
    first, last = (value.data[(end,) * value.rank] for end in (0, -1))
    return first.item() if value.numel == 1 or bool(first == last and (value.data == first).all()) else None


class Builder:
    """`quantized` says whether floats will end as integers, which decides how some operators are best written.

    `folds` are the operators that are computed at once if their inputs are constant. Without `simplify`, each node
    that is emitted or copied is appended as it is.
    """

    def __init__(
        self, target: Target, quantized: bool = False, folds: Collection[str] = OPERATORS, simplify: bool = True
    ) -> None:
        self.target, self.quantized, self.folds, self.simplify = target, quantized, folds, simplify
        self.nodes: list[Node] = []
        self.origin = Origin()
        self._wide = False
        self._emitted: dict[Any, Value] = {}

    def graph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        return Graph(list(inputs), self.nodes, list(outputs)).pruned()

    @contextmanager
    def wide(self, wanted: bool = True) -> Iterator[None]:
        """Operators made inside get int16 inputs when they are quantized."""
        before, self._wide = self._wide, self._wide or wanted
        try:
            yield
        finally:
            self._wide = before

    def append(self, node: Node) -> Value:
        """Adds a node that is neither folded nor shared, and gives its first result."""
        self.nodes.append(node)
        return node.outputs[0]

    def insert(self, node: Node) -> Value:
        """Adds a node of one result, unless it folds or an equal one is there already."""
        node.origin, node.wide = self.origin, (node.wide or self._wide) and node.op not in MOVEMENT
        if not self.simplify:
            return self.append(node)
        data = [value.data for value in node.inputs if value.data is not None]
        if len(data) == len(node.inputs) and node.op in self.folds:
            if node.op in MOVEMENT:
                return node.inputs[0].rearranged(lambda x: evaluate(node, [x])[0])
            return Value.constant(evaluate(node, data)[0])
        key = (node.op, node.inputs, node.output.shape, node.output.dtype, node.attrs, node.wide, node.logits)
        return self._emitted.get(key) or self._emitted.setdefault(key, self.append(node))

    def node(
        self,
        op: str,
        *inputs: Value,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        logits: bool = False,
        **attrs: Any,
    ) -> Node:
        """Not yet in the graph. Shape and type default to those of the first input."""
        output = Value(inputs[0].shape if shape is None else tuple(shape), dtype or inputs[0].dtype)
        return Node(op, inputs, (output,), OPERATORS[op].attributes(**attrs), self.origin, logits=logits)

    def emit(self, op: str, *inputs: Value, **details: Any) -> Value:
        return self.insert(self.node(op, *inputs, **details))

    def copy(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """`node` again, over other inputs of the same shapes."""
        first = node.outputs[0]
        if self.simplify and node.op == "reshape":
            return [self.reshape(inputs[0], first.shape)]
        if self.simplify and node.op == "transpose":
            return [self.transpose(inputs[0], node.attrs.perms)]
        if node.op != "call" and len(node.outputs) == 1 and first.quant is None and first.dim_order is None:
            return [self.insert(node.over(*inputs))]
        self.append(node.over(*inputs))
        return list(self.nodes[-1].outputs)

    # On the CPU.

    def call(
        self, target: OpOverload, inputs: Sequence[Value], output: Value, reason: str, *args: Any, **kwargs: Any
    ) -> Value:
        """`args` follow the tensors."""
        attrs = Call(target, (*map(InputRef, range(len(inputs))), *args), kwargs)
        return self.append(Node("call", tuple(inputs), (output,), attrs, self.origin, reason=reason))

    def quantize(self, x: Value, dtype: torch.dtype, quant: Quant) -> Value:
        output = Value(x.shape, dtype, quant, dim_order=x.dim_order)
        return self.append(Node("quantize", (x,), (output,), Limits(), self.origin))

    def dequantize(self, x: Value) -> Value:
        output = Value(x.shape, torch.float32, dim_order=x.dim_order)
        return self.append(Node("dequantize", (x,), (output,), Limits(), self.origin))

    def constant(self, data: ValueLike | Sequence[Any], dtype: torch.dtype | None = None) -> Value:
        return data if isinstance(data, Value) else Value.constant(torch.as_tensor(data, dtype=dtype))

    # Moving data.

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        known = math.prod(size for size in shape if size != -1)
        shape = tuple(x.numel // known if size == -1 else size for size in shape)
        assert math.prod(shape) == x.numel, f"cannot reshape {x.shape} to {shape}"
        if earlier := producer(x, "reshape"):
            x = earlier.inputs[0]
        return x if x.shape == shape else self.emit("reshape", x, shape=shape)

    def transpose(self, x: Value, perms: Sequence[int]) -> Value:
        perms = tuple(axis % x.rank for axis in perms)
        shape = [x.shape[axis] for axis in perms]
        moved = [axis for axis in perms if x.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if earlier := producer(x, "transpose"):
            return self.transpose(earlier.inputs[0], [earlier.attrs.perms[axis] for axis in perms])
        return self.emit("transpose", x, shape=shape, perms=perms)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perms = list(range(x.rank))
        perms.insert(destination % x.rank, perms.pop(source))
        return self.transpose(x, perms)

    def crop(self, x: Value, start: Sequence[int], shape: Sequence[int]) -> Value:
        if tuple(shape) == x.shape:
            return x
        if earlier := producer(x, "slice"):
            return self.crop(earlier.inputs[0], [a + b for a, b in zip(start, earlier.attrs.start)], shape)
        if earlier := producer(x, "concat"):
            axis, at = earlier.attrs.axis, 0
            for part in earlier.inputs:
                if at <= start[axis] and start[axis] + shape[axis] <= at + part.shape[axis]:
                    return self.crop(part, with_axis(start, axis, start[axis] - at), shape)
                at += part.shape[axis]
        return self.emit("slice", x, shape=shape, start=tuple(start))

    def slice(self, x: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
        axis, count = axis % x.rank, len(range(start, stop, step))
        if step == 1 or count <= 1:
            return self.crop(x, with_axis((0,) * x.rank, axis, start), with_axis(x.shape, axis, count))
        # TOSA has no strides: group the elements by `step`, and take one of each group.
        x = self.pad_axis(x, axis, 0, max(0, count * step - x.shape[axis]))
        first = min(start, x.shape[axis] - count * step)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        groups = self.reshape(self.slice(x, axis, first, first + count * step), (*before, count, step, *after))
        return self.reshape(self.slice(groups, axis + 1, start - first, start - first + 1), (*before, count, *after))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        kept = [part for part in parts if part.numel] or parts[:1]
        if len(kept) == 1:
            return kept[0]
        axis %= kept[0].rank
        if len(kept) > (most := MAX_TENSOR_LIST):
            return self.concat([self.concat(kept[at : at + most], axis) for at in range(0, len(kept), most)], axis)
        shape = with_axis(kept[0].shape, axis, sum(part.shape[axis] for part in kept))
        return self.emit("concat", *kept, shape=shape, axis=axis)

    def pad(self, x: Value, padding: Padding, value: Number = 0) -> Value:
        """Negative padding crops."""
        start = [max(0, -before) for before, _ in padding]
        x = self.crop(x, start, [n + min(0, before) + min(0, after) for n, (before, after) in zip(x.shape, padding)])
        padding = tuple((max(0, before), max(0, after)) for before, after in padding)
        shape = tuple(n + sum(pair) for n, pair in zip(x.shape, padding))
        return x if shape == x.shape else self.emit("pad", x, shape=shape, padding=padding, value=value)

    def pad_axis(self, x: Value, axis: int, before: int, after: int, value: Number = 0) -> Value:
        return self.pad(x, [(before, after) if i == axis % x.rank else (0, 0) for i in range(x.rank)], value)

    def tile(self, x: Value, multiples: Sequence[int]) -> Value:
        shape = tuple(n * times for n, times in zip(x.shape, multiples, strict=True))
        return x if shape == x.shape else self.emit("tile", x, shape=shape, multiples=tuple(multiples))

    def with_rank(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def broadcast(self, x: Value, shape: Sequence[int]) -> Value:
        x = self.with_rank(x, len(shape))
        return self.tile(x, [wanted // n for wanted, n in zip(shape, x.shape)])

    def reverse(self, x: Value, axis: int) -> Value:
        return x if x.shape[axis] == 1 else self.emit("reverse", x, axis=axis % x.rank)

    def gather(self, table: Value, indices: Value) -> Value:
        """Rows `indices[n, w]` of `table[n, k, c]`."""
        return self.emit("gather", table, indices, shape=(*indices.shape, table.shape[2]))

    # Arithmetic.

    def elementwise(self, op: str, *operands: ValueLike, dtype: torch.dtype | None = None, **attrs: Any) -> Value:
        """Broadcasts as PyTorch does. Numbers and tensors take the type of the last value among the operands."""
        data = operands[1:] if op == "select" else operands
        like = next((x.dtype for x in reversed(data) if isinstance(x, Value)), torch.float32)
        values = [self.constant(x, like) for x in operands]
        rank = max(value.rank for value in values)
        values = [self.with_rank(value, rank) for value in values]
        shape = [max(sizes) for sizes in zip(*(value.shape for value in values))]
        return self.emit(op, *values, shape=shape, dtype=torch.bool if op in COMPARISONS else dtype or like, **attrs)

    def _unless_neutral(self, op: str, x: ValueLike, y: ValueLike, neutral: int) -> Value:
        if isinstance(x, Value) and isinstance(y, Number) and y == neutral:
            return x
        return self.elementwise(op, x, y)

    def add(self, x: ValueLike, y: ValueLike) -> Value:
        return self._unless_neutral("add", x, y, 0)

    def sub(self, x: ValueLike, y: ValueLike) -> Value:
        return self._unless_neutral("sub", x, y, 0)

    def mul(self, x: ValueLike, y: ValueLike) -> Value:
        return self._unless_neutral("mul", x, y, 1)

    def select(self, condition: Value, if_true: ValueLike, if_false: ValueLike) -> Value:
        return self.elementwise("select", condition, if_true, if_false)

    def clamp(self, x: Value, low: Number = -math.inf, high: Number = math.inf) -> Value:
        return self.emit("clamp", x, min=min(low, high), max=high)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self.emit("cast", x, dtype=dtype)

    def function(self, x: Value, fn: Callable[[Tensor], Tensor]) -> Value:
        if not self.quantized:
            raise Unsupported("TOSA has no such function for floats")
        return self.emit("function", x, fn=fn)

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> Value:
        for axis in axes:
            if x.shape[axis] > 1:
                x = self.emit(op, x, shape=with_axis(x.shape, axis % x.rank, 1), axis=axis % x.rank)
        return x

    def sum(self, x: Value, axes: Sequence[int], factor: float = 1.0) -> Value:
        axes = tuple(sorted(axis % x.rank for axis in axes if x.shape[axis] > 1))
        if not axes or not x.dtype.is_floating_point:
            return self.mul(self.reduce("reduce_sum", x, axes), factor)
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        return self.emit("sum", x, shape=shape, axes=axes, factor=factor)

    def mean(self, x: Value, axes: Sequence[int]) -> Value:
        return self.sum(x, axes, 1 / math.prod(x.shape[axis] for axis in axes))

    def matmul(self, a: Value, b: Value) -> Value:
        return self.emit("matmul", a, b, shape=(*a.shape[:2], b.shape[2]))

    # Windows over NHWC values. `pad` is (top, bottom, left, right).

    def _window(
        self, x: Value, extent: Sequence[int], stride: Sequence[int], pad: Sequence[int]
    ) -> tuple[Value, Shape, dict[str, Any]]:
        """TOSA wants the windows to end where the padded input does, so drop what no window reads."""
        if any(before >= k for before, k in zip(pad[::2], extent)):  # Whole windows lie in the padding.
            x, pad = self.pad(x, [(0, 0), (pad[0], pad[1]), (pad[2], pad[3]), (0, 0)]), (0, 0, 0, 0)
        sizes, pads, crops, strides = [], [], [], []
        for n, k, step, before, after in zip(x.shape[1:3], extent, stride, pad[::2], pad[1::2]):
            count, unread = divmod(n + before + after - k, step)
            sizes.append(count + 1)
            strides.append(step if count else 1)
            pads += [max(0, before), max(0, after - unread)]
            crops.append((min(0, before), min(0, after - unread)))
        x = self.pad(x, [(0, 0), *crops, (0, 0)])
        return x, (x.shape[0], *sizes), {"pad": tuple(pads), "stride": tuple(strides)}

    def conv2d(
        self,
        x: Value,
        weight: ValueLike,
        bias: ValueLike | None = None,
        stride: Sequence[int] = (1, 1),
        pad: Sequence[int] = (0, 0, 0, 0),
        dilation: Sequence[int] = (1, 1),
        *,
        depthwise: bool = False,
    ) -> Value:
        """Weights are OHWI, or HWCM if `depthwise`."""
        w = self.constant(weight, x.dtype)
        kernel, channels = (w.shape[:2], w.shape[2] * w.shape[3]) if depthwise else (w.shape[1:3], w.shape[0])
        dilation = tuple(d if k > 1 else 1 for k, d in zip(kernel, dilation))
        x, shape, attrs = self._window(x, [(k - 1) * d + 1 for k, d in zip(kernel, dilation)], stride, pad)
        offsets = self.constant(torch.zeros(channels) if bias is None else bias, x.dtype)
        op = "depthwise_conv2d" if depthwise else "conv2d"
        return self.emit(op, x, w, offsets, shape=(*shape, channels), dilation=dilation, **attrs)

    def pool(self, op: str, x: Value, kernel: Sequence[int], stride: Sequence[int], pad: Sequence[int]) -> Value:
        x, shape, attrs = self._window(x, kernel, stride, pad)
        return self.emit(op, x, shape=(*shape, x.shape[3]), kernel=tuple(kernel), **attrs)

    def linear(self, x: Value, weight: Value | Tensor, bias: Tensor | None = None) -> Value:
        """Over the last axis, as a 1x1 convolution. The layout pass chooses its height and width."""
        rows = self.reshape(x, (1, 1, -1, x.shape[-1]))
        kernel = self.constant(weight, x.dtype).rearranged(lambda w: w[:, None, None])
        return self.reshape(self.conv2d(rows, kernel, bias), (*x.shape[:-1], weight.shape[0]))
