"""Finds the inputs that hide part of a sequence, and makes samples in which they hide more than the given ones do.

An unseen mask does harm in two ways: its fill has no place in the range of the scores before a softmax or a maximum, or
a mean divides by a smaller count than calibration saw.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from arm.compiler.samples.selection import Inputs, Made
from arm.compiler.samples.trials import Seen, readers
from arm.ir.graph import Node, Value
from arm.ir.program import Method
from arm.ir.strict_sqnr import Trial

MASKED = Trial("a mask that hides something")
Hiding = Callable[[Tensor], Tensor]  # From an input as it was given.
_FILL = -1e4
_ORDERINGS = frozenset({"lt", "le", "gt", "ge"})
_ZERO_TESTS = frozenset({"eq", "ne", "any", "all", "logical_not", "_to_copy"})
_LOGIC = frozenset({"logical_and", "logical_or", "bitwise_and", "bitwise_or", "bitwise_not"})
_CARRIERS = frozenset({"add", "mul", "sub", "rsub", "_to_copy", "clone", "cat", "where", "masked_fill", "baddbmm"})
_CARRIERS |= {"repeat", "clamp", "clamp_min"}
_MASK_CARRIERS = _CARRIERS | _LOGIC | _ORDERINGS | _ZERO_TESTS | {"sum", "abs", "floor_divide"}


def _name(node: Node) -> str:
    return str(node.attrs.target.overloadpacket.__name__) if node.op == "call" else node.op


def _after(method: Method, value: Value, carriers: Collection[str]) -> list[Node]:
    return list(readers(method, value, lambda node: _name(node) in carriers))


def _is_softmax(node: Node) -> bool:
    return "softmax" in _name(node) or "attention" in _name(node)


def reaches_softmax(method: Method, value: Value) -> bool:
    return any(map(_is_softmax, _after(method, value, _CARRIERS)))


def _reaches_scores(method: Method, value: Value, carriers: Collection[str]) -> bool:
    return any(_is_softmax(node) or _name(node) in ("amax", "max") for node in _after(method, value, carriers))


def _is_divisor(method: Method, value: Value) -> bool:
    after = _after(method, value, _CARRIERS)
    divisors = {value, *(node.outputs[0] for node in after)}
    return any(_name(node) in ("div", "reciprocal") and node.inputs[-1] in divisors for node in after)


def _is_counted(method: Method, value: Value) -> bool:
    totals = (node.outputs[0] for node in _after(method, value, _MASK_CARRIERS) if _name(node) == "sum")
    return any(_is_divisor(method, total) for total in totals)


def _derived(method: Method, value: Value) -> list[Node]:
    """The calls that make a mask of this input alone."""
    found, own = [], {value}
    for node in _after(method, value, _MASK_CARRIERS):
        is_carrier = node.op == "call" and (node.attrs.target.is_view or _name(node) in _MASK_CARRIERS)
        if is_carrier and all(x in own or x.data is not None for x in node.inputs):
            found.append(node)
            own.update(node.outputs)
    return found


def _long_axis(shape: Sequence[int]) -> int | None:
    return max((axis for axis, size in enumerate(shape) if size > 1), default=None)


def _kept(size: int) -> list[int]:
    """With both extremes, since a mask may be 1 where it hides."""
    return list(dict.fromkeys(max(1, count) for count in (size // 2, 1, size * 3 // 4, size - 1)))


def _padded(axis: int, kept: int, showing: float | None, hiding: float, x: Tensor) -> Tensor:
    x = x.clone() if showing is None else torch.full_like(x, showing)
    x.narrow(axis, kept, x.shape[axis] - kept).fill_(hiding)
    return x


def _of_mask(method: Method, value: Value, seen: Seen, axis: int) -> list[Hiding]:
    """For an input of zeros and ones."""
    derived, is_counted = _derived(method, value), _is_counted(method, value)
    showing, hiding = (1.0, 0.0) if seen.high else (0.0, 1.0)
    if seen.constant is None:
        own = {value, *(node.outputs[0] for node in derived)}
        gates = (
            node for node in _after(method, value, _MASK_CARRIERS) if _name(node) in ("mul", "where", "masked_fill")
        )
        if not is_counted or all(node.outputs[0] in own for node in gates):  # Such as a picture in black and white.
            return []
    elif value.dtype.is_floating_point and not seen.high:
        is_flag = any(_name(n) in ("mul", "sub", "rsub") or n.outputs[0].dtype == torch.bool for n in derived)
        is_gate = any(_name(n) == "rsub" for n in derived) or (is_flag and is_counted)
        if not is_gate and not _reaches_scores(method, value, _MASK_CARRIERS if is_flag else _CARRIERS):
            return []
        hiding = 1.0 if is_flag else _FILL
    return [partial(_padded, axis, kept, showing, hiding) for kept in _kept(value.shape[axis])]


def _of_test(method: Method, value: Value, seen: Seen, test: Node) -> list[Hiding]:
    """For an input from which the model makes its mask: lengths, or a sequence with a value that means padding."""
    mask, is_whole = test.outputs[0], not value.dtype.is_floating_point
    does_harm = _is_counted(method, mask) or _reaches_scores(method, mask, _MASK_CARRIERS)
    if (axis := _long_axis(mask.shape)) is None or not (does_harm or (is_whole and _is_divisor(method, value))):
        return []
    size, constants = mask.shape[axis], [x.data for x in test.inputs if x.data is not None]
    if _name(test) in _ORDERINGS and any(each.numel() > 1 for each in constants):
        longest = max(int(seen.high), size) if is_whole and value.numel < mask.numel and not method.states else 0
        return [partial(torch.full_like, fill_value=n) for n in ([*_kept(longest), longest] if longest else ())]
    numbers = [*(x for x in test.attrs.args if isinstance(x, int | float)), *(x.flatten()[0].item() for x in constants)]
    padding = numbers[0] if numbers and _name(test) in ("eq", "ne") else 0
    is_test_of_padding = _name(test) in _ZERO_TESTS or (is_whole and _name(test) == "gt" and numbers == [0])
    axes = [each for each, length in enumerate(value.shape) if length == size] if is_test_of_padding else []
    return [partial(_padded, axes[0], kept, None, padding) for kept in _kept(size)] if axes else []


def hidings(method: Method, value: Value, seen: Seen) -> list[Hiding]:
    if seen.is_binary and (axis := _long_axis(value.shape)) is not None:
        return _of_mask(method, value, seen, axis)
    if value.dtype == torch.bool and seen.constant is not None:  # A switch.
        return [torch.logical_not]
    tests = (node for node in _derived(method, value) if node.outputs[0].dtype == torch.bool)
    return next(filter(None, (_of_test(method, value, seen, test) for test in tests)), [])


def masked(samples: Sequence[Inputs], position: int, ways: Sequence[Hiding]) -> Iterator[Made]:
    for at in range(max(len(samples), len(ways))):
        inputs = list(samples[at % len(samples)])
        inputs[position] = ways[at % len(ways)](inputs[position])
        yield Made.of(inputs, MASKED)
