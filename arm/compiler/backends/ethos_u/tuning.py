"""Equal forms of a graph that Vela compiles to faster commands. Every result stays the same bit for bit.

Vela copies, rescales, looks up and transposes with the pooling unit. The elementwise unit does the same two to eight
times faster on a U85, and on a U55 for int16, so such work is given a multiplication by one to be fused into.
"""

import math
from collections.abc import Callable

import torch

from arm.base.target import Target
from arm.compiler.backends.ethos_u.editor import MAX_SIDE, NARROW, RESHAPES, Editor, filled, source
from arm.compiler.passes.legalizer import UNIT_SCALE
from arm.ir.attributes import Axis, Rescale, Transpose
from arm.ir.builder import producer
from arm.ir.graph import Graph, Node, Value
from arm.ir.operators import MOVEMENT, WINDOWS

_MOVES = MOVEMENT | {"concat", "gather", "pad", "scatter"}
_BRICK, _LONG = 16, 1 << 14
_MAX_FUSED_WEIGHTS = 1 << 13


def tune(graph: Graph, target: Target) -> Graph:
    b = _Tuner(target)
    rules: dict[str, Callable[[Node], Node | Value]] = {
        **dict.fromkeys(("add", "sub", "mul", "maximum", "minimum"), b.staged_constants),
        **dict.fromkeys(("reduce_max", "reduce_min"), b.extreme),
        **dict.fromkeys(("clamp", "table"), b.activation),
        "concat": b.copied_parts,
        "rescale": b.lone_rescale,
        "reshape": b.copied_view,
        "transpose": b.transposed,
    }
    return b.edit(graph, lambda node: rules[node.op](node) if node.op in rules else node)


class _Tuner(Editor):
    @property
    def on_u55(self) -> bool:
        return self.target.family != "u85"

    def host(self, x: Value) -> Node | None:
        """The operation that the reader of `x` can be fused into."""
        while x.node and x not in self.shared:
            if x.node.op not in RESHAPES:
                return None if x.node.op in _MOVES else x.node
            x = x.node.inputs[0]
        return None

    def gains(self, x: Value) -> bool:
        """Whether the elementwise unit moves `x` faster. It would take a batch one item at a time."""
        if x.dtype not in NARROW or x.data is not None or math.prod(x.shape[:-3]) > 1:
            return False
        return not self.on_u55 or x.dtype == torch.int16 or (x.shape[-2:-1] == (1,) and x.numel > x.shape[-1])

    def times_one(self, x: Value, zero_point: int = 0) -> Value:
        """x - zero_point, in int32."""
        operands = [x, filled(x, 1)]
        if zero_point:
            pairs = zip(operands, (zero_point, 0))
            operands = [self.emit("rescale", v, dtype=torch.int32, input_zp=zp, **UNIT_SCALE) for v, zp in pairs]
        return self.emit("mul", *operands, dtype=torch.int32)

    def copied(self, x: Value) -> Value:
        return self.emit("rescale", self.times_one(x), dtype=x.dtype, **UNIT_SCALE) if self.gains(x) else x

    def lone_rescale(self, node: Node[Rescale]) -> Node | Value:
        (x,), host, attrs = node.inputs, self.host(node.inputs[0]), node.attrs
        is_lone = node.output.dtype in NARROW and not (host and host.op in ("max_pool2d", "resize"))
        is_plain = len(attrs.shift) == 1 and not attrs.input_unsigned and not attrs.output_unsigned
        is_faster = is_lone and is_plain and self.gains(x)
        if (
            is_faster
            and x.dtype != node.output.dtype
            and self.next_readers in (["matmul"], ["transpose"])
            and x.numel >= _LONG
            and not x.numel % (_BRICK * _BRICK)
        ):
            # It takes a brick of channels at a time, and only with no more than that are its reads long bursts.
            bricks = self.emit("reshape", x, shape=(1, x.numel // _BRICK**2, _BRICK, _BRICK))
            return self.insert(node.over(self.times_one(bricks, attrs.input_zp), shape=bricks.shape, input_zp=0))
        return node.over(self.times_one(x, attrs.input_zp), input_zp=0) if is_faster else node

    def activation(self, node: Node) -> Node:
        host = self.host(node.inputs[0])
        return node if host and host.op not in ("clamp", "table") else node.over(self.copied(node.inputs[0]))

    def copied_view(self, node: Node) -> Node:
        """Vela copies a slice, or a tensor that has other readers, before it reshapes it."""
        (x,) = node.inputs
        is_copied = (x in self.shared or producer(x, "slice")) and x.shape != node.output.shape
        return node.over(self.copied(x)) if is_copied else node

    def copied_parts(self, node: Node) -> Node:
        """But for those that their producer writes in place."""
        return node.over(*(x if self.host(x) and not producer(x, *RESHAPES) else self.copied(x) for x in node.inputs))

    def staged_constants(self, node: Node) -> Node:
        """A U55 reads a broadcast constant from flash again for each block, unless it is first copied to RAM."""

        def staged(x: Value) -> Value:
            if not 1 < x.numel <= node.output.numel // 8:
                return x
            if (rescale := producer(x, "rescale")) and rescale.inputs[0].data is not None:
                return self.insert(rescale.over(staged(rescale.inputs[0])))
            return self.no_op_clamp(x) if x.data is not None and x.dtype in NARROW else x

        return node.over(*map(staged, node.inputs)) if self.on_u55 else node

    def extreme(self, node: Node[Axis]) -> Node | Value:
        """Pooling runs across channels in parallel, so the rows of a reduction should be the channels."""
        (x,) = node.inputs
        if x.dtype not in NARROW or x.rank < 2 or node.attrs.axis != x.rank - 1 or x.shape[-2] < 4:
            return node
        if math.prod(x.shape[:-3]) > 1 or max(x.shape) > MAX_SIDE:
            return node
        return self.reduce(node.op, self.swapped(x), [-2])

    def transposed(self, node: Node[Transpose]) -> Node | Value:
        """A rotation of the last axes is a swap of two, which has the faster form."""
        (x,), perms = node.inputs, tuple(node.attrs.perms)
        at, cut = next(((at, axis) for at, axis in enumerate(perms) if at != axis), (0, 0))
        is_rotation = cut and perms == (*range(at), *range(cut, x.rank), *range(at, cut))
        sizes = tuple(map(math.prod, (x.shape[:at], x.shape[at:cut], x.shape[cut:])))
        if x.dtype not in NARROW or self.is_fused_transpose(x) or not is_rotation or max(sizes) > MAX_SIDE:
            return node
        return self.swapped(x if at == x.rank - 2 and x.rank < 5 else self.emit("reshape", x, shape=sizes))

    def is_fused_transpose(self, x: Value) -> bool:
        """A U85 writes the result of a convolution or a pooling in any order of its three axes. By Vela's estimate,
        that makes a convolution with many weights up to a hundred times slower.
        """
        first = source(x, "rescale", "clamp", "table")
        if self.on_u55 or not self.host(x) or not first or first.op not in WINDOWS:
            return False
        weights = first.inputs[1].numel if first.op == "conv2d" else 0
        is_light = weights <= min(_MAX_FUSED_WEIGHTS, math.prod(x.shape[:-1]) ** 2 // 2)
        return first.output.shape == x.shape and x.shape[0] == 1 and is_light

    def swapped(self, x: Value) -> Value:
        """With its last two axes exchanged."""
        x = x if self.on_u55 or self.is_fused_transpose(x) else self.copied(x)
        perms = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        return self.emit("transpose", x, shape=tuple(x.shape[axis] for axis in perms), perms=perms)
