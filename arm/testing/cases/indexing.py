"""Reading and writing by index."""

import torch
from torch import nn, randn, tensor
from torch.nn import functional as F

from arm.testing.cases.case import Case, between, bools, integers

torch.manual_seed(0)
X, NEW = randn(3, 6, 4), randn(3, 2, 4)
ROWS, PLACES = tensor([4, 1]), torch.rand(3, 6, 4).argsort(1)[:, :2].contiguous()
REPEATED, MASK = integers(0, 6, 3, 2, 4).long(), bools(3, 6)
TABLE = torch.arange(24.0).view(6, 4).sin()
IMAGE, GRID = randn(2, 3, 5, 6), between(-1.2, 1.2, 2, 4, 3, 2)


def _put(x, index, new):
    x = x.clone()
    x[:, index] = new
    return x


def _put_by_mask(x, mask):
    x = x.clone()
    x[mask] = 0.5
    return x


def _sampled(x, grid):
    padded = [F.grid_sample(x, grid, "bilinear", mode, False) for mode in ("zeros", "border", "reflection")]
    return *padded, F.grid_sample(x, grid, align_corners=True)


def _sampled_volume(x, grid):
    return F.grid_sample(x, grid, align_corners=True)


def _bags(tokens, offsets):
    return [F.embedding_bag(tokens, TABLE, offsets, mode=mode) for mode in ("sum", "mean", "max")]


def _sampled_by_cubics(x):
    forms = (("zeros", True), ("border", False), ("reflection", False), ("reflection", True))
    return [F.grid_sample(x, GRID[:, :1], "bicubic", *form) for form in forms]


def _unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


CASES = [
    Case("index_constant", lambda x: (x[:, [5, 0, 0, 2]], x[[0, 2], :, [1, -1]], x[MASK], x.index_select(1, ROWS)), X),
    Case("index_constant_long", lambda x: x[:, torch.arange(90) * 37 % 50], randn(2, 50)),
    Case("index", lambda x, i: (x[:, i], x[i % 3, :, i - 2], x.index_select(1, i)), X, ROWS),
    Case("index_of_integers", lambda a, i: a[i], integers(-9999, 9999, 6, 3), ROWS.int()),
    Case("index_of_bools", lambda m, i: m[:, i], MASK, ROWS.int()),
    Case("gather", lambda x, i: (x.gather(1, i), x.gather(1, PLACES), x.take_along_dim(i, 1), x.take(i)), X, REPEATED),
    Case("embedding", nn.Embedding(300, 8), integers(0, 300, 2, 5).long(), on_cpu={"u55": "GATHER"}),
    Case("embedding_bag", nn.EmbeddingBag(30, 8), integers(0, 30, 2, 5)),
    Case("embedding_bag_frozen", _bags, integers(0, 6, 7), tensor([0, 2, 2], dtype=torch.int32)),
    Case("embedding_by_int32", nn.Embedding(30, 8), integers(0, 30, 2, 5)),
    Case("index_large", lambda x, i: x[i], randn(600, 64), integers(0, 600, 64), on_cpu={"u55": "GATHER"}),
    Case("one_hot", lambda i: F.one_hot(i, 6), ROWS),
    Case("put_constant", lambda x, y: (_put(x, ROWS, y), x.index_copy(1, ROWS, y), x.scatter(1, PLACES, y)), X, NEW),
    Case("put", lambda x, i, y: (_put(x, i, y), x.index_copy(1, i, y), x.index_fill(1, i, 2.0)), X, ROWS, NEW),
    Case("put_separated", lambda x, i, y: x.index_put((i % 3, i), y), X, tensor([4, -1]), randn(4)),
    Case("put_by_mask", lambda x, m: (_put_by_mask(x, m), _put_by_mask(x, MASK)), X, bools(3, 6)),
    Case("put_integers", lambda a, i, b: a.index_copy(0, i, b), integers(-999, 999, 6, 3), ROWS, integers(0, 9, 2, 3)),
    Case("scatter", lambda x, i, y: (x.scatter(1, i, y), x.scatter(1, i, 1.5)), X, PLACES, NEW),
    Case("scatter_add", lambda x, i, y: (x.scatter_add(1, i, y), x.scatter_add(1, REPEATED, y)), X, REPEATED, NEW),
    Case("index_add", lambda x, i, y: (x.index_add(1, i, y), x.index_add(1, ROWS, y, alpha=2)), X, tensor([3, 3]), NEW),
    Case("put_accumulate", lambda x, i, y: x.index_put((i,), y, True), X[0], tensor([3, 0, 3]), randn(3, 4)),
    Case("masked_scatter_constant", lambda x, y: x.masked_scatter(MASK, y), randn(3, 6), randn(18)),
    Case(
        "grid_sample_constant", lambda x: (*_sampled(x, GRID), F.grid_sample(x, GRID, "nearest", "zeros", True)), IMAGE
    ),
    Case("grid_sample", _sampled, IMAGE, GRID, min_db=20),
    Case("grid_sample_3d", _sampled_volume, randn(1, 2, 3, 3, 4), between(-1, 1, 1, 2, 2, 3, 3), min_db=20),
    Case("grid_sample_bicubic", _sampled_by_cubics, IMAGE),
    Case("searchsorted", torch.searchsorted, integers(0, 9, 2, 6).sort()[0], integers(0, 9, 2, 3)),
    Case("affine_grid", lambda theta: F.affine_grid(theta, (2, 1, 4, 5), align_corners=False), randn(2, 2, 3)),
    Case("max_unpool", _unpooled, torch.randperm(48).view(1, 2, 4, 6) / 8),
    Case("bucketize", lambda x: torch.bucketize(x, tensor([-1.5, 0.5, 2.5])), torch.arange(-4.0, 5.0)),
]
