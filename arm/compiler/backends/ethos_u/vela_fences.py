"""Keeps Vela 5.2 from fusing operators with those that it goes on to reshape or split.

It loses track of the slice, the concat or the activation that it fused, and the command stream is silently wrong.
The cure is a fence between the two: an operator that changes nothing. The result stays the same bit for bit.
"""

import math

import torch

from arm.compiler.backends.ethos_u.vela_editor import RESHAPES, Editor, filled
from arm.ir.graph import Graph, Node, Value

_ALWAYS_SPLIT = ("argmax", "matmul", "resize", "transpose_conv2d", "reduce_")
_WINDOWS = ("conv2d", "depthwise_conv2d", "avg_pool2d", "max_pool2d")
_BROADCASTING = ("add", "sub", "mul", "maximum", "minimum", "arithmetic_right_shift", "logical_left_shift")
_VIEWS = (*RESHAPES, "transpose")


def with_fences(graph: Graph) -> Graph:
    """The last step before Vela, as any other would remove them. The given graph is not changed."""
    return _Fencer(graph).run()


def _is_split(node: Node | None) -> bool:
    if node is None or node.op not in _WINDOWS:
        return node is not None and node.op.startswith(_ALWAYS_SPLIT)
    return node.output.shape[0] > 1 or max(node.attrs["stride"]) > 3 or max(node.attrs.get("dilation", (1,))) > 2


class _Fencer(Editor):
    def run(self) -> Graph:
        return self._edited(self._add)

    def _add(self, node: Node) -> None:
        inputs = node.inputs
        if _is_split(node):
            inputs = tuple(map(self._unsliced, inputs))
            if node.op == "matmul":
                inputs = (inputs[0], self._in_own_shape(inputs[1]))
        elif node.op in _VIEWS and inputs[0] in self.graph.outputs and self._is_view(inputs[0]):
            inputs = (self._fence(inputs[0]),)  # Two views are merged, even if the first is an output.
        elif node.op in _BROADCASTING and all(x.shape != node.output.shape for x in inputs):
            # A U55 broadcasts one operand. Vela expands the first, in the shape of whichever reshape it met last.
            inputs = (self._apart(inputs[0]), inputs[1])
        elif node.op in ("concat", "pad"):
            inputs = tuple(self._fence(x) if _is_split(self._source(x, "rescale")) else x for x in inputs)
        elif node.op == "rescale" and (source := self._source(inputs[0])) and source.attrs.get("mode") == "nearest":
            inputs = (self._fence(inputs[0]),)  # A fused resize forgets its scale and its output's type.

        if node.op in _BROADCASTING and inputs[0].numel == 1 and node.output.rank > 4:
            # Vela folds the other operand to four axes, and then does not see that the first is a scalar.
            rows = (math.prod(node.output.shape[:-2]), *node.output.shape[-2:])
            operands = self._emit("reshape", inputs[0], shape=(1, 1, 1)), self._emit("reshape", inputs[1], shape=rows)
            self._replace(node, self._emit(node.op, *operands, shape=rows, dtype=node.output.dtype, **node.attrs))
        elif node.op == "transpose" and (undone := self._undone_by(node, inputs[0])):
            self._replace(node, undone.inputs[0])  # Vela cancels them too, but forces their shape on the source.
        elif node.op in ("reduce_max", "reduce_min") and self._is_seen_in_another_shape(inputs[0]):
            # Vela reshapes the operand like this itself, but then sizes its buffer by the shape that it was given.
            shape, axis = inputs[0].shape, node.attrs["axis"]
            before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            x = self._emit("reshape", inputs[0], shape=(before, shape[axis], after))
            self._replace(node, self._emit(node.op, x, shape=(before, 1, after), axis=1))
        else:
            self._append(node, inputs=inputs)

    def _undone_by(self, transpose: Node, x: Value) -> Node | None:
        first = self._source(x)
        if first is None or first.op != "transpose" or first.output.shape != x.shape:
            return None
        return first if [first.attrs["perms"][axis] for axis in transpose.attrs["perms"]] == [*range(x.rank)] else None

    def _in_own_shape(self, x: Value) -> Value:
        """Vela transposes a product's second operand. If that cancels a transpose, the source gets its shape."""
        transpose = self._source(x)
        if transpose is None or transpose.op != "transpose":
            return x
        (before,), source = transpose.inputs, self._source(transpose.inputs[0])
        is_output = any(self._source(y) is source for y in self.graph.outputs)  # Vela would drop it.
        if source is None or (source.output.shape[-3:] == (1, *before.shape)[-3:] and not is_output):
            return x
        again = self._emit("transpose", self._fence(before), shape=transpose.output.shape, **transpose.attrs)
        return self._emit("reshape", again, shape=x.shape)

    def _is_view(self, x: Value) -> bool:
        return x in self._makers and self._makers[x].op in _VIEWS

    def _is_seen_in_another_shape(self, x: Value) -> bool:
        return self._source(x) is not self._makers.get(x) or _is_split(self._source(x, "rescale"))

    def _unsliced(self, x: Value) -> Value:
        """The fence goes right after the slice, so that a rescale behind it is still fused. Transposes may cancel."""
        source = self._source(x, "rescale", "transpose")
        if source is None or source.op != "slice":
            return x
        if (maker := self._makers[x]) is source:
            return self._fence(x)
        return self._emit(maker.op, self._unsliced(maker.inputs[0]), shape=x.shape, dtype=x.dtype, **maker.attrs)

    def _apart(self, x: Value) -> Value:
        """A tensor of its own, and before the rescale that will be fused into its reader."""
        if (maker := self._makers.get(x)) and maker.op == "rescale" and x.dtype == torch.int32:
            source = maker.inputs[0]
            if source.dtype in (torch.int8, torch.int16):
                return self._emit("rescale", self._apart(source), dtype=x.dtype, **maker.attrs)
        return x if x.data is not None else self._fence(x)

    def _fence(self, x: Value) -> Value:
        if x.dtype in (torch.int8, torch.int16):
            return self._unclamped(x)
        if x.dtype not in (torch.bool, torch.int32):
            return x
        return self._emit("logical_or" if x.dtype == torch.bool else "sub", x, filled(x, 0))
