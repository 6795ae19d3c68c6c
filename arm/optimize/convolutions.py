"""Gives convolutions the shapes that the NPU is quick at."""

from torch.nn import functional as F

from arm.graph.ir import Graph, Node, Value
from arm.rewrite.builder import Builder
from arm.rewrite.rebuild import rebuild

_MAX_STRIDE = 3


def space_to_depth(b: Builder, node: Node, x: Value, weight: Value, bias: Value, block: tuple[int, int]) -> Value:
    """The same convolution over blocks of pixels as channels. `block` divides the stride."""
    assert weight.data is not None
    w, pad, stride = weight.data, [], []
    for axis, side in zip((1, 2), block):
        before, step = node.attrs["pad"][2 * axis - 2], node.attrs["stride"][axis - 1]
        # Blocks start at the first pixel, so padding that is not a whole number of them shifts the kernel.
        lead = -before % side
        taps = -(-(lead + w.shape[axis]) // side)
        w = F.pad(w, (0, 0) * (3 - axis) + (lead, taps * side - lead - w.shape[axis]))
        x = b.pad_axis(x, axis, 0, -x.shape[axis] % side)
        front = (before + lead) // side
        stride.append(step // side)
        pad += [front, (node.output.shape[axis] - 1) * stride[-1] + taps - front - x.shape[axis] // side]

    def blocked(v: Value) -> Value:
        n, rows, columns = v.shape[0], v.shape[1] // block[0], v.shape[2] // block[1]
        split = b.reshape(v, (n, rows, block[0], columns, block[1] * v.shape[3]))
        return b.reshape(b.transpose(split, (0, 1, 3, 2, 4)), (n, rows, columns, -1))

    return b.conv2d(blocked(x), blocked(b.constant(w)), bias, stride, pad)


def shrink_strides(graph: Graph, b: Builder) -> Graph:
    """Vela splits a convolution with a large stride into one for each output pixel."""

    def rewrite(b: Builder, node: Node, *inputs: Value) -> Value | None:
        if node.op != "conv2d" or inputs[1].data is None or node.attrs["dilation"] != (1, 1):
            return None
        rows, columns = (step if step > _MAX_STRIDE else 1 for step in node.attrs["stride"])
        return space_to_depth(b, node, *inputs, block=(rows, columns)) if rows * columns > 1 else None

    return rebuild(graph, b, rewrite)
