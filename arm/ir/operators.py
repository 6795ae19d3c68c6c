"""TOSA 1.0 as a table: each operator's types, its attributes and the shape of its result.

It covers the INT and FP profiles at level 8K, with the int16, int4, bf16, fft, controlflow and doubleround
extensions. Operands that TOSA takes as small constants are attributes here. Weights have no zero point.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from arm.base.errors import Unsupported
from arm.ir.graph import INT4, INT48, Node, Shape

MAX_RANK, MAX_KERNEL, MAX_STRIDE, MAX_SCALE, MAX_TENSOR_LIST, MAX_BYTES = 6, 8192, 8192, 256, 64, (1 << 31) - 1
UNSIGNED = {torch.uint8: torch.int8, torch.uint16: torch.int16}  # Only RESCALE knows them from the signed types.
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


@dataclass(frozen=True)
class Operator:
    types: Sequence[str]  # Each is the inputs' types, then the outputs'.
    shape: Callable[..., Sequence[int]]  # Of each output, from the node and the inputs' shapes. It checks attributes.
    attributes: str = ""  # Those that end in "?" are 0 or False when missing.


def check(node: Node) -> None:
    """Raises `Unsupported` if the node is not valid TOSA."""
    try:
        _check(node)
    except Unsupported as error:
        raise Unsupported(f"TOSA's {node.op.upper()} {error}") from None


def unsigned_ends(node: Node) -> tuple[bool, bool]:
    """Whether a RESCALE reads and writes unsigned integers. A graph read from a file says so by attributes."""
    return (
        node.inputs[0].dtype in UNSIGNED or node.attrs.get("input_unsigned", False),
        node.output.dtype in UNSIGNED or node.attrs.get("output_unsigned", False),
    )


def _need(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _check(node: Node) -> None:
    values = (*node.inputs, *node.outputs)
    for value in values:
        _need(value.rank <= MAX_RANK, f"takes at most {MAX_RANK} dimensions, not {value.rank}")
        _need(value.numel, "takes no empty tensor")
        _need(value.numel * value.dtype.itemsize <= MAX_BYTES, "takes no tensor of 2 GiB or more")
    _need(len(node.inputs) <= MAX_TENSOR_LIST, f"takes at most {MAX_TENSOR_LIST} tensors")
    if node.op in ("cond_if", "while_loop"):
        return _check_control_flow(node)
    _need(node.op in OPERATORS, "does not exist")
    operator = OPERATORS[node.op]
    for name in operator.attributes.split():
        _need(name.endswith("?") or name in node.attrs, f"needs the attribute {name}")
    signless = node.op == "rescale" or operator.types is _MOVES
    dtypes = [UNSIGNED.get(value.dtype, value.dtype) if signless else value.dtype for value in values]
    names = [TYPE_NAMES.get(dtype, str(dtype).removeprefix("torch.")) for dtype in dtypes]
    if node.op == "concat" and len(set(names)) == 1:
        names = names[:2]
    if " ".join(names) not in operator.types:
        raise Unsupported(f"has no form ({', '.join(names[: -len(node.outputs)])}) -> {names[-1]}")
    if node.op != "rescale":
        for name in ("input_zp", "output_zp", "a_zp", "b_zp"):
            zero_point = node.attrs.get(name, 0)
            _need(
                -128 <= zero_point <= 127 if names[0] == "int8" else not zero_point, f"takes no {name} of {zero_point}"
            )
    shape = tuple(operator.shape(node, *(value.shape for value in node.inputs)))
    for value in node.outputs:
        _need(tuple(value.shape) == shape, f"gives the shape {shape}, not {value.shape}")


def _check_control_flow(node: Node) -> None:
    def types(values: Sequence) -> list:
        return [(tuple(value.shape), value.dtype) for value in values]

    if node.op == "cond_if":
        condition, *operands = node.inputs
        graphs = bodies = [node.attrs["then_graph"], node.attrs["else_graph"]]
    else:
        graphs, bodies = [node.attrs["cond_graph"], node.attrs["body_graph"]], [node.attrs["body_graph"]]
        (condition,), operands = graphs[0].outputs, list(node.inputs)
        _need(types(operands) == types(node.outputs), "must give the types that it takes")
    _need(condition.dtype == torch.bool and condition.numel == 1, "needs one bool as its condition")
    _need(all(types(graph.inputs) == types(operands) for graph in graphs), "has a graph with other inputs")
    _need(all(types(graph.outputs) == types(node.outputs) for graph in bodies), "has a graph with other outputs")
    for graph in graphs:
        for inner in graph.nodes:
            check(inner)


def _ranks(rank: int, *shapes: Shape) -> None:
    _need(all(len(shape) == rank for shape in shapes), f"needs tensors of {rank} dimensions")


def _broadcast(node: Node, *shapes: Shape) -> Shape:
    _ranks(len(shapes[0]), *shapes)
    _need(all(len(set(sizes) - {1}) <= 1 for sizes in zip(*shapes, strict=True)), f"cannot broadcast {shapes}")
    return tuple(max(sizes) for sizes in zip(*shapes, strict=True))


def _slide(node: Node, sizes: Shape, kernel: Sequence[int]) -> list[int]:
    """How many places a window takes along each axis."""
    pad, stride, dilation = node.attrs["pad"], node.attrs["stride"], node.attrs.get("dilation", (1, 1))
    _need(len(pad) == 2 * len(sizes) and 0 <= min(pad) <= max(pad) <= MAX_KERNEL, f"takes no padding of {pad}")
    _need(1 <= min(stride) <= max(stride) <= MAX_STRIDE, f"takes no stride of {stride}")
    places = []
    for axis, (size, taps, step, gap) in enumerate(zip(sizes, kernel, stride, dilation, strict=True)):
        _need(1 <= taps * gap <= MAX_KERNEL, f"takes no kernel of {taps} with dilation {gap}")
        travel = size + pad[2 * axis] + pad[2 * axis + 1] - (taps - 1) * gap - 1
        _need(travel >= 0 and travel % step == 0, "needs its last window to end where the padded input ends")
        places.append(travel // step + 1)
    return places


def _channels(given: int, taken: int, made: int, bias: Shape) -> int:
    _need(given == taken, f"has weights for {taken} channels, not {given}")
    _need(tuple(bias) in ((made,), (1,)), f"has a bias of shape {bias} for {made} channels")
    return made


def _conv(node: Node, x: Shape, w: Shape, bias: Shape) -> Shape:
    _ranks(5 if node.op == "conv3d" else 4, x, w)
    return (x[0], *_slide(node, x[1:-1], w[1:-1]), _channels(x[-1], w[-1], w[0], bias))


def _depthwise(node: Node, x: Shape, w: Shape, bias: Shape) -> Shape:
    _ranks(4, x, w)
    return (x[0], *_slide(node, x[1:3], w[:2]), _channels(x[3], w[2], w[2] * w[3], bias))


def _transpose_conv(node: Node, x: Shape, w: Shape, bias: Shape) -> Shape:
    _ranks(4, x, w)
    pad, stride = node.attrs["out_pad"], node.attrs["stride"]
    _need(all(-w[1 + i // 2] < amount <= MAX_KERNEL for i, amount in enumerate(pad)), f"takes no padding of {pad}")
    _need(1 <= min(stride) <= max(stride) <= MAX_STRIDE, f"takes no stride of {stride}")
    _need(max(w[1:3]) <= MAX_KERNEL, f"takes no kernel of {w[1:3]}")
    sizes = [(x[1 + i] - 1) * stride[i] + pad[2 * i] + pad[2 * i + 1] + w[1 + i] for i in (0, 1)]
    return (x[0], *sizes, _channels(x[3], w[3], w[0], bias))


def _pool(node: Node, x: Shape) -> Shape:
    _ranks(4, x)
    kernel = node.attrs["kernel"]
    _need(all(amount < kernel[i // 2] for i, amount in enumerate(node.attrs["pad"])), "pads less than its kernel")
    return (x[0], *_slide(node, x[1:3], kernel), x[3])


def _matmul(node: Node, a: Shape, b: Shape) -> Shape:
    _ranks(3, a, b)
    _need(a[0] == b[0] and a[2] == b[1], f"cannot multiply {a} by {b}")
    return (*a[:2], b[2])


def _fft(node: Node, x: Shape, *imaginary: Shape) -> Shape:
    _ranks(3, x)
    _need(all(size.bit_count() == 1 and size <= MAX_KERNEL for size in x[1:]), f"needs powers of two to {MAX_KERNEL}")
    _need(all(shape == x for shape in imaginary), "needs real and imaginary parts of one shape")
    return x if imaginary else (*x[:2], x[2] // 2 + 1)


def _along_axis(node: Node, x: Shape, *size: int) -> Shape:
    axis = node.attrs["axis"]
    _need(0 <= axis < len(x), f"has no axis {axis} in {x}")
    return (*x[:axis], *size, *x[axis + 1 :])


def _reverse(node: Node, x: Shape) -> Shape:
    _along_axis(node, x)
    return x


def _concat(node: Node, *parts: Shape) -> Shape:
    _need(len({_along_axis(node, part) for part in parts}) == 1, f"cannot join {parts}")
    return _along_axis(node, parts[0], sum(part[node.attrs["axis"]] for part in parts))


def _per_axis(node: Node, name: str, x: Shape) -> list:
    _need(x and len(node.attrs[name]) == len(x), f"needs a dimension or more, and its {name} for each")
    return list(zip(x, node.attrs[name], strict=True))


def _pad(node: Node, x: Shape) -> list[int]:
    _need(all(min(pair) >= 0 for pair in node.attrs["padding"]), "takes no negative padding")
    return [size + sum(pair) for size, pair in _per_axis(node, "padding", x)]


def _slice(node: Node, x: Shape) -> Shape:
    _ranks(len(x), node.output.shape)
    spans = zip(_per_axis(node, "start", x), node.output.shape, strict=True)
    _need(all(0 <= start <= size - length for (size, start), length in spans), "reaches outside its input")
    return node.output.shape


def _transpose(node: Node, x: Shape) -> list[int]:
    perms = [axis for _, axis in _per_axis(node, "perms", x)]
    _need(sorted(perms) == list(range(len(x))), f"takes no order {perms}")
    return [x[axis] for axis in perms]


def _reshape(node: Node, x: Shape) -> Shape:
    _need(math.prod(x) == node.output.numel, f"cannot turn {x} into {node.output.shape}")
    return node.output.shape


def _gather(node: Node, values: Shape, indices: Shape, *updates: Shape) -> Shape:
    _need(len(values) == 3 and len(indices) == 2 and values[0] == indices[0], "needs values NKC and indices NW")
    picked = (*indices, values[2])
    _need(all(shape == picked and indices[1] <= values[1] for shape in updates), "needs updates NWC, with W <= K")
    return values if updates else picked


def _resize(node: Node, x: Shape) -> Shape:
    _ranks(4, x)
    sizes = []
    for i in (0, 1):
        up, down = node.attrs["scale"][2 * i : 2 * i + 2]
        offset, border = node.attrs["offset"][i], node.attrs["border"][i]
        _need(0 < up <= 2048 and 0 < down < 16 * up and up // down <= MAX_SCALE, f"takes no scale of {up}/{down}")
        _need(-up <= offset < 16 * up and -16 * up <= border < up, f"takes no offset {offset} with border {border}")
        travel = (x[1 + i] - 1) * up - offset + border
        _need(travel % down == 0, "needs a whole number of steps")
        sizes.append(travel // down + 1)
    _need(max(*x[1:3], *sizes) < 16384, "takes sides below 16384")
    widens = node.attrs["mode"] == "bilinear" and not node.output.dtype.is_floating_point
    _need(widens == (node.output.dtype != node.inputs[0].dtype), "widens integers if and only if it is bilinear")
    return (x[0], *sizes, x[3])


def _rescale(node: Node, x: Shape) -> Shape:
    multiplier, shift = node.attrs["multiplier"], node.attrs["shift"]
    wide, unsigned = node.inputs[0].dtype == INT48, unsigned_ends(node)
    _need(len(multiplier) == len(shift) and len(shift) in (1, *x[-1:]), "needs one scale, or one for each channel")
    _need(min(multiplier) >= 0 and max(multiplier) < 1 << (15 if wide else 31), "has a multiplier out of range")
    _need(2 <= min(shift) <= max(shift) <= 62, "takes shifts from 2 to 62")
    _need(not (wide and node.attrs.get("double_round")), "cannot round int48 twice")
    ends = (node.inputs[0], node.output)
    narrow = all(value.dtype.itemsize <= 2 for value in ends)
    _need(not any(unsigned) or (narrow and not all(unsigned)), "converts unsigned types only to or from int8 and int16")
    for name, value, is_unsigned in zip(("input_zp", "output_zp"), ends, unsigned, strict=True):
        zero_point = node.attrs.get(name, 0)
        if value.dtype.itemsize == 1:
            _need(0 <= zero_point + 128 * (not is_unsigned) <= 255, f"takes no {name} of {zero_point}")
        else:
            _need(zero_point in (0, 32768 * is_unsigned), f"takes no {name} of {zero_point}")
    return x


def _table(node: Node, x: Shape) -> Shape:
    table, dtype = node.attrs["table"], node.inputs[0].dtype
    length = 256 if dtype == torch.int8 else 513
    _need(table.dtype == dtype and table.shape == (length,), f"needs {length} entries of its input's type")
    steps = table.int().diff()
    _need(steps.min() >= -32768 and steps.max() <= 32767, "needs neighbouring entries that differ by an int16")
    return x


def _clamp(node: Node, x: Shape) -> Shape:
    low, high, dtype = node.attrs["min"], node.attrs["max"], node.output.dtype
    fits = dtype.is_floating_point or (torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)
    _need(low <= high and fits, f"takes no range from {low} to {high}")
    return x


def _mul(node: Node, a: Shape, b: Shape) -> Shape:
    shift = node.attrs.get("shift", 0)
    _need(0 <= shift <= (63 if node.inputs[0].dtype == torch.int32 else 0), f"takes no shift of {shift}")
    return _broadcast(node, a, b)


def _forms(pattern: str, types: str) -> list[str]:
    return [pattern.replace("T", name) for name in types.split()]


def _each(names: str, operator: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


def _reduction(types: str) -> Operator:
    return Operator(_forms("T T", types), lambda node, x: _along_axis(node, x, 1), "axis")


_INTS, _FLOATS = "int8 int16 int32", "fp16 bf16 fp32"
_NARROW, _WIDE, _NUMBERS = f"int8 int16 {_FLOATS}", f"int32 {_FLOATS}", f"{_INTS} {_FLOATS}"
_MOVES = _forms("T T", f"bool {_NUMBERS}")
_CONVS = ["int8 int8 int32 int32", "int8 int4 int32 int32", "int16 int8 int48 int48", *_forms("T T T T", _FLOATS)]
_CASTS = [
    *(f"{a} {b}" for a in _NUMBERS.split() for b in _NUMBERS.split() if a != b and {a, b} != {"fp16", "bf16"}),
    *_forms("bool T", _INTS),
    *_forms("T bool", _INTS),
]
_MATMULS = ["int8 int8 int32", "int16 int16 int48", "fp16 fp16 fp16", *_forms("T T fp32", _FLOATS)]

OPERATORS: dict[str, Operator] = {
    # Inputs are N(D)HWC, weights O(D)HWI or, if depthwise, HWCM. A pad is (top, bottom, left, right).
    **_each("conv2d conv3d", Operator(_CONVS, _conv, "pad stride dilation input_zp?")),
    "depthwise_conv2d": Operator(_CONVS, _depthwise, "pad stride dilation input_zp?"),
    "transpose_conv2d": Operator(_CONVS, _transpose_conv, "out_pad stride input_zp?"),
    "matmul": Operator(_MATMULS, _matmul, "a_zp? b_zp?"),
    "avg_pool2d": Operator(_forms("T T", _NARROW), _pool, "kernel stride pad input_zp? output_zp?"),
    "max_pool2d": Operator(_forms("T T", _NARROW), _pool, "kernel stride pad"),
    "fft2d": Operator(["fp32 fp32 fp32 fp32"], _fft, "inverse?"),
    "rfft2d": Operator(["fp32 fp32 fp32"], _fft),
    "argmax": Operator(_forms("T int32", _NARROW), _along_axis, "axis"),
    # Elementwise.
    **_each("add sub maximum minimum", Operator(_forms("T T T", _WIDE), _broadcast)),
    **_each("equal greater greater_equal", Operator(_forms("T T bool", _WIDE), _broadcast)),
    **_each("bitwise_and bitwise_or bitwise_xor", Operator(_forms("T T T", _INTS), _broadcast)),
    **_each("logical_left_shift logical_right_shift", Operator(_forms("T T T", _INTS), _broadcast)),
    **_each("logical_and logical_or logical_xor", Operator(["bool bool bool"], _broadcast)),
    **_each(
        "ceil cos erf exp floor log reciprocal rsqrt sigmoid sin tanh", Operator(_forms("T T", _FLOATS), _broadcast)
    ),
    "arithmetic_right_shift": Operator(_forms("T T T", _INTS), _broadcast, "round?"),
    "mul": Operator(_forms("T T int32", _INTS) + _forms("T T T", _FLOATS), _mul, "shift?"),
    "intdiv": Operator(["int32 int32 int32"], _broadcast),
    "pow": Operator(_forms("T T T", _FLOATS), _broadcast),
    "abs": Operator(_forms("T T", _WIDE), _broadcast),
    "bitwise_not": Operator(_forms("T T", _INTS), _broadcast),
    "clz": Operator(["int32 int32"], _broadcast),
    "logical_not": Operator(["bool bool"], _broadcast),
    "negate": Operator(_forms("T T", _NUMBERS), _broadcast, "input_zp? output_zp?"),
    "select": Operator(_forms("bool T T T", f"bool {_NUMBERS}"), _broadcast),
    "clamp": Operator(_forms("T T", _NARROW), _clamp, "min max"),
    "table": Operator(["int8 int8", "int16 int32"], _table, "table"),
    "cast": Operator(_CASTS, _broadcast),
    # The multiplier and the shift are tuples. A multiplier has 32 bits, or 16 for an int48 input.
    "rescale": Operator(
        [f"{a} {b}" for a in f"{_INTS} int48".split() for b in _INTS.split()],
        _rescale,
        "multiplier shift input_zp? output_zp? double_round? input_unsigned? output_unsigned?",
    ),
    # Reductions keep their axis.
    **_each("reduce_all reduce_any", _reduction("bool")),
    **_each("reduce_max reduce_min", _reduction(_NUMBERS)),
    "reduce_product": _reduction(_FLOATS),
    "reduce_sum": _reduction(_WIDE),
    # Data layout. A padding is (before, after) for each axis.
    "concat": Operator(_MOVES, _concat, "axis"),
    "identity": Operator(_MOVES, _broadcast),
    "pad": Operator(_MOVES, _pad, "padding value?"),
    "reshape": Operator(_MOVES, _reshape),
    "reverse": Operator(_MOVES, _reverse, "axis"),
    "slice": Operator(_MOVES, _slice, "start"),
    "tile": Operator(_MOVES, lambda node, x: [n * m for n, m in _per_axis(node, "multiples", x)], "multiples"),
    "transpose": Operator(_MOVES, _transpose, "perms"),
    "gather": Operator(_forms("T int32 T", _NUMBERS), _gather),
    "scatter": Operator(_forms("T int32 T T", _NUMBERS), _gather),
    # The scale is (y up, y down, x up, x down). The mode is "nearest" or "bilinear".
    "resize": Operator(["int8 int32", "int16 int48", *_forms("T T", _NARROW)], _resize, "scale offset border mode"),
    # cond_if has then_graph and else_graph; while_loop has cond_graph and body_graph.
}
