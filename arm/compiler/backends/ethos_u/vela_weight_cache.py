"""Vela encodes a convolution's weights, scales and bias together, and caches the result by the first two alone."""

from collections.abc import Hashable
from fractions import Fraction
from hashlib import sha256

import torch

from arm.compiler.backends.ethos_u.editor import Editor
from arm.ir.builder import producer
from arm.ir.graph import Node, Value

CACHED = ("conv2d", "depthwise_conv2d")  # A transposed convolution gets a new tensor of weights.


def own_cache_entry(b: Editor, node: Node) -> Value | None:
    """A convolution with the weights and scales of an earlier one, and another bias, gets a spare output channel.

    That channel's scale tells the biases apart, so all but the first still share their weights.
    """
    if node.op == "rescale":
        conv = producer(node.inputs[0], *CACHED)
        if conv is None or conv.output in b.shared:
            return None
        repeats = conv.output.shape[3] // len(node.attrs.shift)
        multipliers, shifts = node.attrs.multiplier * repeats, node.attrs.shift * repeats
        if not (number := _bias_number(b, conv, *map(Fraction, multipliers, (1 << shift for shift in shifts)))):
            return None
        sums = _with_spare_channels(b, conv, 1)
        spare = sums.shape[3] - len(shifts)
        scales = {"multiplier": multipliers + (number,) * spare, "shift": shifts + shifts[:1] * spare}
        result = b.insert(node.over(sums, shape=sums.shape, **scales))
    elif b.next_readers != ["rescale"] and (number := _bias_number(b, node)):
        result = _with_spare_channels(b, node, number)
    else:
        return None
    return b.emit("slice", result, start=(0, 0, 0, 0), shape=node.output.shape)


def _bias_number(b: Editor, conv: Node, *scales: Fraction) -> int:
    """Among those that have come with these weights and scales."""
    weights, bias = map(_digest, conv.inputs[1:])
    numbers: dict[Hashable, int] = b.seen.setdefault((weights, scales), {})
    return numbers.setdefault(bias, len(numbers))


def _digest(x: Value) -> Hashable:
    return x if x.data is None else (x.shape, sha256(x.data.numpy().tobytes()).digest())


def _with_spare_channels(b: Editor, conv: Node, count: int) -> Value:
    def longer(x: Value, axis: int, more: int) -> Value:
        padding = tuple((0, more * (at == axis)) for at in range(x.rank))
        shape = tuple(size + after for size, (_, after) in zip(x.shape, padding))
        if x.data is None:
            return b.emit("pad", x, shape=shape, padding=padding)
        return Value(shape, x.dtype, data=torch.nn.functional.pad(x.data, sum(padding[::-1], ())))

    x, weights, bias = conv.inputs
    if conv.op == "depthwise_conv2d":
        x, weights, count = longer(x, 3, count), longer(weights, 2, count), count * weights.shape[3]
    else:
        weights = longer(weights, 0, count)
    bias = bias.rearranged(lambda data: data.expand(conv.output.shape[3])) if bias.data is not None else bias
    shape = (*conv.output.shape[:3], conv.output.shape[3] + count)
    return b.insert(conv.over(x, weights, longer(bias, 0, count), shape=shape))
