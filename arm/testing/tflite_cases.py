"""A small .tflite file for each operator and each of its forms."""

import struct

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from arm.testing.tflite_files import filled

SAME, VALID = 0, 1
RELU, RELU6, TANH = 1, 3, 4
BOOL, INT32 = {"dtype": "bool"}, {"dtype": "int32"}
CASES = {}  # By name: what builds it on a Net and gives the outputs, and the types that it is tested in.
INT8, ALL = ("float32", "int8"), ("float32", "int8", "uint8", "int16")
SIGNED, FLOAT = ("float32", "int8", "int16"), ("float32",)


def case(name, build, types=FLOAT):
    assert name not in CASES, name
    CASES[name] = build, types


def simple(name, shapes, *constants, types=INT8, **settings):
    """The operator is the first word of the name. It reads inputs of these shapes, and then the constants."""
    case(name, lambda n: n.op(name.split()[0], *(n.input(*s) for s in shapes), *constants, **settings), types)


def scaled(n, factor):
    return {"scale": n.grid[1] * factor} if n.grid else {}


def unit(n, low):
    """The fixed scale of a result from `low` to 1."""
    grids = {"int8": ((1 - low) / 256, 0 if low else -128), "uint8": ((1 - low) / 256, 128 if low else 0)}
    return dict(zip(("scale", "zero"), grids.get(n.grid[0], (2**-15, 0)))) if n.grid else {}


def positive(n, *shape):
    floor = n.constant(np.array([100], n.grid[0])[:1], scale=0.01, zero=0) if n.grid else [1.0]
    return n.op("ADD", n.op("RELU", n.input(*shape)), floor, options="Add")


def indices(n, count, *shape):
    """From 0 to `count`, and chosen by the input."""
    return n.op(
        "ARG_MAX", n.input(*shape, count), [-1], out=INT32, options="ArgMax", outputType=schema.TensorType.INT32
    )


def layer(n, kind, x, shape, axis, *, first=(), **settings):
    weights = n.weights(*shape, axis=axis)
    operands = (*first, weights, x) if first else (x, weights)
    return n.op(kind, *operands, n.bias(shape[axis], weights), out=scaled(n, 2), **settings)


def conv(n, x, shape, stride=1, gap=1, padding=SAME, depthwise=0, activation=0):
    window = {"strideH": stride, "strideW": stride, "dilationHFactor": gap, "dilationWFactor": gap, "padding": padding}
    window["fusedActivationFunction"] = activation
    if depthwise:
        return layer(
            n, "DEPTHWISE_CONV_2D", x, shape, 3, options="DepthwiseConv2D", depthMultiplier=depthwise, **window
        )
    return layer(n, "CONV_2D", x, shape, 0, options="Conv2D", **window)


case("CONV_2D", lambda n: conv(n, n.input(1, 8, 7, 3), (8, 3, 3, 3), activation=RELU6), ALL)
case("CONV_2D strided", lambda n: conv(n, n.input(2, 8, 7, 3), (8, 3, 4, 3), 2), SIGNED)
case("CONV_2D dilated", lambda n: conv(n, n.input(1, 9, 9, 4), (4, 2, 3, 4), gap=3), INT8)
case("CONV_2D grouped", lambda n: conv(n, n.input(1, 9, 9, 4), (6, 3, 3, 2), 4, padding=VALID), INT8)
case("DEPTHWISE_CONV_2D", lambda n: conv(n, n.input(1, 8, 8, 4), (1, 3, 3, 8), 2, depthwise=2, activation=RELU), ALL)
_STRIDES = {"strideD": 1, "strideH": 2, "strideW": 2}
case("CONV_3D", lambda n: layer(n, "CONV_3D", n.input(1, 4, 5, 6, 2), (2, 3, 3, 2, 4), 4, options="Conv3D", **_STRIDES))
for _padding, _k, _side in ((SAME, 3, 8), (SAME, 4, 7), (VALID, 3, 9), (VALID, 3, 10), (SAME, 1, 8)):
    case(
        f"TRANSPOSE_CONV {_padding} {_k} {_side}",
        lambda n, padding=_padding, k=_k, side=_side: layer(
            *(n, "TRANSPOSE_CONV", n.input(1, 4, 4, 3), (5, k, k, 3), 0),
            **{"first": [[1, side, side, 5]], "options": "TransposeConv"},
            **{"padding": padding, "strideH": 2, "strideW": 2},
        ),
        INT8,
    )
