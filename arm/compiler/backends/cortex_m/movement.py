"""The operators that only move data. All but GATHER and SCATTER are strided copies, or no work at all."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from arm.compiler.backends.cortex_m.elementwise import fill
from arm.compiler.backends.cortex_m.layers import Layer, Selection, stored_type
from arm.formats.cortex_m_payload import MAX_RANK
from arm.ir.graph import Node, Shape, Value


@dataclass(frozen=True)
class Strided:
    """Some of a value's elements, by their places in its flat data."""

    value: Value
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, value: Value, shape: Shape | None = None) -> "Strided":
        shape = tuple(value.shape if shape is None else shape)
        return cls(value, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def along(self, axis: int, start: int, length: int, step: int = 1) -> "Strided":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return Strided(self.value, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def box(self, starts: Sequence[int], shape: Shape) -> "Strided":
        return Strided(self.value, shape, self.strides, self.offset + sum(map(math.prod, zip(starts, self.strides))))

    def permuted(self, order: Sequence[int]) -> "Strided":
        shape, strides = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.strides))
        return Strided(self.value, shape, strides, self.offset)

    def repeated(self, axis: int, times: int, step: int = 0) -> "Strided":
        """With a new axis."""
        shape, strides = ((*old[:axis], new, *old[axis:]) for old, new in ((self.shape, times), (self.strides, step)))
        return Strided(self.value, shape, strides, self.offset)


def view_of(selection: Selection, value: Value) -> Strided:
    """Looks through the moves that make the value, so that a chain of them is one copy."""
    node = selection.sole_producer(value, "reshape", "slice", "transpose")
    return (node and _moved(view_of(selection, node.inputs[0]), node)) or Strided.of(value)


def _moved(view: Strided, node: Node) -> Strided | None:
    """None for a reshape that no strides can express."""
    attrs, shape = node.attrs, node.output.shape
    match node.op:
        case "slice":
            return view.box(attrs.start, shape)
        case "transpose":
            return view.permuted(attrs.perms)
        case "reverse":
            return view.along(attrs.axis, shape[attrs.axis] - 1, shape[attrs.axis], -1)
        case "tile":
            for axis, times in enumerate(attrs.multiples):
                view = view.repeated(2 * axis, times)
            return view
    try:
        strides = torch.empty_strided(view.shape, view.strides, device="meta").view(shape).stride()
    except RuntimeError:
        return None
    return Strided(view.value, shape, strides, view.offset)


def copy(target: Strided, source: Strided) -> list[Layer]:
    size = stored_type(source.value).itemsize
    run = size
    axes: list[list[int]] = []  # Each is its length and both strides in bytes, and the innermost comes first.
    for length, to_step, from_step in reversed(list(zip(source.shape, target.strides, source.strides, strict=True))):
        strides = (to_step * size, from_step * size)
        if not axes and strides == (run, run):
            run *= length
        elif axes and strides == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1][0] *= length
        elif length > 1:
            axes.append([length, *strides])
    if axes and axes[0][0] < 8:  # Each inner loop has a cost of its own, so a short one gives way to the longest.
        axes.insert(0, axes.pop(max(range(len(axes)), key=lambda axis: axes[axis][0])))
    lengths, to_steps, from_steps = zip(*[*axes, *[[1, 0, 0]] * MAX_RANK][:MAX_RANK])
    layers = []
    for position in itertools.product(*(range(axis[0]) for axis in axes[MAX_RANK:])):
        to, start = (sum(i * axis[side] for i, axis in zip(position, axes[MAX_RANK:])) for side in (1, 2))
        to, start = to + target.offset * size, start + source.offset * size
        parameters = [run, *lengths, to, *to_steps, start, *from_steps]
        layers.append(Layer("copy", target.value, [source.value], parameters, leads=_leads(run, axes, to - start)))
    return layers


def _leads(run: int, axes: list[list[int]], first_gap: int) -> dict[int, int]:
    """A copy that reads upwards all the way may write over its source, if it never gets ahead."""
    extent = run
    for length, _, step in axes:
        if step < extent:
            return {}
        extent += (length - 1) * step
    return {0: first_gap + sum((length - 1) * max(to_step - step, 0) for length, to_step, step in axes)}


def gathered(selection: Selection, view: Strided, shape: Shape, layers: list[Layer]) -> Value:
    """The view's elements as a new value. If that takes a layer, it goes in `layers`."""
    if view.value.data is not None:
        flat = view.value.data.reshape(-1).numpy()
        strides = [step * flat.itemsize for step in view.strides]
        elements = np.lib.stride_tricks.as_strided(np.ascontiguousarray(flat)[view.offset :], view.shape, strides)
        return Value.constant(torch.from_numpy(elements.copy()).reshape(shape))
    result = Value(shape, view.value.dtype)
    layers += _define(selection, result, view)
    return result


def select_move(selection: Selection, node: Node) -> list[Layer]:
    x, output, attrs = node.inputs[0], node.output, node.attrs
    match node.op:
        case "pad":
            inside = Strided.of(output).box([before for before, _ in attrs.padding], x.shape)
            return [fill(output, int(attrs.value)), *copy(inside, Strided.of(x))]
        case "concat":
            layers, axis, start = [], attrs.axis, 0
            for part in node.inputs:
                layers += copy(Strided.of(output).along(axis, start, part.shape[axis]), view_of(selection, part))
                start += part.shape[axis]
            return layers
        case "gather" | "scatter":
            indices = node.inputs[1]
            parameters = [*x.shape[:2], indices.shape[1], x.shape[2] * x.dtype.itemsize]
            if node.op == "gather":
                return [Layer("gather", output, [x, indices], parameters)]
            return [
                *copy(Strided.of(output), Strided.of(x)),
                Layer("scatter", output, [node.inputs[2], indices], parameters),
            ]
    view = view_of(selection, x)
    return _define(selection, output, _moved(view, node) or view)


def _define(selection: Selection, output: Value, view: Strided) -> list[Layer]:
    target = Strided.of(output, view.shape)
    if all(length == 1 or a == b for length, a, b in zip(view.shape, view.strides, target.strides)):
        selection.alias(output, view.value, view.offset * output.dtype.itemsize)
        return []
    return copy(target, view)
