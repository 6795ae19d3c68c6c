"""Norms and softmax. Their inner steps are wide, so only what goes in and what comes out has 8 bits."""

from collections.abc import Sequence
from typing import Any

import torch

from arm.base.errors import Unsupported
from arm.compiler.lowering.rules import Lowering, aten, rule
from arm.ir.builder import Builder, producer, unreshaped
from arm.ir.graph import Value


def _affine(b: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else b.mul(x, weight)
    return x if bias is None else b.add(x, bias)


def _by_channel(b: Builder, x: Value, *parameters: Value | None) -> list[Value | None]:
    return [p and b.reshape(p, (-1, *(1,) * (x.rank - 2))) for p in parameters]


def _unit_rms(b: Builder, x: Value, axes: Sequence[int], eps: float) -> Value:
    with b.wide():
        return b.mul(x, b.elementwise("rsqrt", b.add(b.mean(b.mul(x, x), axes), eps)))


def _standardized(b: Builder, x: Value, axes: Sequence[int], eps: float) -> Value:
    with b.wide():
        return _unit_rms(b, b.sub(x, b.mean(x, axes)), axes, eps)


@rule(aten.native_batch_norm.default)
def batch_norm(
    b: Lowering, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, eps: float
) -> Value:
    if training and mean is not None:
        raise Unsupported("it is in training mode: call model.eval() before exporting")
    weight, bias, mean, variance = _by_channel(b, x, weight, bias, mean, variance)
    if training:
        return _affine(b, _standardized(b, x, [0, *range(2, x.rank)], eps), weight, bias)
    scale = _affine(b, b.elementwise("rsqrt", b.add(variance, eps)), weight, None)
    return _affine(b, x, scale, _affine(b, b.mul(b.mul(mean, scale), -1), None, bias))


@rule(aten._native_batch_norm_legit_no_training.default)
def frozen_batch_norm(
    b: Lowering, x: Value, weight: Any, bias: Any, mean: Value, variance: Value, *rest: float
) -> Value:
    return batch_norm(b, x, weight, bias, mean, variance, False, *rest)


@rule(aten.native_layer_norm.default)
def layer_norm(b: Lowering, x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Value:
    return _affine(b, _standardized(b, x, range(-len(shape), 0), eps), weight, bias)


@rule(aten.rms_norm.default)
def rms_norm(b: Lowering, x: Value, shape: Sequence[int], weight: Any, eps: float | None) -> Value:
    eps = torch.finfo(b.results[0].dtype).eps if eps is None else eps
    return _affine(b, _unit_rms(b, x, range(-len(shape), 0), eps), weight, None)


@rule(aten.native_group_norm.default)
def group_norm(
    b: Lowering, x: Value, weight: Any, bias: Any, batch: int, channels: int, plane: int, groups: int, eps: float
) -> Value:
    grouped = b.reshape(x, (batch, groups, channels // groups, *x.shape[2:]))
    normal = b.reshape(_standardized(b, grouped, range(2, grouped.rank), eps), x.shape)
    return _affine(b, normal, *_by_channel(b, x, weight, bias))


def _shifted(b: Builder, x: Value, axis: int) -> Value:
    return b.elementwise("sub", x, b.reduce("reduce_max", x, [axis]), logits=True)


def _total(b: Builder, powers: Value, axis: int) -> Value:
    total = b.sum(powers, [axis])
    with b.wide():
        return b.clamp(total, low=1.0) if b.quantized else total  # It is at least 1: keep a pole out of the tables.


@rule(aten._softmax.default, aten._safe_softmax.default)
def softmax(b: Builder, x: Value, axis: int, *_: Any) -> Value:
    x = b.with_rank(x, max(1, x.rank))
    shifted = _shifted(b, x, axis)
    with b.wide():
        powers = b.elementwise("exp", shifted)
        share = b.elementwise("reciprocal", _total(b, powers, axis))
        return b.mul(powers, share)


def unnormalized(b: Builder, weights: Value) -> tuple[Value, Value] | None:
    """A softmax over the last axis as its exponentials and each row's factor, which can wait until after a product.

    The largest exponential of every row is 1, so they use all of their 8 bits, which probabilities seldom do.
    """
    node = producer(unreshaped(weights), "mul")
    exp = node and producer(node.inputs[0], "exp")
    shift = exp and producer(exp.inputs[0], "sub")
    if not (b.quantized and node and shift and shift.logits):
        return None
    scores, axis = shift.inputs[0], -1
    if scores.shape[-1] != weights.shape[-1] or not scores.shape[-1] > node.inputs[1].shape[-1] == 1:
        return None
    with b.wide():
        shifted = _shifted(b, scores, axis)
    powers = b.elementwise("exp", shifted)
    total = _total(b, powers, axis)
    with b.wide():
        return b.reshape(powers, weights.shape), b.reshape(b.elementwise("reciprocal", total), (*weights.shape[:-1], 1))


@rule(aten._log_softmax.default)
def log_softmax(b: Lowering, x: Value, axis: int, *_: Any) -> Value:
    shifted = _shifted(b, b.with_rank(x, max(1, x.rank)), axis)
    with b.wide():
        return b.sub(shifted, b.elementwise("log", _total(b, b.elementwise("exp", shifted), axis)))