case(
    "Convolution2DTransposeBias",
    lambda n: n.op(
        *("Convolution2DTransposeBias", n.input(1, 4, 4, 3), n.weights(5, 2, 2, 3), n.weights(5)),
        out={"shape": (1, 8, 8, 5)},
        customOptions=list(struct.pack("<3i", 1, 2, 2)),
    ),
)
for _keeps in (False, True):
    case(
        f"FULLY_CONNECTED {_keeps}",
        lambda n, keeps=_keeps: layer(
            n, "FULLY_CONNECTED", n.input(1, 3, 16), (10, 16), 0, options="FullyConnected", keepNumDims=keeps
        ),
        ALL,
    )
case(
    "BATCH_MATMUL",
    lambda n: n.op(
        "BATCH_MATMUL", n.input(2, 5, 3), n.input(1, 4, 5), out=scaled(n, 8), options="BatchMatMul", adjX=1, adjY=1
    ),
    INT8,
)
for _kind, _types in (("MAX_POOL_2D", ALL), ("AVERAGE_POOL_2D", ALL), ("L2_POOL_2D", FLOAT)):
    for _padding, _kernel, _stride in ((VALID, (2, 2), (2, 2)), (SAME, (3, 2), (2, 1)), (SAME, (3, 1), (2, 4))):
        _window = dict(zip(("filterHeight", "filterWidth", "strideH", "strideW"), _kernel + _stride))
        _name = f"{_kind} {_kernel} {_stride}"
        simple(_name, [(1, 8, 7, 4)], types=_types, options="Pool2D", padding=_padding, **_window)
for _kind, _options in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")):
    for _mode in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
        for _sizes in ([8, 10], [7, 3]):
            simple(f"{_kind} {list(_mode)} {_sizes}", [(1, 4, 5, 3)], _sizes, options=_options, **_mode)
for _count, _beta in ((10, 1.0), (1001, 3.0)):
    case(
        f"SOFTMAX {_count}",
        lambda n, count=_count, beta=_beta: n.op(
            "SOFTMAX", n.input(3, count), out=unit(n, 0), options="Softmax", beta=beta
        ),
        ("float32", "int8", "uint8"),
    )
case("LOG_SOFTMAX", lambda n: n.op("LOG_SOFTMAX", n.input(3, 9), out=n.grid and {"scale": 1 / 16, "zero": 127}), INT8)
case("L2_NORMALIZATION", lambda n: n.op("L2_NORMALIZATION", n.input(3, 16), out=unit(n, -1), options="L2Norm"), INT8)
_LOCAL = {"options": "LocalResponseNormalization", "radius": 2, "bias": 1.5, "alpha": 0.3, "beta": 0.75}
simple("LOCAL_RESPONSE_NORMALIZATION", [(1, 3, 3, 8)], types=FLOAT, **_LOCAL)

for _kind in "CEIL COS EXP FLOOR NEG ROUND SIGN SIN SQUARE ZEROS_LIKE".split():  # noqa: SIM905
    simple(_kind, [(4, 16)], types=FLOAT)
