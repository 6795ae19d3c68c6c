"""The table of TFLite's operators, by their names in the schema. It does not need LiteRT."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.frontend.tflite import movement, stateful, windows
from arm.frontend.tflite.graph import limited
from arm.frontend.tflite.running import ACTIVATIONS, Call, Form, rounded
from arm.frontend.trace_complex import call_with_complex
from arm.ir.graph import Quant

aten = torch.ops.aten
_moving, _layer = partial(Form, moves=True), partial(Form, activates=True)
_convolving = partial(_layer, rounds_twice=True)


def _each(function: Callable[..., Tensor]) -> Form:
    """An elementwise operator."""

    def compute(call: Call) -> Tensor:
        limited(torch.broadcast_shapes(*(x.shape for x in call.inputs)))
        return function(*call.inputs)

    return _layer(compute)


def _reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Form:
    def compute(call: Call) -> Any:
        axes = sorted({range(call[0].dim())[axis] for axis in call.numbers(1)}) if call[0].dim() else []
        return function(call[0], axes, bool(call.keepDims)) if axes else call[0]

    return Form(compute)


def _complex(op: Any, options: Callable[[Call], tuple[Any, ...]] = lambda _: ()) -> Form:
    return Form(lambda call: call_with_complex(call.machine.steps.recorder, op, (call[0], *options(call)), {}))


def _extreme(function: Callable[[Tensor, Tensor], Tensor], bound: str) -> Form:
    """With a constant on one side it is a clamp, which the layer before it does at no cost."""

    def compute(call: Call) -> Any:
        for x, other in (call.inputs, call.inputs[::-1]):
            if other.numel() == 1 and other.dim() <= x.dim() and call.machine.steps.is_constant(other):
                return x.clamp(**{bound: other.item()})
        return _each(function).compute(call)

    return Form(compute)


def _product(x: Tensor, axes: list[int], keeps: bool) -> Tensor:
    return reduce(lambda y, axis: y.prod(axis, keeps), reversed(axes), x)


def _fully_connected(call: Call) -> Tensor:
    if call.weightsFormat:
        raise ValueError("its weights are shuffled")
    x, weight = call[0] if call.keepNumDims else call[0].reshape(-1, call[1].shape[-1]), call[1]
    limited([*x.shape[:-1], len(weight)])
    return F.linear(x, weight, call.offsets(2))


def _batch_matmul(call: Call) -> Any:
    x, y = (each.mT if is_swapped else each for each, is_swapped in zip(call.inputs, (call.adjX, call.adjY)))
    limited([*torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]])
    return x @ y


def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    if x.dim() > 1 and slopes.dim() <= x.dim() and slopes.shape[-1:] == (slopes.numel(),) == x.shape[-1:]:
        return F.prelu(x.movedim(-1, 1), slopes.flatten()).movedim(1, -1)
    return x.relu() + x.clamp(max=0) * slopes


def _select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A vector of conditions picks whole rows."""
    return torch.where(condition.view(-1, *[1] * (x.dim() - 1)) if condition.dim() == 1 else condition, x, y)


def _local_response(call: Call) -> Any:
    places = torch.arange(limited([call[0].shape[-1]] * 2)[0])
    band = ((places - places[:, None]).abs() <= call.radius).float()
    return call[0] * (call.bias + F.linear(call[0] * call[0], band * call.alpha)) ** -call.beta


def _cumsum(call: Call) -> Any:
    x, axis = call[0], call.number(1)
    total = x.flip(axis).cumsum(axis).flip(axis) if call.reverse else x.cumsum(axis)
    return total - x if call.exclusive else total


def _range(call: Call) -> Any:
    start, stop, step = map(call.number, range(3))
    return torch.arange(limited([math.ceil((stop - start) / step)])[0]) * step + start


def _fake_quant(call: Call) -> Any:
    levels = (1 << min(call.numBits, 16)) - 1 - call.narrowRange
    scale = (call.max - call.min) / levels
    zero = min(max(math.floor(0.5 - call.min / scale), 0), levels)
    if levels > 255:
        return (call[0] / scale).round().clamp(-zero, levels - zero) * scale
    return rounded(call[0].clamp(-zero * scale, (levels - zero) * scale), Quant(scale, zero - 128), torch.int8)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


