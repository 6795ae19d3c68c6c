"""Test cases for every form of every TOSA operator, for whatever runs them."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch import int8, int16, int32

from arm.ir import operators as spec
from arm.ir.graph import INT48, Graph, Shape, Value
from arm.testing.sketch import Sketch, random_tensor

Setup = tuple[list[Shape], dict[str, Any]]
DTYPES = {name: dtype for dtype, name in spec.TYPE_NAMES.items()}
TOSA_OPERATORS = [name for name, operator in spec.OPERATORS.items() if operator.types]
X, IMAGE = (2, 3, 5), (2, 7, 9, 3)
WINDOW = {"pad": (1, 1, 0, 2), "stride": (2, 1), "dilation": (1, 2)}
POOL = {"kernel": (3, 4), "pad": (1, 1, 2, 1), "stride": (2, 1)}
# Each operator's input shapes and attributes, where they are not those of an elementwise operator.
SETUPS: dict[str, list[Setup]] = {
    "conv2d": [
        ([IMAGE, (4, 3, 2, 3), (4,)], WINDOW),
        ([IMAGE, (4, 1, 1, 3), (1,)], {"pad": (1, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1)}),
        ([IMAGE, (4, 3, 3, 3), (4,)], {"pad": (1, 1, 1, 1), "stride": (2, 2), "dilation": (1, 1)}),
    ],
    "conv3d": [
        (
            [(1, 4, 5, 6, 2), (3, 2, 3, 2, 2), (3,)],
            {"pad": (1, 0, 1, 1, 0, 2), "stride": (1, 2, 1), "dilation": (1, 1, 2)},
        )
    ],
    "depthwise_conv2d": [([IMAGE, (3, 2, 3, 2), (6,)], WINDOW), ([(1, 7, 9, 1), (3, 2, 1, 2), (2,)], WINDOW)],
    "transpose_conv2d": [([IMAGE, (4, 3, 2, 3), (4,)], {"out_pad": (-1, 2, 0, -1), "stride": (2, 3)})],
    "matmul": [([(2, 3, 40), (2, 40, 4)], {})],
    "avg_pool2d": [([IMAGE], POOL), ([IMAGE], {"kernel": (1, 1), "pad": (0,) * 4, "stride": (2, 2)})],
    "max_pool2d": [([IMAGE], POOL)],
    "fft2d": [([(2, 4, 8)] * 2, {"inverse": inverse}) for inverse in (False, True)],
    "rfft2d": [([(2, 4, 8)], {})],
    "arithmetic_right_shift": [([X, X], {"round": rounds}) for rounds in (False, True)],
    "clamp": [([X], {"min": -1, "max": 100})],
    "concat": [([X, (2, 1, 5), X], {"axis": 1})],
    "pad": [([X], {"padding": ((0, 1), (2, 0), (1, 3)), "value": 1})],
    "reshape": [([X], {"shape": (5, 6)}), ([(1, 1)], {"shape": ()})],
    "slice": [([X], {"start": (1, 0, 2), "shape": (1, 3, 2)})],
    "tile": [([X], {"multiples": (2, 1, 3)})],
    "transpose": [([X], {"perms": (2, 0, 1)})],
    "gather": [([X, (2, 7)], {})],
    "scatter": [([X, (2, 1), (2, 1, 5)], {})],
    "resize": [
        ([IMAGE], {"scale": (4, 2, 3, 2), "offset": (-1, 0), "border": (1, 2), "mode": mode})
        for mode in ("nearest", "bilinear")
    ],
    **{op: [([X], {"axis": 1})] for op in spec.OPERATORS if op.startswith(("reduce", "argmax", "reverse"))},
}
LIMITS: dict[tuple[str, int], tuple[float, float]] = {
    **dict.fromkeys([("log", 0), ("rsqrt", 0), ("pow", 0), ("reciprocal", 0)], (0.1, 4)),
    **{(op, 1): (0, 7) for op in spec.OPERATORS if op.endswith("shift")},
    **dict.fromkeys([("gather", 1), ("scatter", 1), ("equal", 0), ("equal", 1)], (0, 2)),
    **{(op, 2): (-999, 999) for op in spec.OPERATORS if "conv" in op},
    ("intdiv", 1): (-9, -1),
}


def setups(op: str, taken: list[torch.dtype], made: torch.dtype) -> list[Setup]:
    if op == "table":
        table = random_tensor((256,), int8) if made == int8 else random_tensor((513,), int16, -16000, 16000)
        return [([(600,)], {"table": table})]
    if op == "rescale":
        one, base = (1 << 14, 30) if taken[0] == INT48 else (1 << 30, 24 + 4 * taken[0].itemsize)
        scales = {"multiplier": (one, one + 12345, 0), "shift": (base, base + 5, base)}
        roundings = (False,) if taken[0] == INT48 else (False, True)
        per_channel: list[Setup] = [([(99, 3)], {**scales, "double_round": twice}) for twice in roundings]
        return [*per_channel, ([()], {"multiplier": (one + 1,), "shift": (base,)})]
    if op == "resize" and not made.is_floating_point:
        return [SETUPS[op][made != taken[0]]]
    shapes: list[Shape] = [X, (2, 1, 5), (1, 3, 1)]
    shifted: list[Setup] = [([X, X], {"shift": 13})] if op == "mul" and taken[0] == int32 else []
    return SETUPS.get(op, [(shapes[: len(taken)], {})]) + shifted


def every_form(op: str, wanted: Callable[[str], bool] = bool) -> tuple[Graph, list[torch.Tensor]]:
    """A graph that gives the operator's results for each wanted form, such as "int8 int8 int32", and its inputs."""
    sketch, operator = Sketch(), spec.OPERATORS[op]
    outputs: list[Value] = []
    for form in filter(wanted, operator.types):
        *taken, made = [DTYPES[name] for name in form.split()]
        taken = taken[: -1 if op.endswith("fft2d") else None] * (3 if op == "concat" else 1)
        ends = {"input_zp": taken[0], "a_zp": taken[0], "b_zp": taken[0], "output_zp": made}
        zero_points: dict[str, Any] = {
            each.name: 3 - 4 * len(each.name)
            for each in fields(operator.attributes)
            if ends.get(each.name) == int8 and (op, each.name[-3:]) != ("max_pool2d", "_zp")
        }
        for shapes, attrs in setups(op, taken, made):
            operands = [
                (sketch.constant if dtype == INT48 or (i and "conv" in op) else sketch.input)(
                    shape, dtype, *LIMITS.get((op, i), ())
                )
                for i, (shape, dtype) in enumerate(zip(shapes, taken, strict=True))
            ]
            result = sketch.op(op, *operands, dtype=made, **attrs | zero_points)
            if made == INT48:  # The reference model cannot give that type.
                sketch.op("rescale", result, dtype=int32, multiplier=(4,), shift=(8 if op == "matmul" else 2,))
            outputs += sketch.nodes[-1].outputs
    return sketch.graph(*outputs), sketch.sample
