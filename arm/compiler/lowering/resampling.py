"""Resizing. Each mode is a matrix along each axis, which PyTorch itself works out; the rule picks its cheapest form."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from arm.base.errors import Unsupported
from arm.compiler.lowering.indexing import take
from arm.compiler.lowering.rules import Lowering, aten, rule
from arm.ir.builder import Builder, with_axis
from arm.ir.graph import Value
from arm.ir.interpreter import evaluate
from arm.ir.verifier import check_tosa

Mapping = tuple[int, int, int, int]  # TOSA's numerator, denominator, offset and border along one axis.


def resample(b: Builder, x: Value, axis: int, matrix: Tensor) -> Value:
    """`matrix[output, input]` along an axis."""
    axis %= x.rank
    if not bool(((matrix == 0) | (matrix == 1)).all() & (matrix.sum(1) == 1).all()):
        return b.move_axis(b.linear(b.move_axis(x, axis, -1), matrix.to(x.dtype)), -1, axis)
    picked, times = matrix.argmax(1), max(1, len(matrix) // x.shape[axis])
    if not torch.equal(picked, torch.arange(x.shape[axis]).repeat_interleave(times)):
        return take(b, x, axis, picked)
    single = b.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    return b.reshape(b.tile(single, with_axis((1,) * single.rank, axis + 1, times)), with_axis(x.shape, axis, -1))


def _resize_attributes(rows: Mapping, columns: Mapping, mode: str) -> dict[str, Any]:
    (offset, border) = zip(rows[2:], columns[2:])
    return {"scale": (*rows[:2], *columns[:2]), "offset": offset, "border": border, "mode": mode}


def _as_tosa_resize(b: Builder, matrix: Tensor, mode: str) -> Mapping | None:
    """The mapping under which TOSA's RESIZE computes this matrix, if there is one."""
    count, size = matrix.shape
    up, down = Fraction(count, size).as_integer_ratio()
    candidates = [(2 * up, 2 * down, down - up), (2 * up, 2 * down, -up)]
    if count > 1 and size > 1:
        candidates.append((*Fraction(count - 1, size - 1).as_integer_ratio(), 0))
    for numerator, denominator, offset in candidates:
        mapping = (numerator, denominator, offset, (count - 1) * denominator - (size - 1) * numerator + offset)
        attrs = _resize_attributes(mapping, (1, 1, 0, 0), mode)
        node = b.node("resize", Value((1, size, 1, size), torch.float32), shape=(1, count, 1, size), **attrs)
        try:
            check_tosa(node)
        except Unsupported:
            continue
        (got,) = evaluate(node, [torch.eye(size).view(1, size, 1, size)])
        if torch.allclose(got.view(count, size), matrix, atol=1e-4):
            return mapping
    return None


def _target_resizes(b: Builder, mappings: Sequence[Mapping], mode: str) -> bool:
    factors = {numerator / denominator for numerator, denominator, *_ in mappings}
    if b.target.resizes == "nearest_by_2_4_8":
        return mode == "nearest" and factors in ({2}, {4}, {8})
    return b.target.resizes == "any" or all(numerator.bit_count() == 1 for numerator, *_ in mappings)


def _resize(b: Builder, x: Value, matrices: Sequence[Tensor], mode: str) -> Value:
    """NHWC."""
    repeats_rows = mode == "nearest" and len(matrices[0]) % x.shape[1] == 0
    if x.shape[0] > 1 and b.target.resizes == "nearest_by_2_4_8" and repeats_rows:
        stacked = torch.block_diag(*[matrices[0]] * x.shape[0])  # This NPU resizes no batch.
        y = _resize(b, b.reshape(x, (1, -1, *x.shape[2:])), [stacked, matrices[1]], mode)
        return b.reshape(y, (x.shape[0], -1, *y.shape[2:]))
    rows, columns = (_as_tosa_resize(b, matrix, mode) for matrix in matrices)
    shape = (x.shape[0], *map(len, matrices), x.shape[3])
    if rows and columns and x.dtype.is_floating_point and min(x.shape[1:3]) > 1:
        if _target_resizes(b, (rows, columns), mode):
            return b.emit("resize", x, shape=shape, **_resize_attributes(rows, columns, mode))
        factor = shape[1] // x.shape[1]
        if mode == "bilinear" and rows[:3] == columns[:3] == (2 * factor, 2, 1 - factor):
            return _smoothed_repeat(b, x, factor)
    return resample(b, resample(b, x, 1, matrices[0]), 2, matrices[1])


