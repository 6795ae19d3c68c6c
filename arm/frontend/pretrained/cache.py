"""Gives a decoder of any architecture a cache of a fixed size, through the attention function that it calls."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

POSITION = "position"  # The state that counts the tokens in the cache.
_IMPLEMENTATION = "arm_aot"
_HIDDEN = -1e9


def add_position(model: nn.Module) -> None:
    model.register_buffer(POSITION, torch.zeros(1, dtype=torch.int32))


@contextmanager
def caching(model: Any, context: int, rows: int, encodes: bool = False) -> Iterator[Tensor]:
    """Gives the positions of the next `rows` tokens. Meanwhile attention reads and writes its layer's buffers.

    Attention over an encoder's output stores its keys and values if this call `encodes`, and else reads them.
    """
    from transformers import AttentionInterface  # optional

    positions = model.get_buffer(POSITION) + torch.arange(rows, dtype=torch.int32)
    AttentionInterface.register(_IMPLEMENTATION, partial(_attend, positions, context, encodes))
    with ExitStack() as stack:
        stack.enter_context(patch.object(model.config, "_attn_implementation_internal", _IMPLEMENTATION))
        for layer in model.modules():
            if type(layer).__name__.endswith("RotaryEmbedding"):
                stack.enter_context(patch.object(layer, "forward", partial(_looked_up, layer.forward, context)))
        yield positions.clamp(max=context - 1)[None]


def _looked_up(rotary: Callable[..., Any], context: int, x: Tensor, position_ids: Tensor, *rest: Any) -> Any:
    """Integers lose the phase of a large angle, so the sines and cosines of all positions become tables."""
    tables = rotary(x, torch.arange(context)[None], *rest)
    return tuple(F.embedding(position_ids, table[0]) for table in tables)


def _attend(
    positions: Tensor,
    context: int,
    encodes: bool,
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_others: Any,
) -> tuple[Tensor, None]:
    _, heads, rows, depth = query.shape
    is_causal, places = getattr(layer, "is_causal", True), torch.arange(context, dtype=torch.int32)
    if not hasattr(layer, "keys"):
        groups, length = key.shape[1], context if is_causal else key.shape[2]
        layer.register_buffer("keys", torch.zeros(groups, length, depth))
        layer.register_buffer("values", torch.zeros(groups, length, value.shape[3]))
    keys, values = layer.get_buffer("keys"), layer.get_buffer("values")
    if is_causal and not encodes:
        # The places after the last token get copies of it. The mask hides them until they are written again.
        offsets = places - positions[0]
        for cache, new in ((keys, key), (values, value)):
            cache.copy_(torch.where(offsets[:, None] >= 0, _spread(new, offsets), cache))
    elif encodes and not is_causal:
        keys.copy_(key[0])
        values.copy_(value[0])
    # An NPU transposes the second operand of a product, so that is the small one.
    scores = (keys @ query.reshape(len(keys), -1, depth).mT).mT * (depth**-0.5 if scaling is None else scaling)
    scores = (scores if softcap is None else (scores / softcap).tanh() * softcap).reshape(heads, rows, -1)
    if is_causal:
        is_hidden = places > positions[:, None]
        if sliding_window and sliding_window < context:
            is_hidden = is_hidden | (places <= positions[:, None] - sliding_window)
        scores = scores + torch.where(is_hidden, _HIDDEN, 0.0)
    shares = scores.softmax(-1).reshape(len(keys), -1, scores.shape[-1])
    return (shares @ values).reshape(1, heads, rows, -1).transpose(1, 2), None


def _spread(new: Tensor, offsets: Tensor) -> Tensor:
    """From [1, heads, rows, depth], the row for each place of the cache, or the only one."""
    _, heads, rows, _ = new.shape
    if rows == 1:
        return new[0]
    rows_of_heads = offsets.clamp(0, rows - 1) * heads + torch.arange(heads, dtype=torch.int32)[:, None]
    return F.embedding(rows_of_heads, new[0].transpose(0, 1).flatten(0, 1))
