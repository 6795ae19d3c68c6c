"""Matrix products. One with a constant side is a 1x1 convolution, which has a scale for each channel."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from arm.compiler.lowering.arithmetic import promoted
from arm.compiler.lowering.normalization import unnormalized
from arm.compiler.lowering.rules import Lowering, aten, expansion, rule
from arm.ir.builder import Builder, Number
from arm.ir.graph import Value


def swap_last(b: Builder, x: Value) -> Value:
    return b.move_axis(x, -1, -2)


@rule(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(b: Lowering, x: Value, y: Value) -> Value:
    x, y = b.with_rank(x, max(2, x.rank)), y if y.rank > 1 else b.reshape(y, (y.numel, 1))
    batch = tuple(torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]))
    shape = (*batch, x.shape[-2], y.shape[-1])
    if not x.numel:
        return b.constant(torch.zeros(shape), x.dtype)
    if not x.dtype.is_floating_point:
        x, y = promoted(b, x, y)
        products = b.mul(b.reshape(x, (*x.shape, 1)), b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])))
        return b.reshape(b.sum(products, [-2]), shape)
    if y.data is None and (softmax := unnormalized(b, x)):
        total = matmul(b, softmax[0], y)
        with b.wide():
            return b.mul(total, softmax[1])
    if x.data is not None and x.numel == x.shape[-2] * x.shape[-1]:
        return b.reshape(swap_last(b, b.linear(swap_last(b, y), b.reshape(x, x.shape[-2:]))), shape)
    if y.numel == y.shape[-2] * y.shape[-1]:
        if y.data is not None:
            return b.reshape(b.linear(x, y.rearranged(lambda w: w.reshape(w.shape[-2:]).T)), shape)
        return b.reshape(b.matmul(b.reshape(x, (1, -1, x.shape[-1])), b.reshape(y, (1, *y.shape[-2:]))), shape)
    x, y = (b.reshape(b.broadcast(v, (*batch, *v.shape[-2:])), (-1, *v.shape[-2:])) for v in (x, y))
    return b.reshape(b.matmul(x, y), shape)


@rule(aten.linear.default)
def linear(b: Lowering, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.data is None or weight.rank != 2:
        y = matmul(b, x, swap_last(b, weight) if weight.rank > 1 else weight)
    elif bias is not None and bias.data is not None and bias.shape == weight.shape[:1]:
        return b.linear(x, weight, bias.data)
    else:
        y = b.linear(x, weight)
    return y if bias is None else b.add(b.reshape(y, b.shape), bias)


@rule(aten.addmm.default, aten.baddbmm.default)
def addmm(b: Lowering, bias: Value, x: Value, y: Value, beta: Number, alpha: Number) -> Value:
    product = b.mul(matmul(b, x, y), alpha)
    return b.add(product, b.mul(bias, beta)) if beta else product


expansion(aten.addbmm.default)(lambda bias, x, y, beta=1, alpha=1: beta * bias + alpha * (x @ y).sum(0))
expansion(aten._cdist_forward.default)(lambda x, y, p, *_: vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1))


@expansion(aten.bilinear.default)
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.nn.functional.linear((x[..., :, None] * y[..., None, :]).flatten(-2), weight.flatten(1), bias)


@expansion(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return vector_norm(x[first] - x[second], p, -1)
