"""Scaled dot-product attention."""

import math

import torch

from arm.errors import Unsupported
from arm.graph.ir import Value
from arm.ops.linear import matmul, swap_last
from arm.ops.normalization import softmax
from arm.ops.rules import Lowering, aten, rule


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
    rows = query.shape
    if grouped:  # The heads that share a key are more rows of one product.
        query = b.reshape(query, (*rows[:-3], key.shape[-3], -1, rows[-1]))
    scores = b.mul(matmul(b, query, swap_last(b, key)), 1 / math.sqrt(rows[-1]) if scale is None else scale)
    product_shape = scores.shape
    if grouped:
        scores = b.reshape(scores, (*scores.shape[:-3], *rows[-3:-1], -1))
    if is_causal:
        mask = b.constant(torch.ones(scores.shape[-2:], dtype=torch.bool).tril())
    if mask is not None:
        if mask.dtype == torch.bool:  # Not -inf: a row with nothing left would give NaN.
            mask = b.mul(b.convert(b.elementwise("logical_not", mask), scores.dtype), torch.finfo(scores.dtype).min / 2)
        scores = b.add(scores, mask)
    weights = softmax(b, scores, -1)
    return matmul(b, b.reshape(weights, product_shape) if grouped else weights, value)
