"""Calls of each of the runtime's ATen kernels, as programs that are made without the compiler."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.ao.quantization.fx import _decomposed  # noqa: F401  Registers quantized_decomposed.
from torch.utils._pytree import tree_leaves, tree_map_only

from arm.ir.attributes import Call, InputRef
from arm.ir.graph import Graph, Node, Value
from arm.ir.program import Program

aten = torch.ops.aten
_SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, math.inf, -math.inf, math.nan]
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Example(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def inputs(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(self.args) if isinstance(leaf, Tensor)]

    def expected(self) -> list[Tensor]:
        return tree_leaves(self.op(*self.args, **self.kwargs))


def program_of(examples: Iterable[Example]) -> Program:
    nodes = []
    for example in examples:
        refs = map(InputRef, itertools.count())
        args = tree_map_only(Tensor, lambda _, refs=refs: next(refs), example.args)  # type: ignore[misc]
        sides = (example.inputs, example.expected())
        inputs, outputs = (tuple(Value(tuple(x.shape), x.dtype) for x in side) for side in sides)
        nodes.append(Node("call", inputs, outputs, Call(example.op, args, example.kwargs)))
    return Program.of(Graph([x for n in nodes for x in n.inputs], nodes, [y for n in nodes for y in n.outputs]))


def _call(op: Any, *args: Any, **kwargs: Any) -> Example:
    return Example(op, args, kwargs)


def _ints(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.randint(low, high, shape, dtype=dtype)


def _overloads(names: str, overload: str = "default") -> list[Any]:
    return [getattr(getattr(aten, name), overload) for name in names.split()]


def _elementwise() -> Iterator[Example]:
    x, column, special = torch.randn(3, 2, 7), torch.randn(2, 1), torch.tensor(_SPECIAL)
    whole, divisors, flags = _ints(-9, 9, 2, 7), torch.tensor([3, -2, 1, -1, 7, -5, 2]).int(), _ints(0, 2, 7).bool()
    for op in _overloads("neg abs floor ceil trunc reciprocal sqrt rsqrt exp log sigmoid tanh erf sin cos relu"):
        yield from (_call(op, operand) for operand in (3 * x, special, whole))
    comparisons = "eq ne gt ge lt le"
    for op in _overloads(f"add sub mul div {comparisons}", "Tensor") + _overloads("maximum minimum"):
        for pair in ((x, column), (special, special[:, None]), (whole, divisors), (torch.randn(150), whole[0, 0])):
            yield _call(op, *pair)
    for op in _overloads(f"add sub rsub mul div {comparisons}", "Scalar"):
        yield from (_call(op, x, 0.3), _call(op, whole, 3), _call(op, whole.int(), -2.0))
    for pair in ((x * 9, column), (whole, divisors), (whole.float(), divisors), (torch.ones(1), torch.tensor(0.1))):
        yield _call(aten.floor_divide.default, *pair)
        yield from (_call(aten.div.Tensor_mode, *pair, rounding_mode=mode) for mode in ("trunc", None))
    for op in (aten.fmod, aten.remainder):
        yield from (_call(op.Tensor, special, special[:, None]), _call(op.Scalar, x * 1e6, -0.3))
    yield _call(aten.div.Scalar_mode, whole << 40, -7, rounding_mode="floor")
    yield _call(aten.pow.Tensor_Tensor, x.abs(), column)
    yield _call(aten.pow.Tensor_Tensor, special[:, None], torch.tensor([0, 1, 2, -3, 17, 18, 1.5, -1.5, math.inf]))
    yield from (_call(aten.pow.Tensor_Scalar, *pair) for pair in ((x, 3), (x, 0.5), (whole, 5)))
    yield _call(aten.pow.Scalar, 2, x)
    for op in _overloads("logical_and logical_or logical_xor"):
        yield from (_call(op, flags, whole), _call(op, x.relu(), flags))
    for name in ("and", "or", "xor"):
        op = getattr(aten, f"bitwise_{name}")
        yield from (_call(op.Tensor, whole, divisors), _call(op.Tensor, flags, whole > 0), _call(op.Scalar, whole, 6))
    for op in (aten.bitwise_left_shift, aten.bitwise_right_shift):
        yield from (_call(op.Tensor, whole.char(), divisors.abs().char()), _call(op.Tensor_Scalar, whole, 35))
    yield from (_call(aten.bitwise_not.default, whole.byte()), _call(aten.logical_not.default, x.relu()))
    yield from (_call(aten.where.self, flags, *pair) for pair in ((x, column), (whole << 50, whole)))
    for bounds in ((-0.5, 1), (None, 0), (0, None), (2, 1)):
        yield from (_call(aten.clamp.default, operand, *bounds) for operand in (x, special, whole))
    yield from (_call(aten.hardtanh.default, x, 0, 0.7), _call(aten.leaky_relu.default, x, 0.2))
    yield from (_call(aten.gelu.default, 2 * x, approximate=form) for form in ("none", "tanh"))
    scales = torch.rand(2).double(), torch.tensor([3, -1]), 0, -128, 127, torch.int8
    yield _call(torch.ops.quantized_decomposed.dequantize_per_channel.default, whole.char(), *scales)


def _casts() -> Iterator[Example]:
    """The floats have ties of 16-bit types, their least numbers and their limits."""
    sizes = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 2**-25, 3 * 2**-25, 6.1e-5, 65519, 65520, 1e30])
    for given, wanted in itertools.permutations(_FLOATS, 2):
        floats = torch.cat([torch.tensor(_SPECIAL), sizes, -sizes, torch.randn(9)])
        yield _call(aten._to_copy.default, floats.to(given), dtype=wanted)
    for real, whole in itertools.product(_FLOATS, (*_INTEGERS, torch.bool)):
        yield _call(aten._to_copy.default, torch.tensor([0, 0.4, 1.9, 2.5, 127]).to(real), dtype=whole)
        yield _call(aten._to_copy.default, _ints(-128, 128, 5).to(whole), dtype=real)
    yield _call(aten._to_copy.default, torch.tensor([-2.7, 3e9, -1e18]), dtype=torch.int64)
    yield _call(aten._to_copy.default, _ints(-(1 << 62), 1 << 62, 31) >> torch.arange(31), dtype=torch.float32)


def _movement() -> Iterator[Example]:
    for x in (torch.randn(2, 3, 5), _ints(-99, 99, 2, 3, 5), _ints(-99, 99, 2, 3, 5, dtype=torch.int8)):
        yield _call(aten.permute_copy.default, x, [2, 0, -2])
        yield from (_call(aten.slice_copy.Tensor, x, *rest) for rest in ((2, -4, None, 2), (1, None, 2), (-1, -9, 3)))
        yield from (_call(aten.select_copy.int, x, *rest) for rest in ((1, -1), (0, 1), (2, 3)))
        yield _call(aten.unfold_copy.default, x, 2, 3, 2)
        yield _call(aten.as_strided_copy.default, x, [3, 4], [2, 5], 1)
        yield _call(aten.expand_copy.default, x[:, :1].clone(), [4, -1, 3, -1])
        yield _call(aten.flip.default, x, [0, -1])
        yield from (_call(aten.cat.default, [x, x + 1, x + 2, x + 3, x + 4], axis) for axis in (0, 1, -1))
        yield _call(aten.constant_pad_nd.default, x, [1, 2, 0, 1], 7)
        yield _call(aten.gather.default, x, 1, _ints(0, 3, 2, 4, 3))
        yield _call(aten.index_select.default, x, -1, _ints(0, 5, 7, dtype=torch.int32))
        yield _call(aten.scatter.src, x, 2, torch.rand(2, 2, 5).argsort()[..., :3].clone(), x + 9)
    yield _call(aten.scatter_add.default, torch.randn(3, 4), 0, _ints(0, 3, 6, 4), torch.randn(6, 5))


def _reductions() -> Iterator[Example]:
    x, long = torch.randn(3, 4, 5), torch.randn(2, 333)
    distinct, with_nan = torch.randperm(60).view(3, 4, 5) - 30, torch.tensor([[1, math.nan, -2], [0, 4, -math.inf]])
    for op in (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default):
        yield from (_call(op, x, *rest) for rest in (([1],), ([0, -1], True), ([],)))
        yield from (_call(op, operand, [1]) for operand in (long, with_nan, x[:, :1].clone()))
        yield from (_call(op, operand, [2]) for operand in (distinct, x > 1) if op is not aten.mean.dim)
    for op in (aten.prod.dim_int, aten.cumsum.default, aten.max.dim, aten.min.dim, *_overloads("argmax argmin")):
        yield from (_call(op, *pair) for pair in ((x, 1), (x, -1), (distinct.char(), 0), (with_nan, 1)))
    yield from (_call(aten.argmax.default, x), _call(aten.argmin.default, x.round(), 0, True))
    for largest in (True, False):
        for operands in ((x, 2, 1), (long, 50, -1), (distinct, 5, 2), (with_nan, 2, 1)):
            yield _call(aten.topk.default, *operands, largest)
    masked = torch.tensor([[0, -math.inf, 1], [-200, 300, 0]])
    for op in _overloads("_softmax _log_softmax"):
        yield from (_call(op, *pair, False) for pair in ((x, 1), (x, -1), (long, 1), (masked, 1)))
    yield _call(aten.native_layer_norm.default, x, [4, 5], torch.randn(4, 5), torch.randn(4, 5), 1e-2)
    yield _call(aten.native_layer_norm.default, long + 3, [333], None, None, 1e-5)


def _windows() -> Iterator[Example]:
    normal = torch.randn
    yield from (_call(aten.mm.default, normal(2, 5), normal(5, columns)) for columns in (3, 1, 16, 39))
    yield _call(aten.bmm.default, normal(3, 2, 4), normal(3, 4, 6))
    yield from (_call(aten.addmm.default, normal(shape), normal(3, 1), normal(1, 5)) for shape in ((5,), (3, 1)))
    for image, weights, stride, pad, dilation, groups in (
        ((2, 3, 5, 6), (2, 3, 3, 3), [1, 1], [1, 1], [1, 1], 1),
        ((1, 4, 9, 8), (6, 2, 2, 3), [2, 1], [0, 4], [3, 2], 2),
        ((1, 3, 7, 7), (3, 1, 3, 3), [2], [1], [1], 3),
        ((2, 6, 3, 7), (4, 3, 1, 1), [1, 1], [0, 0], [1, 1], 2),
        ((1, 2, 4, 4), (3, 2, 1, 1), [2, 2], [1, 1], [1, 1], 1),
        ((1, 2, 90), (5, 2, 20), [4], [3], [1], 1),
    ):
        for bias in (normal(weights[0]), None):
            geometry = stride, pad, dilation, False, [0], groups
            yield _call(aten.convolution.default, normal(image), normal(weights), bias, *geometry)
    x = normal(2, 2, 7, 6)
    for window in (([2, 2],), ([3, 2], [2, 1], [1, 1]), ([3], [2], [1])):
        yield _call(aten.avg_pool2d.default, x, *window)
        yield _call(aten.max_pool2d_with_indices.default, x[0], *window)
    for rest in ((True, True), (True, False), (False, True, 5)):
        yield _call(aten.avg_pool2d.default, x, [3, 3], [2, 2], [1, 1], *rest)
    yield _call(aten.max_pool2d_with_indices.default, x.clamp(max=0.5), [2, 3], [2, 2], [1, 1], [2, 1], True)


@cache
def examples() -> list[Example]:
    torch.manual_seed(0)
    return [each for family in (_elementwise, _casts, _movement, _reductions, _windows) for each in family()]
