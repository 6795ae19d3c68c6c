"""Operators that only move elements."""

import torch
from torch import nn, randn
from torch.nn import functional as F

from arm.testing.cases.case import Case, bools, integers

aten = torch.ops.aten
torch.manual_seed(0)
X, IMAGE, VOLUME = randn(2, 4, 6), randn(1, 4, 6, 6), randn(1, 2, 4, 5, 4)
_MODES = ("constant", "reflect", "replicate", "circular")


def _written(x, y):
    x = x.clone()
    x[:, 1] = y[:, 0]
    x[0, :, ::2] += 1
    x.transpose(0, 2)[4:].mul_(2)
    return x


def _diagonals(x, y):
    return x.diagonal(1, 1, 2), torch.diag_embed(y), torch.diagonal_scatter(x, y, 0, 1, 2), x[0, :, :4].trace()


CASES = [
    Case("views", lambda x: (x.view(8, 6), x.flatten(), x.unsqueeze(1), x.unflatten(2, (2, 3)), x[:1].squeeze()), X),
    Case("identity", lambda x: (x, x.clone(), x.detach(), x.float(), x.contiguous(), aten.alias(x)), X),
    Case("permute", lambda x: (x.permute(0, 2, 3, 1), x.mT, x.transpose(0, 2), x.movedim(1, 2)), randn(2, 3, 4, 5)),
    Case("permute_rank_7", lambda x: x.permute(6, 4, 2, 0, 5, 3, 1), randn(2, 2, 3, 2, 2, 2, 2)),
    Case("permute_long_axis", lambda x: x.T, randn(65540, 2)),
    Case("rank_7", lambda x: (x[:, 1:, :, 1:, :, 1:].tanh().sum((0, 2, 4, 6)), x.flip(3)), randn(2, 3, 2, 3, 2, 3, 2)),
    Case("slices", lambda x: (x[:, 1:3], x[..., ::2], x[1], x[:, -1, 1::4], x.narrow(2, 1, 3)), X),
    Case("splits", lambda x: (*x.split([1, 3], 1), *x.chunk(2, 2), *x.unbind(0), *x.tensor_split(3, 1)), X),
    Case("joins", lambda x, y: (torch.cat([x, y, x], 1), torch.stack([x, y], -1), torch.vstack([x, y])), X, 2 * X),
    Case("cat_with_empty", lambda x: torch.cat([x, x[:, :0], torch.ones(2, 1, 6)], 1), X),
    Case("cat_of_many", lambda x: torch.cat([x] * 70), randn(1, 3)),
    Case("repeats", lambda x: (x.repeat(2, 1, 1, 2), x[:, :1].expand(3, 2, 5, 6), x.repeat_interleave(2, 1)), X),
    Case("flips", lambda x: (x.flip(0), x.flip(1, 2), x.roll(2, -1), x.roll(5), x.rot90(1, (1, 2))), X),
    Case("moves_of_integers", lambda a: (a.mT, a.flip(1), a.repeat(2, 1), F.pad(a, (1, 2))), integers(-999, 999, 3, 4)),
    Case("moves_of_bools", lambda m: (m.mT, m.flip(1), torch.cat([m, m]), m[1:], m.expand(2, 3, 4)), bools(3, 4)),
    Case("moves_of_bytes", lambda a: (a.mT, a[1:], F.pad(a, (1, 1), value=200)), integers(0, 256, 3, 4).byte()),
    Case("pad_1d", lambda x: [F.pad(x, (2, 3), mode) for mode in _MODES], X),
    Case("pad_2d", lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in _MODES], IMAGE),
    Case("pad_3d", lambda x: [F.pad(x, (1, 1, 2, 0, 1, 2), mode) for mode in _MODES], VOLUME),
    Case("pad_value_and_crop", lambda x: F.pad(x, (-1, 2, 1, -2), value=4.0), X),
    Case("shuffles", lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3), F.channel_shuffle(x, 2)), IMAGE),
    Case("unfold", lambda x: (x.unfold(2, 3, 2), x.unfold(1, 2, 2), x.as_strided((3, 4), (5, 2), 1)), X),
    Case("im2col", nn.Unfold(3, dilation=2, padding=1, stride=2), IMAGE),
    Case("col2im", nn.Fold((5, 6), 3, padding=1, stride=2), randn(1, 18, 9)),
    Case("triangles", lambda x: (x.tril(), x.triu(1), x.tril(-2)), X),
    Case("diagonals", _diagonals, X, randn(2, 4)),
    Case("strided_write", lambda x, y: x.as_strided_scatter(y, (2, 4), (9, 2), 3), X, randn(2, 4)),
    Case("empty_operands", lambda x: (x[:, :0].sum(1) + x[:, 0], x[0] + x[0, :, :0] @ x[1, :0]), X),
    Case("writes_through_views", _written, X, randn(2, 4, 6)),
    Case("constants", lambda x: (x + torch.eye(4, 6) + torch.linspace(0, 1, 6), torch.ones_like(x)), X),
    Case("channels_last", lambda x: x.relu() + 1, IMAGE.contiguous(memory_format=torch.channels_last)),
    Case("meshgrid", lambda x, y: torch.meshgrid(x, y, indexing="ij"), randn(3), randn(4)),
]