for _kind in ("ABS", "ELU", "HARD_SWISH", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
    simple(_kind, [(4, 16)])
for _kind in ("LOG", "SQRT", "RSQRT"):
    case(_kind, lambda n, kind=_kind: n.op(kind, positive(n, 4, 16)), INT8 if _kind == "RSQRT" else FLOAT)
case("LOGISTIC", lambda n: n.op("LOGISTIC", n.input(4, 16), out=unit(n, 0)), ALL)
case("TANH", lambda n: n.op("TANH", n.input(4, 16), out=unit(n, -1)), ALL)
simple("GELU", [(4, 16)], options="Gelu")
simple("GELU tanh", [(4, 16)], options="Gelu", approximate=True)
simple("LEAKY_RELU", [(4, 16)], options="LeakyRelu", alpha=0.2)
case("PRELU", lambda n: n.op("PRELU", n.input(1, 4, 4, 6), n.weights(1, 1, 6)), INT8)
case("PRELU by pixel", lambda n: n.op("PRELU", n.input(1, 4, 4, 6), n.weights(4, 4, 1)), INT8)
_PAIR = [(2, 4, 8), (4, 1)]
for _kind in ("ADD", "SUB", "MUL"):
    _general = {} if _kind == "MUL" else {"potScaleInt16": False}
    simple(_kind, _PAIR, types=ALL, options=_kind.title(), fusedActivationFunction=RELU, **_general)
case("ADD constant", lambda n: n.op("ADD", n.input(4, 16), n.weights(16, size=3), options="Add"), INT8)
case("MUL constant", lambda n: n.op("MUL", n.input(1, 4, 4, 16), n.weights(16, size=1), options="Mul"), INT8)
for _kind in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"):
    simple(_kind, _PAIR)
simple("MAXIMUM constant", [(4, 16)], [0.5], types=FLOAT)
simple("ADD_N", [(4, 8)] * 3, types=FLOAT)
simple("ATAN2", [(4, 8)] * 2, types=FLOAT)
for _kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
    case(_kind, lambda n, kind=_kind: n.op(kind, n.input(4, 8), positive(n, 8)))
case("POW", lambda n: n.op("POW", positive(n, 4, 8), n.input(8)))
for _kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT"):
    case(
        f"{_kind} integers",
        lambda n, kind=_kind: n.op(kind, n.op("SUB", indices(n, 20, 16), [9], out=INT32), [2], out=INT32),
    )
for _kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    simple(_kind, _PAIR, out=BOOL)


def truths(n, *shape):
    return n.op("LESS", n.input(*shape), n.input(*shape), out=BOOL)


for _kind in ("LOGICAL_AND", "LOGICAL_OR"):
    case(_kind, lambda n, kind=_kind: n.op(kind, truths(n, 4, 8), truths(n, 8), out=BOOL))
case("LOGICAL_NOT", lambda n: n.op("LOGICAL_NOT", truths(n, 4, 8), out=BOOL))
case("SELECT", lambda n: n.op("SELECT", truths(n, 4), n.input(4, 4), n.input(4, 4)), INT8)
case("SELECT_V2", lambda n: n.op("SELECT_V2", truths(n, 4), n.input(4, 4), n.input(4, 1)), INT8)

case(
    "QUANTIZE", lambda n: n.op("QUANTIZE", n.input(4, 16), out={"dtype": "uint8", "scale": 0.04, "zero": 99}), ["int8"]
)
case("DEQUANTIZE", lambda n: n.op("DEQUANTIZE", n.input(4, 16), out={"dtype": "float32"}), ALL[1:])
case(
    "DEQUANTIZE float16",
    lambda n: n.op("MUL", n.input(4, 8), n.op("DEQUANTIZE", np.linspace(-2, 2, 8, dtype=np.float16))),
)
simple("CAST", [(4, 16)], types=FLOAT, out=INT32)
simple("FAKE_QUANT", [(4, 16)], types=FLOAT, options="FakeQuant", min=-1.1, max=2.0, numBits=6)


def densify(n):
    """Blocks of 1 x 2, of which the rows have two, none and one."""

    def level(size=0, **vectors):
        fields = {name: filled(schema.Int32VectorT(), values=values) for name, values in vectors.items()}
        fields |= {f"{name}Type": schema.SparseIndexVector.Int32Vector for name in vectors}
        return filled(schema.DimensionMetadataT(), format=int(not size), denseSize=size, **fields)

    levels = [level(3), level(arraySegments=[0, 2, 2, 3], arrayIndices=[0, 2, 1]), level(2)]
    sparsity = filled(schema.SparsityParametersT(), traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels)
    values = n.constant([1.0, 2, 3, 4, 5, 6], shape=(3, 6), sparsity=sparsity)
    return n.op("ADD", n.input(3, 6), n.op("DENSIFY", values))


case("DENSIFY", densify)
simple("MEAN", [(1, 9, 9, 8)], [1, 2], types=ALL, options="Reducer")
case("MEAN fine", lambda n: n.op("MEAN", n.input(1, 40, 40, 8), [1, 2], out=scaled(n, 0.3), options="Reducer"), INT8)
case("SUM", lambda n: n.op("SUM", n.input(3, 4, 5), [-1, 0], out=scaled(n, 8), options="Reducer", keepDims=True), INT8)
simple("REDUCE_MAX", [(3, 4, 5)], [1], options="Reducer")
simple("REDUCE_MIN", [(3, 4, 5)], [1, 1], options="Reducer", keepDims=True)
simple("REDUCE_PROD", [(2, 4, 2)], [0, 2], types=FLOAT, options="Reducer")
for _kind in ("REDUCE_ANY", "REDUCE_ALL"):
    case(_kind, lambda n, kind=_kind: n.op(kind, truths(n, 16, 2), [1], out=BOOL, options="Reducer"))
case("ARG_MAX", lambda n: indices(n, 8, 4), INT8)
_INT64 = {"out": {"dtype": "int64"}, "outputType": schema.TensorType.INT64}
simple("ARG_MAX int64", [(4, 8)], [0], types=FLOAT, options="ArgMax", **_INT64)
simple("ARG_MIN", [(4, 8)], [0], out=INT32, options="ArgMin", outputType=schema.TensorType.INT32)


def top_k(n):
    values, places = n.op("TOPK_V2", n.input(3, 9), [3], count=2)
    n.graph.tensors[places].type = schema.TensorType.INT32
    return [values, places]


case("TOPK_V2", top_k)
simple("CUMSUM", [(4, 6)], np.array(1, np.int32), types=FLOAT, options="Cumsum", exclusive=True, reverse=True)

_BLOCK = [(2, 4, 6)]
simple("RESHAPE", _BLOCK, [-1, 8], types=ALL)
simple("RESHAPE by option", _BLOCK, options="Reshape", newShape=[6, 8])
simple("SQUEEZE", [(1, 4, 1, 6)], options="Squeeze", squeezeDims=[-2])
simple("EXPAND_DIMS", _BLOCK, [-2])
simple("TRANSPOSE", _BLOCK, [2, 0, 1])
simple("CONCATENATION", [(2, 3, 6), *_BLOCK], types=ALL, options="Concatenation", axis=-2)
simple("PACK", _BLOCK * 2, options="Pack", valuesCount=2, axis=-1)
simple("UNPACK", _BLOCK, count=4, options="Unpack", num=4, axis=1)
case("SPLIT", lambda n: n.op("SPLIT", [2], n.input(2, 4, 6), count=3, options="Split", numSplits=3), INT8)
simple("SPLIT_V", _BLOCK, [1, -1, 2], [2], count=3, options="SplitV", numSplits=3)
simple("SLICE", _BLOCK, [0, 1, 2], [2, -1, 3])
simple("STRIDED_SLICE", _BLOCK, [1, -1, 1], [2, 0, 9], [1, -2, 2], options="StridedSlice", shrinkAxisMask=1, endMask=2)
_MASKS = {"options": "StridedSlice", "newAxisMask": 1, "ellipsisMask": 2, "beginMask": 4}
simple("STRIDED_SLICE ellipsis", _BLOCK, [0, 0, 3], [0, 0, -1], [1, 1, 1], **_MASKS)
_AMOUNTS = [[0, 0], [1, 2], [3, 0]]
simple("PAD", _BLOCK, _AMOUNTS, types=ALL)
simple("PADV2", _BLOCK, _AMOUNTS, [1.5], types=FLOAT)
for _mode in (0, 1):
    simple(f"MIRROR_PAD {_mode}", _BLOCK, _AMOUNTS, options="MirrorPad", mode=_mode)
simple("TILE", _BLOCK, [2, 1, 3])
simple("BROADCAST_TO", [(4, 1)], [2, 4, 3])
simple("REVERSE_V2", _BLOCK, [1])
simple("GATHER", _BLOCK, [[3, 0], [1, 1]], options="Gather", axis=1)
simple("GATHER batched", _BLOCK, [[3, 0], [1, 5]], options="Gather", axis=2, batchDims=1)
case("GATHER rows", lambda n: n.op("GATHER", table(n), indices(n, 9, 1, 5), options="Gather"), INT8)
simple("GATHER_ND", _BLOCK, [[1, 3], [0, 2], [1, 0]])
case("EMBEDDING_LOOKUP", lambda n: n.op("EMBEDDING_LOOKUP", indices(n, 9, 5), n.weights(9, 8, dtype="int8")))
case("ONE_HOT", lambda n: n.op("ONE_HOT", indices(n, 5, 2, 3), [5], [2.0], [-1.0], options="OneHot", axis=1))
case("DYNAMIC_UPDATE_SLICE", lambda n: n.op("DYNAMIC_UPDATE_SLICE", n.input(4, 6), n.input(1, 3), indices(n, 6, 2)))
simple("DEPTH_TO_SPACE", [(1, 2, 3, 8)], options="DepthToSpace", blockSize=2)
simple("SPACE_TO_DEPTH", [(1, 4, 6, 3)], options="SpaceToDepth", blockSize=2)
simple("SPACE_TO_BATCH_ND", [(2, 3, 5, 2)], [2, 3], [[1, 0], [0, 1]])
simple("BATCH_TO_SPACE_ND", [(12, 2, 2, 2)], [2, 3], [[1, 0], [0, 1]])


def table(n):
    rows = n.random.integers(-90, 100, (9, 8))
    return n.constant(rows.astype(n.grid[0]), scale=n.grid[1], zero=n.grid[2]) if n.grid else n.weights(9, 8)


def shapes(n):
    x, scalar = n.input(3, 4), lambda number: np.array(number, np.int32)
    shape = n.op("SHAPE", x, out=INT32, options="Shape", outType=schema.TensorType.INT32)
    filling = n.op("FILL", n.op("BROADCAST_ARGS", shape, [2, 1, 1], out=INT32), np.array(1.5, np.float32))
    steps = n.op("RANGE", n.op("RANK", x, out=INT32), scalar(13), scalar(3), out=INT32)
    return n.op("ADD", n.op("MUL", x, n.op("CAST", steps)), filling)


def spectrum(n):
    bins = n.op("RFFT2D", n.input(3, 1, 12), [1, 16], out={"dtype": "complex64"})
    bins = n.op("RESHAPE", bins, [3, 9], out={"dtype": "complex64"})
    return [n.op(kind, bins) for kind in ("COMPLEX_ABS", "REAL", "IMAG")]


case("SHAPE", shapes)
case("RFFT2D", spectrum)


def lstm(n, kind="UNIDIRECTIONAL_SEQUENCE_LSTM", shape=(2, 5, 6), extras="", **options):
    cells, gates = 8, range("coupled" in extras, 4)
    outputs, batch = 4 if "projection" in extras else cells, shape[options.get("timeMajor", 0)]

    def each(*shape, gates=gates):
        return [n.weights(*shape, size=0.5) if gate in gates else None for gate in range(4)]

    x, weights, recurrent = n.input(*shape), each(cells, shape[-1]), each(cells, outputs)
    peepholes = each(cells, gates=gates if "peephole" in extras else ())
    biases = [None if w is None else n.bias(cells, w) for w in weights]
    projection = [n.weights(outputs, cells), n.weights(outputs)] if "projection" in extras else [None, None]
    hidden = n.tensor((batch, outputs), isVariable=True, **unit(n, -1))
    cell = n.tensor((batch, cells), isVariable=True, **({"dtype": "int16", "scale": 2**-11} if n.grid else {}))
    operands = [*weights, *recurrent, *peepholes[:2], peepholes[3], *biases, *projection, hidden, cell]
    operands += each(cells, gates=gates if "norm" in extras else ())
    table = "LSTM" if kind == "LSTM" else "UnidirectionalSequenceLSTM"
    y = n.op(kind, x, *operands, out=unit(n, -1), options=table, **{"fusedActivationFunction": TANH} | options)
    if n.grid:
        n.graph.operators[-1].intermediates = [n.tensor(**unit(n, -1)) for _ in range(5)]
    return y


def rnn(n, kind, shape, options):
    weights = n.weights(8, 6), n.weights(8, 8), n.weights(8), n.tensor((2, 8), isVariable=True)
    return n.op(kind, n.input(*shape), *weights, options=options, fusedActivationFunction=TANH)


def svdf(n):
    times = n.weights(8, 5, dtype=n.grid and "int16")
    state = n.tensor((2, 40), isVariable=True, **({"dtype": "int16", "scale": 2**-11} if n.grid else {}))
    bias = n.constant([9000, -70000, 0, 20], scale=2**-11 * 0.3 / 32767) if n.grid else n.weights(4)
    operands = n.input(2, 6), n.weights(8, 6), times, bias, state
    return n.op("SVDF", *operands, out={"zero": -128}, options="SVDF", rank=2, fusedActivationFunction=RELU)


case("UNIDIRECTIONAL_SEQUENCE_LSTM", lstm, INT8)
case("UNIDIRECTIONAL_SEQUENCE_LSTM long", lambda n: lstm(n, shape=(20, 1, 6), timeMajor=True))
case("UNIDIRECTIONAL_SEQUENCE_LSTM clipped", lambda n: lstm(n, shape=(1, 20, 6), cellClip=0.5), INT8)
case("UNIDIRECTIONAL_SEQUENCE_LSTM extras", lambda n: lstm(n, extras="coupled peephole projection", projClip=0.2))
case("LSTM", lambda n: lstm(n, "LSTM", (2, 6), "norm", fusedActivationFunction=RELU))
case("RNN", lambda n: rnn(n, "RNN", (2, 6), "RNN"))
case("UNIDIRECTIONAL_SEQUENCE_RNN", lambda n: rnn(n, "UNIDIRECTIONAL_SEQUENCE_RNN", (2, 4, 6), "SequenceRNN"))
case("SVDF", svdf, INT8)


def handle(n, name):
    return n.op("VAR_HANDLE", out={"dtype": "resource"}, options="VarHandle", sharedName=name, container="")


def first_values(n, **values):
    start = n.subgraph()
    for name, make in values.items():
        start.op("ASSIGN_VARIABLE", handle(start, name), make(start), count=0)
    n.op("CALL_ONCE", count=0, options="CallOnce", initSubgraphIndex=start.index)


def stream(n):
    first_values(n, past=table, frozen=table)
    past, frozen = (n.op("READ_VARIABLE", handle(n, name), out={"shape": (9, 8)}) for name in ("past", "frozen"))
    window = n.op("CONCATENATION", past, n.input(2, 8), options="Concatenation")
    recent = n.op("SLICE", window, [2, 0], [9, 8], out={"shape": (9, 8)})
    n.op("ASSIGN_VARIABLE", handle(n, "past"), recent, count=0)
    return n.op("SUB", recent, frozen, options="Sub")


def function(n, kind):
    inner = n.subgraph()
    return inner.gives(inner.op(kind, inner.input(4, 8))).index


def branch(n):
    sides = {"thenSubgraphIndex": function(n, "ABS"), "elseSubgraphIndex": function(n, "NEG")}
    return n.op("IF", truths(n, 1), n.input(4, 8), options="If", **sides)


def loop(n):
    cond, body = n.subgraph(), n.subgraph()
    (count, _), (step, x) = ((each.input(1, **INT32), each.input(4, 8)) for each in (cond, body))
    cond.gives(cond.op("LESS", count, [3], out=BOOL))
    body.gives([body.op("ADD", step, [1], out=INT32), body.op("SIN", x)])
    graphs = {"condSubgraphIndex": cond.index, "bodySubgraphIndex": body.index}
    last, y = n.op("WHILE", [0], n.input(4, 8), count=2, options="While", **graphs)
    n.graph.tensors[last].type = schema.TensorType.INT32
    return y


def composite(n):
    fields = {"name": "test.sine", "decompositionSubgraphIndex": function(n, "SIN"), "compositeAttributes": [0]}
    return n.op("STABLEHLO_COMPOSITE", n.input(4, 8), options="StableHLOComposite", **fields)


case("READ_VARIABLE", stream, INT8)
case("IF", branch)
case("WHILE", loop)
case("STABLEHLO_COMPOSITE", composite)
