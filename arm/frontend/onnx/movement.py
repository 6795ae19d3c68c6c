"""ONNX's operators that make, move and pick elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from arm.frontend.onnx.entries import Entry, Ints, dtype_of, is_constant, require


def _constant(**attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    require(name in ("value", "value_float", "value_floats", "value_int", "value_ints"), f"{name} is not supported")
    return value if name == "value" else torch.tensor(value, dtype=torch.float32 if "float" in name else torch.int64)


def _eye_like(x: Tensor, /, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return (torch.arange(rows)[:, None] + k == torch.arange(columns)).to(dtype_of(dtype) if dtype else x.dtype)


def _range(start: Tensor, limit: Tensor, delta: Tensor, /) -> Tensor:
    require(all(map(is_constant, (start, limit, delta))), "its length must not depend on the model's input")
    return start + torch.arange(max(0, math.ceil((limit.item() - start.item()) / delta.item()))).to(start.dtype) * delta


def _reshape(x: Tensor, /, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


def _flatten(x: Tensor, /, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(x: Tensor, /, axes: Ints = ()) -> Tensor:
    require(all(x.shape[axis] == 1 for axis in axes), f"it drops the axes {axes}, and not all of those have size 1")
    return x.squeeze(tuple(axes)) if axes else x.squeeze()


def _unsqueeze(x: Tensor, /, axes: Ints | int) -> Tensor:
    added = np.atleast_1d(axes).tolist()
    for axis in sorted(range(x.dim() + len(added))[axis] for axis in added):
        x = x.unsqueeze(axis)
    return x


def _slice(x: Tensor, /, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Tensor:
    count = len(starts)
    for start, end, axis, step in zip(starts, ends, axes or range(count), steps or [1] * count, strict=True):
        size = x.shape[axis]
        places = range(size)[max(start, -size) : end : step]
        if step < 0 and places:
            x, places = x.flip(axis), range(size - 1 - places[0], size - places[-1], -step)
        if len(places) < size:
            bounds = (places[0], places[-1] + 1, min(places.step, size)) if places else (0, 0)
            x = torch.ops.aten.slice(x, axis, *bounds)
    return x


def _split(x: Tensor, /, split: Ints = (), *, axis: int = 0, num_outputs: int = 0, outputs: int) -> Any:
    size, count = x.shape[axis], num_outputs or outputs
    part = -(-size // count)
    return x.split(list(split) or [max(0, min(part, size - at * part)) for at in range(count)], axis)


def _split_to_sequence(x: Tensor, /, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    return list(x.unbind(axis) if split is None and not keepdims else x.split(1 if split is None else split, axis))


def _insert(sequence: list[Tensor], x: Tensor, /, position: Any = None) -> list[Tensor]:
    at = len(sequence) if position is None else np.asarray(position).item()
    return [*sequence[:at], x, *sequence[at:]]


def padded(x: Tensor, before: Ints, after: Ints, mode: str = "constant", value: float = 0) -> Tensor:
    """Along the last axes. A negative amount crops."""
    pairs = list(zip(before, after, strict=True))
    for axis, (left, right) in enumerate(pairs, x.dim() - len(pairs)):
        if min(left, right) < 0:
            x = x.narrow(axis, max(0, -left), x.shape[axis] + min(0, left) + min(0, right))
        if mode != "constant" and max(left, right) > 0:
            places = np.pad(np.arange(x.shape[axis]), (max(0, left), max(0, right)), mode)  # type: ignore[call-overload]
            x = x.index_select(axis, torch.from_numpy(places))
    amounts = [max(0, amount) for pair in reversed(pairs) for amount in pair]
    return F.pad(x, amounts, value=value) if mode == "constant" and any(amounts) else x


def _pad(x: Tensor, /, pads: Ints, constant_value: Any = 0, axes: Ints = (), *, mode: str = "constant") -> Tensor:
    require(mode in ("constant", "edge", "reflect", "wrap"), f"there is no mode {mode}")
    amounts = np.zeros((2, x.dim()), np.int64)
    amounts[:, list(axes or range(x.dim()))] = np.reshape(pads, (2, -1))
    return padded(x, *amounts.tolist(), mode=mode, value=np.asarray(constant_value).sum().item())  # type: ignore[misc]


def _depth_to_space(x: Tensor, /, *, blocksize: int, mode: str = "DCR") -> Tensor:
    by_block = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle({"CRD": x, "DCR": by_block}[mode], blocksize)


def _space_to_depth(x: Tensor, /, *, blocksize: int) -> Tensor:
    blocks = torch.unflatten(x.unflatten(3, (-1, blocksize)), 2, (-1, blocksize))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def _from_start(indices: Tensor, size: int) -> Tensor:
    """A negative index counts from the end."""
    return torch.where(indices < 0, indices + size, indices).long()


def _gather(x: Tensor, indices: Tensor, /, *, axis: int = 0) -> Tensor:
    axis = range(x.dim())[axis]
    if not indices.dim() and is_constant(indices):
        return x.select(axis, int(indices))
    indices = _from_start(indices, x.shape[axis])
    if x.dim() == 2 and not axis:
        return F.embedding(indices, x)
    return x.index_select(axis, indices.flatten()).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _gather_nd(x: Tensor, indices: Tensor, /, *, batch_dims: int = 0) -> Tensor:
    rank = indices.dim() - 1
    batch = [torch.arange(x.shape[axis]).view(-1, *[1] * (rank - 1 - axis)) for axis in range(batch_dims)]
    return x[(*batch, *indices.unbind(-1))]


def _scatter_elements(x: Tensor, indices: Tensor, new: Tensor, /, *, axis: int = 0, reduction: str = "none") -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction in ("none", "add"):
        return (x.scatter if reduction == "none" else x.scatter_add)(axis, indices, new)
    places = torch.arange(x.numel()).view(x.shape).gather(axis, indices)
    return _combined(x.flatten(), places.flatten(), new.flatten(), reduction).view(x.shape)


def _scatter_nd(x: Tensor, indices: Tensor, new: Tensor, /, *, reduction: str = "none") -> Tensor:
    if reduction in ("none", "add"):
        return x.index_put(indices.unbind(-1), new, reduction == "add")
    places = torch.arange(x.numel()).view(x.shape)[indices.unbind(-1)]
    return _combined(x.flatten(), places.flatten(), new.flatten(), reduction).view(x.shape)


def _combined(x: Tensor, places: Tensor, new: Tensor, reduction: str) -> Tensor:
    require(len(x) * len(places) <= 1 << 20, f"it is too large for the reduction {reduction}")
    hits = places[:, None] == torch.arange(len(x))
    rows = torch.cat([x[None], torch.where(hits, new[:, None], torch.ones_like(x) if reduction == "mul" else x)])
    return {"mul": rows.prod, "max": rows.amax, "min": rows.amin}[reduction](0).to(x.dtype)  # type: ignore[operator,no-any-return]


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, /, *, axis: int = -1) -> Tensor:
    require(is_constant(depth), "its depth must not depend on the model's input")
    hits = _from_start(indices.long(), int(depth))[..., None] == torch.arange(int(depth))
    return torch.where(hits, values[1], values[0]).movedim(-1, axis)


def _compress(x: Tensor, /, condition: Sequence[bool], *, axis: int | None = None) -> Tensor:
    places = torch.from_numpy(np.flatnonzero(condition))
    return x.flatten()[places] if axis is None else x.index_select(axis, places)


def _non_zero(x: Tensor, /) -> Tensor:
    require(is_constant(x), "its shape must not depend on the model's input")
    return x.nonzero().T


def _reverse_sequence(x: Tensor, /, sequence_lens: Ints, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    rows = zip(x.movedim((batch_axis, time_axis), (0, 1)), sequence_lens, strict=True)
    reversed_rows = torch.stack([torch.cat([row[:length].flip(0), row[length:]]) for row, length in rows])
    return reversed_rows.movedim((0, 1), (batch_axis, time_axis))


MOVEMENT: dict[str, Entry] = {
    "Compress": _compress,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "ConcatFromSequence": lambda xs, /, *, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(xs, axis),
    "Constant": _constant,
    "ConstantOfShape": lambda shape, *, value=None: (torch.zeros(()) if value is None else value.view(())).repeat(
        shape
    ),
    "DepthToSpace": _depth_to_space,
    "Expand": lambda x, /, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda x, indices, /, *, axis=0: x.gather(axis, _from_start(indices, x.shape[axis])),
    "GatherND": _gather_nd,
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda xs, /, position: xs[np.asarray(position).item()],
    "SequenceConstruct": lambda *xs: list(xs),
    "SequenceEmpty": lambda *, dtype=1: [],
    "SequenceInsert": _insert,
    "SequenceLength": lambda xs, /: torch.tensor(len(xs)),
    "Shape": lambda x, /, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x, /: torch.tensor(x.numel()),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": lambda x, /, repeats: x.repeat(repeats),
    "Transpose": lambda x, /, *, perm=(): x.permute(perm or list(reversed(range(x.dim())))),
    "Trilu": lambda x, /, k=0, *, upper=1: (x.triu if upper else x.tril)(np.asarray(k).item()),
    "Unsqueeze": _unsqueeze,
}
