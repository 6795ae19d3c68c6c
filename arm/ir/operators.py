"""Every operator of the IR: its types, shape, attributes and traits.

Most are TOSA 1.0's: the INT and FP profiles at level 8K, with the int16, int4, bf16, fft, controlflow and doubleround
extensions. Weights have no zero point.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto

import torch

from arm.ir import attributes as attrs
from arm.ir import shapes
from arm.ir.graph import INT4, INT48, Attributes
from arm.ir.program import DelegateCall

MAX_RANK, MAX_TENSOR_LIST, MAX_BYTES = 6, 64, (1 << 31) - 1
TYPE_NAMES = {
    torch.bool: "bool",
    INT4: "int4",
    torch.int8: "int8",
    torch.int16: "int16",
    torch.int32: "int32",
    INT48: "int48",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
}


class Trait(Flag):
    NONE = 0
    ELEMENTWISE = auto()
    COMPARISON = auto()
    MOVEMENT = auto()  # It only moves the elements of its one input.
    CONVOLUTION = auto()  # In two dimensions.
    WINDOW = auto()  # It slides over height and width.
    ALONG_AXIS = auto()  # It works along one axis, and keeps the rank.
    KEEPS_SCALE = auto()  # It picks among its first input's elements, so its result can have that input's scale.
    SHARES_SCALE = auto()  # It picks among several inputs' elements, so all need one scale.
    ON_CPU = auto()  # It is never part of a delegate.


@dataclass(frozen=True)
class Operator:
    types: Sequence[str]  # TOSA's forms: the inputs' types, then the outputs'. Empty if TOSA lacks the operator.
    shape: Callable[..., Sequence[int]] | None  # None if the node alone says.
    attributes: type[Attributes] = Attributes
    traits: Trait = Trait.NONE


def _forms(pattern: str, types: str) -> list[str]:
    return [pattern.replace("T", name) for name in types.split()]


def _each(names: str, operator: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


def _elementwise(types: Sequence[str], attributes: type[Attributes] = Attributes, more: Trait = Trait.NONE) -> Operator:
    return Operator(types, shapes.broadcast, attributes, Trait.ELEMENTWISE | more)


def _reduction(types: str, attributes: type[Attributes] = attrs.Axis, more: Trait = Trait.NONE) -> Operator:
    return Operator(_forms("T T", types), lambda n, x: shapes.along_axis(n, x, 1), attributes, Trait.ALONG_AXIS | more)


_INTS, _FLOATS = "int8 int16 int32", "fp16 bf16 fp32"
_NARROW, _WIDE, _NUMBERS = f"int8 int16 {_FLOATS}", f"int32 {_FLOATS}", f"{_INTS} {_FLOATS}"
MOVES = _forms("T T", f"bool {_NUMBERS}")
_CONVS = ["int8 int8 int32 int32", "int8 int4 int32 int32", "int16 int8 int48 int48", *_forms("T T T T", _FLOATS)]
_CASTS = [
    *(f"{a} {b}" for a in _NUMBERS.split() for b in _NUMBERS.split() if a != b and {a, b} != {"fp16", "bf16"}),
    *_forms("bool T", _INTS),
    *_forms("T bool", _INTS),
]
_MATMULS = ["int8 int8 int32", "int16 int16 int48", "fp16 fp16 fp16", *_forms("T T fp32", _FLOATS)]
_CONVOLVES, _MOVEMENT = Trait.CONVOLUTION | Trait.WINDOW, Trait.MOVEMENT | Trait.KEEPS_SCALE

OPERATORS: dict[str, Operator] = {
    # Inputs are N(D)HWC, weights O(D)HWI or, if depthwise, HWCM.
    "conv2d": Operator(_CONVS, shapes.conv, attrs.Window, _CONVOLVES),
    "depthwise_conv2d": Operator(_CONVS, shapes.depthwise, attrs.Window, _CONVOLVES),
    "conv3d": Operator(_CONVS, shapes.conv, attrs.Window),
    "transpose_conv2d": Operator(_CONVS, shapes.transpose_conv, attrs.TransposedWindow),
    "matmul": Operator(_MATMULS, shapes.matmul, attrs.Matmul),
    "avg_pool2d": Operator(_forms("T T", _NARROW), shapes.pool, attrs.Pool, Trait.WINDOW),
    "max_pool2d": Operator(_forms("T T", _NARROW), shapes.pool, attrs.Pool, Trait.WINDOW | Trait.KEEPS_SCALE),
    "fft2d": Operator(["fp32 fp32 fp32 fp32"], shapes.fft, attrs.Fft),
    "rfft2d": Operator(["fp32 fp32 fp32"], shapes.fft),
    "argmax": Operator(_forms("T int32", _NARROW), shapes.along_axis, attrs.Axis),
    # Elementwise.
    **_each("add sub", _elementwise(_forms("T T T", _WIDE))),
    **_each("maximum minimum", _elementwise(_forms("T T T", _WIDE), more=Trait.SHARES_SCALE)),
    **_each("equal greater greater_equal", _elementwise(_forms("T T bool", _WIDE), more=Trait.COMPARISON)),
    **_each("bitwise_and bitwise_or bitwise_xor", _elementwise(_forms("T T T", _INTS))),
    **_each("logical_left_shift logical_right_shift", _elementwise(_forms("T T T", _INTS))),
    **_each("logical_and logical_or logical_xor", _elementwise(["bool bool bool"])),
    **_each("ceil cos erf exp floor log reciprocal rsqrt sigmoid sin tanh", _elementwise(_forms("T T", _FLOATS))),
    "arithmetic_right_shift": _elementwise(_forms("T T T", _INTS), attrs.Shift),
    "mul": Operator(_forms("T T int32", _INTS) + _forms("T T T", _FLOATS), shapes.mul, attrs.Mul, Trait.ELEMENTWISE),
    "intdiv": _elementwise(["int32 int32 int32"]),
    "pow": _elementwise(_forms("T T T", _FLOATS)),
    "abs": _elementwise(_forms("T T", _WIDE)),
    "bitwise_not": _elementwise(_forms("T T", _INTS)),
    "clz": _elementwise(["int32 int32"]),
    "logical_not": _elementwise(["bool bool"]),
    "negate": _elementwise(_forms("T T", _NUMBERS), attrs.Negate),
    "select": _elementwise(_forms("bool T T T", f"bool {_NUMBERS}"), more=Trait.SHARES_SCALE),
    "clamp": Operator(_forms("T T", _NARROW), shapes.clamp, attrs.Clamp, Trait.ELEMENTWISE | Trait.KEEPS_SCALE),
    "table": Operator(["int8 int8", "int16 int32"], shapes.table, attrs.Table, Trait.ELEMENTWISE),
    "cast": _elementwise(_CASTS, attrs.Cast),
    "rescale": Operator(
        [f"{a} {b}" for a in f"{_INTS} int48".split() for b in _INTS.split()], shapes.rescale, attrs.Rescale
    ),
    # Reductions keep their axis.
    **_each("reduce_all reduce_any", _reduction("bool")),
    **_each("reduce_max reduce_min", _reduction(_NUMBERS, more=Trait.KEEPS_SCALE)),
    "reduce_product": _reduction(_FLOATS),
    "reduce_sum": _reduction(_WIDE, attrs.ReduceSum),
    # Data layout.
    "concat": Operator(MOVES, shapes.concat, attrs.Axis, Trait.ALONG_AXIS | Trait.SHARES_SCALE),
    "identity": _elementwise(MOVES, more=_MOVEMENT),
    "pad": Operator(MOVES, shapes.pad, attrs.Pad, Trait.KEEPS_SCALE),
    "reshape": Operator(MOVES, shapes.reshape, Attributes, _MOVEMENT),
    "reverse": Operator(MOVES, shapes.reverse, attrs.Axis, _MOVEMENT | Trait.ALONG_AXIS),
    "slice": Operator(MOVES, shapes.slice_, attrs.Slice, _MOVEMENT),
    "tile": Operator(MOVES, shapes.tile, attrs.Tile, _MOVEMENT),
    "transpose": Operator(MOVES, shapes.transpose, attrs.Transpose, _MOVEMENT),
    "gather": Operator(_forms("T int32 T", _NUMBERS), shapes.gather, Attributes, Trait.KEEPS_SCALE),
    "scatter": Operator(_forms("T int32 T T", _NUMBERS), shapes.gather, Attributes, Trait.SHARES_SCALE),
    "resize": Operator(
        ["int8 int32", "int16 int48", *_forms("T T", _NARROW)], shapes.resize, attrs.Resize, Trait.KEEPS_SCALE
    ),
    # Control flow, over any types. A branch is by its first input: in a delegate, or on the CPU in others' files.
    "cond_if": Operator([], None, attrs.Branch),
    "while_loop": Operator([], None, attrs.Loop),
    # Float operators that TOSA lacks. A function becomes a table, and a sum convolutions or REDUCE_SUMs.
    "function": _elementwise([], attrs.Function),
    "sum": Operator([], shapes.sum_, attrs.Sum),
    **_each("to_integer from_integer", _elementwise([], attrs.ModelQuant)),  # By a scale that the model itself chose.
    # The same memory, between a value with a dim order and one in the shape in which it is stored.
    "reinterpret": Operator([], shapes.reshape, Attributes, _MOVEMENT),
    # What the runtime does itself. It converts memory to memory, by the `quant` of the integer side.
    "call": Operator([], None, attrs.Call, Trait.ON_CPU),
    **_each("quantize dequantize", Operator([], shapes.broadcast, attrs.Limits, Trait.ON_CPU)),
    **_each("loop_begin loop_end", Operator([], None, attrs.Trips, Trait.ON_CPU)),  # See loops.py.
    # A delegate sees its arguments as raw memory, so its own values may have other shapes of the same size.
    "delegate": Operator([], None, DelegateCall, Trait.ON_CPU),
}


def _with(trait: Trait) -> frozenset[str]:
    return frozenset(name for name, operator in OPERATORS.items() if trait in operator.traits)


ELEMENTWISE, COMPARISONS, MOVEMENT = _with(Trait.ELEMENTWISE), _with(Trait.COMPARISON), _with(Trait.MOVEMENT)
CONVOLUTIONS, WINDOWS, ALONG_AXIS = _with(Trait.CONVOLUTION), _with(Trait.WINDOW), _with(Trait.ALONG_AXIS)
KEEP_SCALE, SHARE_SCALE, ON_CPU = _with(Trait.KEEPS_SCALE), _with(Trait.SHARES_SCALE), _with(Trait.ON_CPU)
