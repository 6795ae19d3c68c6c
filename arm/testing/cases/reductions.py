"""Reductions, scans and orderings."""

import torch
from torch import randn
from torch.nn import functional as F

from arm.testing.cases.case import Case, between, bools, distinct, integers

torch.manual_seed(0)
X, RANKED, A = randn(3, 5, 8) + 0.5, distinct(2, 5, 6), integers(-9, 9, 3, 7)

CASES = [
    Case("sum", lambda x: (x.sum(), x.sum(1), x.sum((0, 2), keepdim=True), x.sum(-1)), X),
    Case("mean", lambda x: (x.mean(), x.mean(0), x.mean((1, 2)), x.mean(-1, keepdim=True)), X),
    Case("mean_large", lambda x: (x.mean((2, 3)), x.mean()), randn(1, 3, 70, 131) + 1),
    Case("sum_of_integers", lambda a, m: (a.sum(1), a.sum(), m.sum(0), a.count_nonzero(1)), A, bools(3, 7)),
    Case("variance", lambda x: (x.var(), x.var(1, correction=0), x.std(-1), *torch.var_mean(x, 2)), X),
    Case("norms", lambda x: (x.norm(dim=1), x.norm(1, -1), x.norm(torch.inf, 0), x.norm(3), F.normalize(x)), X),
    Case("logsumexp", lambda x: x.logsumexp(-1), X),
    Case("amax", lambda x: (x.amax((0, 2)), x.amin(1), x.max(), x.min(), *x.aminmax(dim=2)), X),
    Case("extremes_of_integers", lambda a: (a.amax(1), a.min(), a.argmax(1), a.argmin(0)), A),
    Case("argmax", lambda x: (x.argmax(), x.argmax(1), x.argmin(-1, keepdim=True)), RANKED),
    Case("max_with_indices", lambda x: (*x.max(1), *x.min(-1, keepdim=True)), RANKED),
    Case("any_all", lambda m, x: (m.any(), m.any(1), m.all(0), (x > 0).all(-1)), bools(3, 4), RANKED),
    Case("prod", lambda x: (x.prod(), x.prod(1), x.prod(0, keepdim=True)), between(0.7, 1.4, 3, 5)),
    Case("prod_of_integers", lambda a: (a.prod(1), a.cumprod(0)), A[:, :5].contiguous()),
    Case("cumsum", lambda x: (x.cumsum(0), x.cumsum(-1), x.diff(dim=1)), X),
    Case("cumsum_long", lambda x: x.cumsum(1), randn(2, 1500) + 0.3),
    Case("cumsum_of_integers", lambda a, m: (a.cumsum(1), m.cumsum(0)), A, bools(3, 7)),
    Case("scans", lambda x: (x.cumprod(1), x.cummax(1)[0], x.cummin(0)[0], x.logcumsumexp(1)), between(0.5, 1.5, 3, 6)),
    Case("topk", lambda x: (*x.topk(3), *x.topk(2, 1, largest=False)), RANKED),
    Case("topk_with_ties", lambda x: x.topk(4)[0], integers(0, 3, 2, 9).float()),
    Case("sort", lambda x: (*x.sort(), x.argsort(1, descending=True), *x.median(1), *x.kthvalue(2)), RANKED),
    Case("topk_of_many", lambda x: x.topk(3), distinct(2, 60)),
    Case("topk_of_too_many", lambda x: x.topk(20)[0], randn(1100), on_cpu={"all": "pairs of elements"}),
    Case("sort_stable", lambda a: a.sort(dim=1, stable=True)[0], A),
    Case("softmax", lambda x: (x.softmax(-1), x.softmax(0), x.log_softmax(1), F.softmin(x, 1)), 2 * X),
]
