"""Valid TOSA that Vela 5.2 compiles to wrong commands, or crashes on, and the equivalent graph that it gets right."""

from fractions import Fraction

import torch

from arm.base.errors import Unsupported
from arm.base.target import Target
from arm.compiler.backends.ethos_u.vela_editor import UNIT_SCALE, Editor, filled
from arm.compiler.backends.ethos_u.vela_fences import with_fences
from arm.ir.graph import Graph, Node, Value

_CONVS = ("conv2d", "depthwise_conv2d", "conv3d", "transpose_conv2d")
_MAX_PAD_BEFORE, _MAX_PAD_AFTER = 127, 255  # What the registers hold.
_INT16_HEADROOM = 1 << 14  # The fixed scale of one operand when a U55 adds int16 tensors of unequal scales.


def without_hazards(graph: Graph, target: Target) -> Graph:
    """Raises `Unsupported` where there is no such graph. The given one is not changed."""
    return with_fences(_Mender(graph).run(target))


class _Mender(Editor):
    def run(self, target: Target) -> Graph:
        return self._edited(lambda node: self._add(node, target))

    def _add(self, node: Node, target: Target) -> None:
        _refuse(node, target)
        if target.is_u55_like and node.op == "reduce_min" and node.output.dtype in (torch.int8, torch.int16):
            # Vela does the same, but with the shapes of whatever reshapes lie before and after.
            largest = self._emit("reduce_max", self._inverted(node.inputs[0]), shape=node.output.shape, **node.attrs)
            return self._replace(node, self._inverted(largest))
        sources, (x, *others) = [self._source(value) for value in node.inputs], node.inputs
        if sources[0] and _fuses_wrongly(sources[0], node, target):
            x = self._unclamped(x)  # No scale or padding is fused across it.
        elif target.is_u55_like and _scales_wrongly(node, sources):
            x = self._emit("mul", x, filled(x, 1))
        self._append(node, inputs=(x, *others))

    def _inverted(self, x: Value) -> Value:
        """-1 - x, which reverses the order and cannot overflow."""
        wide = (self._emit("rescale", value, dtype=torch.int32, **UNIT_SCALE) for value in (filled(x, -1), x))
        return self._emit("rescale", self._emit("sub", *wide, shape=x.shape), dtype=x.dtype, **UNIT_SCALE)


def _refuse(node: Node, target: Target) -> None:
    if target.is_u55_like and node.op == "arithmetic_right_shift" and not node.attrs.get("round"):
        raise Unsupported(f"{target.name} cannot round a right shift down")
    if target.is_u55_like and node.op == "reverse" and node.output.dtype == torch.int32:
        raise Unsupported(f"{target.name} cannot reverse an int32 tensor")
    for index, amount in enumerate(node.attrs.get("pad", ())[-4:]):
        dilation = node.attrs.get("dilation", (1, 1))[index // 2 - 2]
        limit = _MAX_PAD_AFTER if index % 2 else _MAX_PAD_BEFORE
        if amount > limit * (dilation if dilation > 2 else 1):  # Vela splits a larger dilation into dense parts.
            raise Unsupported(f"{target.name} cannot pad a window by {amount}")


def _scale(node: Node | None) -> Fraction | None:
    """Of a rescale that has one for all channels."""
    if node is None or node.op != "rescale" or len(node.attrs["shift"]) > 1:
        return None
    return Fraction(node.attrs["multiplier"][0], 1 << node.attrs["shift"][0])


def _fuses_wrongly(first: Node, second: Node, target: Target) -> bool:
    if first.output.dtype not in (torch.int8, torch.int16):
        return False
    if first.op == "pad":  # It becomes the convolution's own padding, which holds the zero point.
        return second.op in _CONVS and not first.attrs.get("value") and bool(second.attrs.get("input_zp"))
    if first.op in ("max_pool2d", "reduce_max", "reduce_min"):  # A U55 does not scale a maximum.
        return target.is_u55_like and second.op == "rescale" and _scale(second) != 1
    if _scale(first) != 1:
        return False
    before, after = first.inputs[0].dtype.itemsize, first.output.dtype.itemsize
    if second.op == "rescale":  # Both are folded into their source, and the first no longer saturates.
        return after < before or (after == before and bool(first.attrs.get("input_zp")))
    return second.op in _CONVS and after > before and not target.is_u55_like  # A segmentation fault.


def _scales_wrongly(node: Node, sources: list[Node | None]) -> bool:
    """Vela fuses any two small whole scales into a U55's add, but programs only equal ones rightly."""
    scales = [_scale(source) for source in sources]
    whole = [scale for scale in scales if scale is not None and scale.denominator == 1 and scale < 1 << 15]
    if node.op not in ("add", "sub") or len(set(whole)) < 2:
        return False
    return max(whole) != _INT16_HEADROOM or any(s and s.inputs[0].dtype != torch.int16 for s in sources)
