"""Scaled dot-product attention."""

import math

import torch

from arm.base.errors import Unsupported
from arm.compiler.lowering.linear import matmul, swap_last
from arm.compiler.lowering.normalization import softmax
from arm.compiler.lowering.rules import Lowering, aten, rule
from arm.ir.graph import Value

_MIN_SCORES_APART = 1024
_MAX_HEADS_APART = 32


def _attend(b: Lowering, query: Value, key: Value, value: Value, mask: Value | None, scale: float) -> Value:
    scores = b.mul(matmul(b, query, swap_last(b, key)), scale)
    return matmul(b, softmax(b, scores if mask is None else b.add(scores, mask), -1), value)


def _head(b: Lowering, x: Value, head: int, heads: int) -> Value:
    """A key or a mask may serve several heads."""
    at = head * x.shape[-3] // heads
    return b.slice(x, -3, at, at + 1)


def _for_each_head(b: Lowering, x: Value, heads: int) -> Value:
    return x if x.shape[-3] in (1, heads) else b.concat([_head(b, x, head, heads) for head in range(heads)], -3)


@rule(aten.scaled_dot_product_attention.default)
def attention(
    b: Lowering,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
) -> Value:
    if dropout:
        raise Unsupported("it has dropout: call model.eval() before exporting")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if is_causal:
        mask = b.constant(torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril())
    if mask is not None and (is_open := _open_rows(b, mask)):  # PyTorch gives zeros for the others.
        mask = b.select(is_open, mask, b.constant(mask.dtype == torch.bool, mask.dtype))
        return b.mul(_masked(b, query, key, value, mask, scale, grouped), b.convert(is_open, query.dtype))
    return _masked(b, query, key, value, mask, scale, grouped)


def _open_rows(b: Lowering, mask: Value) -> Value | None:
    """Which rows of a mask let some key through, unless all are known to. Integers cannot tell -inf from very low."""
    if mask.dtype != torch.bool and mask.data is None and b.quantized:
        return None
    allowed = mask if mask.dtype == torch.bool else b.elementwise("greater", mask, -math.inf)
    is_open = b.reduce("reduce_any", allowed, [-1])
    return None if is_open.data is not None and bool(is_open.data.all()) else is_open


def _masked(
    b: Lowering, query: Value, key: Value, value: Value, mask: Value | None, scale: float, grouped: bool
) -> Value:
    if mask is not None and mask.dtype == torch.bool:  # Not -inf: a row with nothing left would give NaN.
        mask = b.mul(b.convert(b.elementwise("logical_not", mask), query.dtype), torch.finfo(query.dtype).min / 2)
    rank, heads = max(3, len(b.shape)), (1, *b.shape)[-3]
    query, key, value = (b.with_rank(x, rank) for x in (query, key, value))
    mask = mask and b.with_rank(mask, rank)
    is_large = query.shape[-2] * key.shape[-2] >= _MIN_SCORES_APART and heads <= _MAX_HEADS_APART
    if not (is_large and b.quantized and not b.target.prefers_batched_matmul):
        key, value = (_for_each_head(b, x, heads) for x in (key, value))
        return _attend(b, query, key, value, mask, scale)

    # One head at a time: the scores take a fraction of the RAM, and each head's are scaled to suit them.
    def attend(head: int) -> Value:
        q, k, v = (_head(b, x, head, heads) for x in (query, key, value))
        return _attend(b, q, k, v, mask and _head(b, mask, head, heads), scale)

    return b.concat([attend(head) for head in range(heads)], -3)