OPERATORS: dict[str, Form] = {
    # Layers.
    "CONV_2D": _convolving(lambda n: windows.convolution(n, n[1].movedim(-1, 1))),
    "CONV_3D": _layer(lambda n: windows.convolution(n, n[1].permute(4, 3, 0, 1, 2))),
    "DEPTHWISE_CONV_2D": _convolving(lambda n: windows.convolution(n, n[1].movedim(-1, 0))),
    "TRANSPOSE_CONV": _convolving(
        lambda n: windows.transposed_convolution(n, n[2], n.offsets(3, source=2), n.numbers(0)[1:3])
    ),
    windows.MEDIAPIPE_TRANSPOSE_CONV: Form(lambda n: windows.transposed_convolution(n, n[0], n[2], None)),
    "FULLY_CONNECTED": _layer(_fully_connected),
    "BATCH_MATMUL": Form(_batch_matmul),
    "MAX_POOL_2D": _layer(lambda n: windows.pool(n, n[0], F.max_pool2d)),
    "AVERAGE_POOL_2D": Form(windows.average_pool),
    "L2_POOL_2D": _layer(lambda n: windows.pool(n, n[0] * n[0], F.avg_pool2d, count_include_pad=False).sqrt()),
    "RESIZE_BILINEAR": Form(windows.resize_bilinear),
    "RESIZE_NEAREST_NEIGHBOR": _moving(windows.resize_nearest),
    "SOFTMAX": Form(lambda n: _scaled(n[0], n.beta).softmax(-1)),
    "LOG_SOFTMAX": Form(lambda n: n[0].log_softmax(-1)),
    "L2_NORMALIZATION": _layer(lambda n: n[0] * (n[0] * n[0]).sum(-1, keepdim=True).clamp(min=1e-12).rsqrt()),
    "LOCAL_RESPONSE_NORMALIZATION": Form(_local_response),
    # Elementwise.
    **{
        name.upper(): _each(getattr(torch, name))
        for names in (
            "abs add atan2 bitwise_xor ceil cos exp floor greater greater_equal less less_equal log logical_and",
            "logical_not logical_or neg not_equal pow round rsqrt sign sin sqrt square sub tanh",
        )
        for name in names.split()
    },
    "ADD_N": _each(lambda *terms: reduce(torch.add, terms)),
    "DIV": _each(lambda x, y: x / y if x.is_floating_point() else x.div(y, rounding_mode="trunc")),
    "ELU": _each(F.elu),
    "EQUAL": _each(torch.eq),
    "FLOOR_DIV": _each(partial(torch.div, rounding_mode="floor")),
    "FLOOR_MOD": _each(torch.remainder),
    "GELU": Form(lambda n: F.gelu(n[0], approximate="tanh" if n.approximate else "none")),
    "HARD_SWISH": _each(F.hardswish),
    "LEAKY_RELU": Form(lambda n: F.leaky_relu(n[0], n.alpha)),
    "LOGISTIC": _each(torch.sigmoid),
    "MAXIMUM": _extreme(torch.maximum, "min"),
    "MINIMUM": _extreme(torch.minimum, "max"),
    "MUL": replace(_each(torch.mul), rounds_twice=True),
    "PRELU": _each(_prelu),
    "RELU": _each(ACTIVATIONS[1]),
    "RELU_N1_TO_1": _each(ACTIVATIONS[2]),
    "RELU6": _each(ACTIVATIONS[3]),
    "RELU_0_TO_1": _each(lambda x: x.clamp(0, 1)),
    "RIGHT_SHIFT": _each(torch.bitwise_right_shift),
    "SELECT": Form(lambda n: _select(*n.inputs)),
    "SELECT_V2": _each(torch.where),
    "SQUARED_DIFFERENCE": _each(lambda x, y: (x - y).square()),
    # Types. Reading a tensor and writing one do the work.
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", "DENSIFY"), _moving(lambda n: n[0])),
    "CAST": Form(lambda n: n.stored(0).to(n.op.outputs[0].dtype)),
    "FAKE_QUANT": Form(_fake_quant),
    # Reductions.
    "MEAN": replace(_reduction(lambda x, axes, keeps: x.float().mean(axes, keeps)), rounds_twice=True),
    "SUM": _reduction(torch.sum),
    "REDUCE_MAX": _reduction(torch.amax),
    "REDUCE_MIN": _reduction(torch.amin),
    "REDUCE_PROD": _reduction(_product),
    "REDUCE_ANY": _reduction(torch.any),
    "REDUCE_ALL": _reduction(torch.all),
    "ARG_MAX": Form(lambda n: n[0].argmax(n.number(1))),
    "ARG_MIN": Form(lambda n: n[0].argmin(n.number(1))),
    "TOPK_V2": Form(lambda n: n[0].topk(n.number(1))),
    "CUMSUM": Form(_cumsum),
    # Movement.
    "RESHAPE": _moving(movement.reshape),
    "SQUEEZE": _moving(lambda n: n[0].squeeze(n.squeezeDims) if n.squeezeDims else n[0].squeeze()),
    "EXPAND_DIMS": _moving(lambda n: n[0].unsqueeze(n.number(1))),
    "TRANSPOSE": _moving(lambda n: n[0].permute(n.numbers(1))),
    "CONCATENATION": _moving(lambda n: torch.cat(n.inputs, n.axis)),
    "PACK": _moving(lambda n: torch.stack(n.inputs, n.axis)),
    "UNPACK": _moving(lambda n: [n[0].select(n.axis, at) for at in range(len(n.op.outputs))]),
    "SPLIT": _moving(lambda n: n[1].chunk(len(n.op.outputs), n.number(0))),
    "SPLIT_V": _moving(movement.split_by_sizes),
    "SLICE": _moving(movement.plain_slice),
    "STRIDED_SLICE": _moving(movement.strided_slice),
    "PAD": _moving(lambda n: windows.padded(n[0], n.numbers(1))),
    "PADV2": _moving(lambda n: windows.padded(n[0], n.numbers(1), n.machine.steps.numbers(n[2].reshape(()), "fill"))),
    "MIRROR_PAD": _moving(movement.mirror_pad),
    "TILE": _moving(movement.tile),
    "BROADCAST_TO": _moving(lambda n: n[0].expand(limited(n.numbers(1)))),
    "REVERSE_V2": _moving(lambda n: n[0].flip(n.numbers(1))),
    "GATHER": _moving(lambda n: movement.gather(n[0], n[1], n.axis, n.batchDims)),
    "GATHER_ND": _moving(movement.gather_nd),
    "EMBEDDING_LOOKUP": _moving(lambda n: movement.gather(n[1], n[0], 0)),
    "ONE_HOT": Form(movement.one_hot),
    "DYNAMIC_UPDATE_SLICE": _moving(movement.update_slice),
    "DEPTH_TO_SPACE": _moving(movement.depth_to_space),
    "SPACE_TO_DEPTH": _moving(movement.space_to_depth),
    "SPACE_TO_BATCH_ND": _moving(movement.space_to_batch),
    "BATCH_TO_SPACE_ND": _moving(movement.batch_to_space),
    # Shapes, which fold.
    "SHAPE": Form(lambda n: torch.tensor(n[0].shape, dtype=torch.int64)),
    "RANK": Form(lambda n: torch.tensor(n[0].dim())),
    "BROADCAST_ARGS": Form(lambda n: torch.tensor(torch.broadcast_shapes(n.numbers(0), n.numbers(1)))),
    "RANGE": Form(_range),
    "FILL": _moving(lambda n: n[1].expand(limited(n.numbers(0)))),
    "ZEROS_LIKE": Form(lambda n: torch.zeros_like(n[0])),
    # Spectra.
    "RFFT2D": _complex(aten.fft_rfft2.default, lambda n: (limited(n.numbers(1)),)),
    "COMPLEX_ABS": _complex(aten.abs.default),
    "REAL": Form(lambda n: n[0].real),
    "IMAG": Form(lambda n: n[0].imag),
    # State and control.
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), Form(stateful.lstm)),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), Form(stateful.rnn)),
    "SVDF": _layer(stateful.svdf),
    "VAR_HANDLE": Form(lambda n: stateful.variable_name(n.op)),
    "READ_VARIABLE": Form(stateful.read_variable),
    "ASSIGN_VARIABLE": Form(stateful.assign_variable),
    "CALL_ONCE": Form(lambda n: ()),  # Its subgraph gives the first state, before any call.
    "IF": Form(stateful.branch),
    "WHILE": Form(stateful.loop),
    "STABLEHLO_COMPOSITE": Form(lambda n: stateful.subgraph(n, n.decompositionSubgraphIndex)),
}
