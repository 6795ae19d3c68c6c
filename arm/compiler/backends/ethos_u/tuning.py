"""Equal forms of a graph that Vela compiles to faster commands. Every result stays the same bit for bit.

Vela copies, rescales, looks up and transposes with the pooling unit. The elementwise unit does the same two to eight
times faster on a U85, and on a U55 for int16, so such work is given a multiplication by one to be fused into.
"""

import math

import torch

from arm.base.target import Target
from arm.compiler.backends.ethos_u.vela_editor import RESHAPES, UNIT_SCALE, Editor, filled
from arm.compiler.backends.ethos_u.vela_transposes import SWAP_INNER, plan_transpose
from arm.ir.graph import Graph, Node, Value

_NARROW = (torch.int8, torch.int16)
_MOVES = ("concat", "gather", "pad", "reverse", "scatter", "slice", "tile", "transpose", *RESHAPES)
_WINDOWS = ("conv2d", "depthwise_conv2d", "avg_pool2d", "max_pool2d")


def tuned(graph: Graph, target: Target) -> Graph:
    return _Tuner(graph, target).run()


class _Tuner(Editor):
    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph)
        self._on_u55 = target.is_u55_like
        self._users, self._outputs = graph.users(), set(graph.outputs)

    def run(self) -> Graph:
        rules = {
            **dict.fromkeys(("add", "sub", "mul", "maximum", "minimum"), self._elementwise),
            **dict.fromkeys(("reduce_max", "reduce_min"), self._extreme),
            **dict.fromkeys(("clamp", "table"), self._activation),
            "concat": self._concat,
            "rescale": self._rescale,
            "reshape": self._reshape,
            "transpose": self._transpose,
        }
        return self._edited(lambda node: rules.get(node.op, self._append)(node))

    def _is_shared(self, x: Value) -> bool:
        return len(self._users.get(x, ())) + (x in self._outputs) > 1

    def _host(self, x: Value) -> Node | None:
        """The operation that the reader of `x` can be fused into."""
        while (maker := self._makers.get(x)) and not self._is_shared(x):
            if maker.op not in RESHAPES:
                return None if maker.op in _MOVES else maker
            x = maker.inputs[0]
        return None

    def _gains(self, x: Value) -> bool:
        """Whether the elementwise unit moves `x` faster. It would take a batch one item at a time."""
        if x.dtype not in _NARROW or x.data is not None or math.prod(x.shape[:-3]) > 1:
            return False
        return not self._on_u55 or x.dtype == torch.int16 or (x.shape[-2:-1] == (1,) and x.numel > x.shape[-1])

    def _times_one(self, x: Value, zero_point: int = 0) -> Value:
        """x - zero_point, in int32."""
        operands = (x, filled(x, 1))
        if zero_point:
            operands = (
                self._emit("rescale", x, dtype=torch.int32, input_zp=zero_point, **UNIT_SCALE),
                self._emit("rescale", operands[1], dtype=torch.int32, **UNIT_SCALE),
            )
        return self._emit("mul", *operands, dtype=torch.int32)

    def _copy(self, x: Value) -> Value:
        return self._emit("rescale", self._times_one(x), dtype=x.dtype, **UNIT_SCALE) if self._gains(x) else x

    def _rescale(self, node: Node) -> None:
        x, host = node.inputs[0], self._host(node.inputs[0])
        is_lone = node.output.dtype in _NARROW and not (host and host.op in ("max_pool2d", "resize"))
        is_plain = len(node.attrs["shift"]) == 1 and not node.attrs.get("input_unsigned")
        if is_lone and is_plain and self._gains(x) and not node.attrs.get("output_unsigned"):
            wide = self._times_one(x, node.attrs.get("input_zp", 0))
            return self._append(node, inputs=(wide,), attrs=node.attrs | {"input_zp": 0})
        self._append(node)

    def _activation(self, node: Node) -> None:
        x, host = node.inputs[0], self._host(node.inputs[0])
        self._append(node, inputs=(x if host and host.op not in ("clamp", "table") else self._copy(x),))

    def _reshape(self, node: Node) -> None:
        """Vela copies a slice, or a tensor that has other readers, before it reshapes it."""
        x, maker = node.inputs[0], self._makers.get(node.inputs[0])
        is_copied = self._is_shared(x) or (maker and maker.op == "slice")
        self._append(node, inputs=(self._copy(x) if is_copied and x.shape != node.output.shape else x,))

    def _concat(self, node: Node) -> None:
        def written_in_place(x: Value) -> bool:
            return self._host(x) is not None and self._makers[x].op not in RESHAPES

        self._append(node, inputs=tuple(x if written_in_place(x) else self._copy(x) for x in node.inputs))

    def _elementwise(self, node: Node) -> None:
        """A U55 reads a broadcast constant from flash again for each block, unless it is first copied to RAM."""

        def staged(x: Value) -> Value:
            if not 1 < x.numel <= node.output.numel // 8:
                return x
            if (maker := self._makers.get(x)) and maker.op == "rescale" and maker.inputs[0].data is not None:
                return self._emit("rescale", staged(maker.inputs[0]), dtype=x.dtype, **maker.attrs)
            return self._unclamped(x) if x.data is not None and x.dtype in _NARROW else x

        self._append(node, inputs=tuple(map(staged, node.inputs)) if self._on_u55 else node.inputs)

    def _extreme(self, node: Node) -> None:
        """Pooling runs across channels in parallel, so the rows of a reduction should be the channels."""
        x = node.inputs[0]
        if x.dtype not in _NARROW or x.rank < 2 or node.attrs["axis"] != x.rank - 1 or x.shape[-2] < 4:
            return self._append(node)
        if math.prod(x.shape[:-3]) > 1 or max(x.shape) > 1 << 16:
            return self._append(node)
        rows = self._swapped(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))
        shape = (*x.shape[:-2], 1, x.shape[-2])
        self._replace(node, self._emit(node.op, rows, shape=shape, axis=x.rank - 2))

    def _transpose(self, node: Node) -> None:
        x, perms = node.inputs[0], tuple(node.attrs["perms"])
        steps = plan_transpose(tuple(x.shape), perms, self._on_u55)
        if steps is None or (steps and (x.dtype not in _NARROW or self._is_fused_transpose(x))):
            return self._append(node)
        for index, (shape, swap) in enumerate(steps):
            if index == 0 and self._is_shared(x) and (kept := _in_own_shape(x, shape, swap)):
                swap = kept  # A reshape would cost a copy.
            elif x.shape != shape:
                x = self._emit("reshape", x, shape=shape)
            x = self._swapped(x, swap)
        self._replace(node, x)

    def _is_fused_transpose(self, x: Value) -> bool:
        """A U85 writes the result of a convolution or a pooling in any order of its three axes."""
        source = self._source(x, "rescale", "clamp", "table")
        if self._on_u55 or not self._host(x) or not source or source.op not in _WINDOWS:
            return False
        return source.output.shape == x.shape and x.shape[0] == 1

    def _swapped(self, x: Value, perms: tuple[int, ...]) -> Value:
        if not self._on_u55 and perms[-2:] == (x.rank - 1, x.rank - 2) and not self._is_fused_transpose(x):
            x = self._copy(x)
        return self._emit("transpose", x, shape=tuple(x.shape[axis] for axis in perms), perms=perms)


def _in_own_shape(x: Value, shape: tuple[int, ...], swap: tuple[int, ...]) -> tuple[int, ...] | None:
    """The same swap for a tensor whose shape differs from `shape` by leading ones alone."""
    extra = x.rank - 3
    if (1,) * -extra + tuple(x.shape) != (1,) * extra + shape or (extra < 0 and swap != SWAP_INNER):
        return None
    return (1, 0) if extra < 0 else (*range(extra), *(axis + extra for axis in swap))
