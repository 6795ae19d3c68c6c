import itertools

import pytest
import torch
import tosa_serializer as ts
from torch import bfloat16, float16, float32, int8, int16, int32, uint8

from arm.errors import CheckError, InputError, Unsupported
from arm.graph.ir import INT4, INT48, Graph, Node, Value
from arm.tosa import builtin, reference, spec
from arm.tosa.serialize import deserialize, serialize
from arm.tosa.testing import Sketch, random_tensor

needs_reference = pytest.mark.skipif(not reference.available(), reason="the TOSA reference model is not installed")
DTYPES = {name: dtype for dtype, name in spec.TYPE_NAMES.items()}
X, IMAGE = (2, 3, 5), (2, 7, 9, 3)
WINDOW = {"pad": (1, 1, 0, 2), "stride": (2, 1), "dilation": (1, 2)}
POOL = {"kernel": (3, 4), "pad": (1, 1, 2, 1), "stride": (2, 1)}
# Each operator's input shapes and attributes, where they are not those of an elementwise operator.
SETUPS = {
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
LIMITS = {
    **dict.fromkeys([("log", 0), ("rsqrt", 0), ("pow", 0), ("reciprocal", 0)], (0.1, 4)),
    **{(op, 1): (0, 7) for op in spec.OPERATORS if op.endswith("shift")},
    **dict.fromkeys([("gather", 1), ("scatter", 1), ("equal", 0), ("equal", 1)], (0, 2)),
    ("intdiv", 1): (-9, -1),
}


def operator_cases():
    """Every form of every operator in the table."""
    for op, operator in spec.OPERATORS.items():
        for form in operator.types:
            *taken, made = [DTYPES[name] for name in form.split()]
            taken = taken[: -1 if op.endswith("fft2d") else None] * (3 if op == "concat" else 1)
            setups = SETUPS.get(op, [([X, (2, 1, 5), (1, 3, 1)][: len(taken)], {})])
            if op == "mul" and taken[0] == int32:
                setups = [*setups, ([X, X], {"shift": 13})]
            if op == "table":
                ramp = random_tensor((256,), int8) if made == int8 else random_tensor((513,), int16, -16000, 16000)
                setups = [([(600,)], {"table": ramp})]
            if op == "rescale":
                one, base = (1 << 14, 30) if taken[0] == INT48 else (1 << 30, 24 + 4 * taken[0].itemsize)
                scales = {"multiplier": (one, one + 12345, 0), "shift": (base, base + 5, base)}
                setups = [([(99, 3)], scales), ([()], {"multiplier": (one + 1,), "shift": (base,)})]
                setups += [([(99, 3)], {**scales, "double_round": True})] * (taken[0] != INT48)
            for index, (shapes, attrs) in enumerate(setups):
                if op == "resize" and not made.is_floating_point and (attrs["mode"] == "nearest") != (made == taken[0]):
                    continue
                ends = {"input_zp?": taken[0], "a_zp?": taken[0], "b_zp?": taken[0], "output_zp?": made}
                zero_points = {n[:-1]: 7 - 4 * len(n) for n in operator.attributes.split() if ends.get(n) == int8}
                yield pytest.param(op, taken, made, shapes, attrs | zero_points, id=f"{op} {form} {index}")


def single(op, taken, made, shapes, attrs):
    sketch = Sketch()
    operands = [
        (sketch.constant if i and "conv" in op else sketch.input)(shape, dtype, *LIMITS.get((op, i), ()))
        for i, (shape, dtype) in enumerate(zip(shapes, taken, strict=True))
    ]
    sketch.op(op, *operands, dtype=made, **attrs)
    return sketch.graph(), sketch.sample


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        error = {float32: 1e-4, float16: 1e-2, bfloat16: 6e-2}.get(wanted.dtype, 0)
        torch.testing.assert_close(got, wanted, rtol=error, atol=error)


CASES = pytest.mark.parametrize(("op", "taken", "made", "shapes", "attrs"), list(operator_cases()))


def test_every_operator_of_tosa_1_0_is_implemented():
    names = {name.lower() for name, code in ts.Op.__members__.items() if 0 < int(code) <= int(ts.Op.WHILE_LOOP)}
    assert set(builtin.OPERATORS) == names - {"const", "custom"} == {*spec.OPERATORS, "cond_if", "while_loop"}


@needs_reference
@CASES
def test_builtin_matches_the_reference_model(op, taken, made, shapes, attrs):
    graph, sample = single(op, taken, made, shapes, attrs)
    assert_same(builtin.run(graph, sample), reference.run(graph, sample))


@CASES
def test_a_file_reads_back(op, taken, made, shapes, attrs):
    graph, sample = single(op, taken, made, shapes, attrs)
    file, outputs = serialize(graph), builtin.run(graph, sample)
    assert [(t.shape, t.dtype) for t in outputs] == [(value.shape, value.dtype) for value in graph.outputs]
    assert serialize(deserialize(file)) == file
    assert_same(builtin.run(deserialize(file), sample), outputs)
