"""grid_sample. Places are found and bounded in integers, so no rounding can make one lie outside the image."""

import math
from itertools import product

import torch
from torch import Tensor

from arm.compiler.lowering.rules import aten, expansion

_NEAREST, _BICUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2


def _coordinate(unit: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _REFLECTION:
        periods = (unit + 1) / 4
        unit = 1 - 4 * (periods - periods.floor() - 0.5).abs()
    place = unit * ((size - align_corners) / 2) + (size - 1) / 2
    margin = 2 if mode == _BICUBIC else int(padding == _ZEROS)
    return place.clamp(-margin, size - 1 + margin)


def _cubic(distance: Tensor, is_near: bool) -> Tensor:
    if is_near:
        return (1.25 * distance - 2.25) * distance * distance + 1
    return ((3.75 - 0.75 * distance) * distance - 6) * distance + 3


def _neighbours(unit: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Each one's index along an axis, and its weight."""
    place = _coordinate(unit, size, mode, padding, align_corners)
    first = (place.round() if mode == _NEAREST else place.floor()).int()
    share = place - first
    pairs = [(first, torch.ones_like(place))] if mode == _NEAREST else [(first, 1 - share), (first + 1, share)]
    if mode == _BICUBIC:
        pairs = [(first + n, _cubic(share - n if n <= 0 else n - share, n in (0, 1))) for n in range(-1, 3)]
    if mode == _BICUBIC and padding == _REFLECTION:
        low, high = align_corners - 1, 2 * size - 1 - align_corners
        pairs = [(at.maximum(low - at).minimum(high - at), weight) for at, weight in pairs]
    if padding == _ZEROS:
        pairs = [(at, weight * ((at >= 0) & (at < size))) for at, weight in pairs]
    return [(at.clamp(0, size - 1), weight) for at, weight in pairs]


@expansion(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    (batch, channels), sizes = x.shape[:2], x.shape[2:]
    units = grid.reshape(batch, -1, len(sizes)).unbind(2)[::-1]
    axes = [_neighbours(unit, n, mode, padding, align_corners) for unit, n in zip(units, sizes)]
    pixels, terms = x.movedim(1, -1).reshape(-1, channels), []
    for corner in product(*axes):
        index = torch.arange(batch, dtype=torch.int32)[:, None]
        for (at, _), size in zip(corner, sizes):
            index = index * size + at
        weight = math.prod((weight for _, weight in corner[1:]), start=corner[0][1])
        terms.append(pixels.index_select(0, index.flatten()) * weight.reshape(-1, 1))
    return sum(terms[1:], terms[0]).view(*grid.shape[:-1], channels).movedim(-1, 1).contiguous()
