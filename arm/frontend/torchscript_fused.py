"""The fused operators that TorchScript holds where torch.export would give their parts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten
_KEY_PADDING = 1  # A type of mask.


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    projected = map(F.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (torch.unflatten(x, -1, (heads, -1)).transpose(1, 2) for x in projected)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool(), -torch.inf)
    shares = scores.softmax(-1)
    result = F.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, shares.mean(1) if need_weights and averages_weights else shares


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, norms_first, eps), norms, layers = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        weight, bias, out_weight, out_bias = projections
        return _attention(y, y, y, width, heads, weight, bias, out_weight, out_bias, mask, mask_type=mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = F.linear(y, *layers[:2])
        return F.linear(F.gelu(hidden) if uses_gelu else hidden.relu(), *layers[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norms_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


UNFUSED: dict[OpOverload, Callable[..., Any]] = {
    aten._convolution.default: lambda *args: aten.convolution.default(*args[:9]),  # The others are for cuDNN.
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