def _box(factor: int) -> Tensor:
    return torch.ones(factor) if factor % 2 else torch.tensor([0.5, *[1.0] * (factor - 1), 0.5])


def _stretched(b: Builder, x: Value, factor: int, mode: str) -> Value:
    """NCW by a whole factor. A signal can be too long for a matrix."""
    x = b.move_axis(x, 1, -1)
    if mode != "nearest":
        x = b.concat([b.slice(x, 1, 0, 1), x, b.slice(x, 1, x.shape[1] - 1, x.shape[1])], 1)
    batch, length, channels = x.shape
    x = b.reshape(b.tile(b.reshape(x, (batch, length, 1, channels)), (1, 1, factor, 1)), (batch, 1, -1, channels))
    if mode != "nearest":
        box = _box(factor)
        weight = (box / factor).view(1, -1, 1, 1).expand(-1, -1, channels, 1)
        x = b.conv2d(x, weight, pad=(0, 0, *(len(box) // 2 - factor,) * 2), depthwise=True)
    return b.move_axis(x, -1, 1)


def _smoothed_repeat(b: Builder, x: Value, factor: int) -> Value:
    """Bilinear by a whole factor is the nearest neighbour under a box filter, with the edge repeated."""
    for axis in (1, 2):
        x = take(b, x, axis, torch.arange(-1, x.shape[axis] + 1).clamp(0, x.shape[axis] - 1))
    x = _resize(b, x, [torch.eye(size).repeat_interleave(factor, 0) for size in x.shape[1:3]], "nearest")
    box = _box(factor)
    weight = (torch.outer(box, box) / factor**2)[:, :, None, None].expand(-1, -1, x.shape[3], 1)
    return b.conv2d(x, weight, pad=(len(box) // 2 - factor,) * 4, depthwise=True)


def _upsample(op: Any, rank: int, mode: str) -> Callable[..., Value]:
    def lower(b: Lowering, x: Value, sizes: Sequence[int], *options: Any) -> Value:
        def matrix(axis: int) -> Tensor:
            size, ones = x.shape[2 + axis], (1,) * rank
            scales = with_axis((None,) * rank, axis, options[axis - rank])  # type: ignore[arg-type]
            impulses = torch.eye(size).view(size, 1, *with_axis(ones, axis, size))
            twos = (2,) * rank  # PyTorch's antialiasing goes wrong on an image that is one pixel wide.
            impulses = impulses.expand(size, 1, *with_axis(twos, axis, size)).contiguous()
            responses: Tensor = op(impulses, with_axis(twos, axis, sizes[axis]), *options[:-rank], *scales)
            return responses.movedim(2 + axis, -1).reshape(size, -1, sizes[axis])[:, 0].T

        factor, aligns_corners = sizes[0] / x.shape[2], mode != "nearest" and options[0]
        if rank == 1 and factor.is_integer() and options[-1] in (None, factor) and not aligns_corners:
            return _stretched(b, x, int(factor), mode)
        matrices = [matrix(axis) for axis in range(rank)]
        if rank == 2 and math.prod(sizes) > 1:
            return b.move_axis(_resize(b, b.move_axis(x, 1, -1), matrices, mode), -1, 1)
        for axis, each in enumerate(matrices, 2):
            x = resample(b, x, axis, each)
        return x

    return lower


_NEAREST = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_SMOOTH = ["upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"]
for _name in (*_NEAREST, *_SMOOTH, "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _op, _rank = getattr(aten, _name).default, int(_name.removesuffix("_aa")[-2])
    rule(_op)(_upsample(_op, _rank, "nearest" if _name in _NEAREST else "bilinear"))
