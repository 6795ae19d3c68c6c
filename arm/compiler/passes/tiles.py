"""Computes a tile of a value, which is a range of its rows or channels, without ever making all of it."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from arm.ir.attributes import Pool, Window
from arm.ir.builder import Builder, with_axis
from arm.ir.graph import Node, Value
from arm.ir.operators import ELEMENTWISE, WINDOWS

ROWS, CHANNELS = 1, 3


def reads_tiles(node: Node, axis: int) -> bool:
    """Whether a tile of the node's result needs only a tile of each input."""
    if node.op == "call" or node.outputs[0].rank != 4:
        return False
    if node.op in WINDOWS:
        keeps_channels = node.op != "conv2d" and node.output.shape[3] == node.inputs[0].shape[3]
        return all(value.data is not None for value in node.inputs[1:]) and (axis == ROWS or keeps_channels)
    if node.op == "reshape":
        return axis == ROWS and node.inputs[0].rank == 4 and node.inputs[0].shape[:2] == node.output.shape[:2]
    if node.op in ("concat", "reduce_sum", "reduce_max"):
        return bool(node.attrs.axis != axis)
    return node.op in ELEMENTWISE or node.op == "rescale"


def makes_tiles(node: Node, axis: int) -> bool:
    """A dense convolution makes any of its channels alone too, though from all of its input."""
    return reads_tiles(node, axis) or (node.op == "conv2d" and reads_tiles(node, ROWS))


class Tiles:
    """Values in `unmade` are computed tile by tile. The others are sliced from their `new` form."""

    def __init__(self, b: Builder, new: Mapping[Value, Value], unmade: Collection[Value], axis: int) -> None:
        self.b, self.new, self.unmade, self.axis = b, new, unmade, axis
        self._made: dict[tuple[Value, int, int], Value] = {}

    def of(self, value: Value, start: int, stop: int) -> Value:
        if (value, start, stop) not in self._made:
            if value.node is not None and value in self.unmade:
                tile = self.compute(value.node, start, stop)
            else:
                tile = self.b.slice(self.new.get(value, value), self.axis, start, stop)
            self._made[value, start, stop] = tile
        return self._made[value, start, stop]

    def compute(self, node: Node, start: int, stop: int) -> Value:
        changes, size = dict[str, Any](), node.output.shape[self.axis]
        if node.op not in WINDOWS:
            inputs = [self.of(v, *((start, stop) if v.shape[self.axis] == size else (0, 1))) for v in node.inputs]
            if self.axis == CHANNELS and node.op == "rescale" and len(node.attrs.shift) > 1:
                changes = {"multiplier": node.attrs.multiplier[start:stop], "shift": node.attrs.shift[start:stop]}
        elif self.axis == ROWS:
            x, step, top = node.inputs[0], node.attrs.stride[0], node.attrs.pad[0]
            first, last = start * step - top, (stop - 1) * step - top + _height(node)
            changes = {"pad": (max(0, -first), max(0, last - x.shape[1]), *node.attrs.pad[2:])}
            inputs = [self.of(x, max(0, first), min(last, x.shape[1])), *node.inputs[1:]]
        else:
            x = node.inputs[0]
            inputs = [self.new.get(x, x) if node.op == "conv2d" else self.of(x, start, stop)]
            for constant, axis in zip(node.inputs[1:], (0 if node.op == "conv2d" else 2, 0)):
                inputs.append(picked(constant, axis, torch.arange(start, stop)))
        return self.b.append(node.over(*inputs, shape=with_axis(node.output.shape, self.axis, stop - start), **changes))


def _height(node: Node[Window]) -> int:
    taps = node.attrs.kernel[0] if isinstance(node.attrs, Pool) else node.inputs[1].shape[node.op == "conv2d"]
    return (taps - 1) * node.attrs.dilation[0] + 1


def picked(constant: Value, axis: int, indices: torch.Tensor) -> Value:
    return constant.rearranged(lambda data: data.index_select(axis, indices))
