"""ONNX's operators: its own node tests, and seeded attributes at several opsets against ONNX Runtime."""

import random

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import arm
from arm.frontend.onnx.operators import OPERATORS
from arm.frontend.onnx.reading import nodes_in
from arm.testing.onnx_cases import CASES, is_listed, outcome

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODELS = {name: onnx.load(path / "model.onnx") for name, path in CASES.items()}
LISTED = [name for name, model in MODELS.items() if is_listed(model)]
REFUSED = {
    "training": "training mode",
    "col2im_5d": "two axes",
    "irfft": "one-sided",
    "downsample_scales_cubic_align_corners": "fractional size",
    "downsample_scales_linear_align_corners": "fractional size",
    "scan_sum": "opset 8",
}


def reason_to_refuse(name):
    return next((reason for part, reason in REFUSED.items() if part in name), None)


@pytest.mark.parametrize("name", LISTED)
def test_a_case_of_onnx_passes_or_is_refused_for_its_reason(name, tmp_path):
    (kind, message), reason = outcome(name, tmp_path), reason_to_refuse(name)
    assert (kind == "refused" and reason in message) if reason else kind == "passed", message


def test_the_cases_cover_the_table():
    assert sum(not reason_to_refuse(name) for name in LISTED) >= 0.95 * len(LISTED)
    covered = {node.op_type for name in LISTED for node in nodes_in(MODELS[name].graph.node)}
    sequences = {name for name in OPERATORS if "Sequence" in name}  # Their cases take or give one.
    assert set(OPERATORS) - covered - sequences == {"GlobalLpPool"}


def floats(*shape):
    return torch.randn(shape).numpy()


def window(pick, rank, dilates=True):
    def sizes(low, high):
        return [pick.randint(low, high) for _ in range(rank)]

    attributes = {"kernel_shape": sizes(1, 3), "strides": sizes(1, 3)}
    if pick.random() < 0.3:
        pairs = zip(attributes["strides"], attributes["kernel_shape"])  # ONNX Runtime would pad by less than nothing.
        return attributes | {
            "auto_pad": pick.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]),
            "strides": [*map(min, pairs)],
        }
    attributes["pads"] = [pick.randrange(size) for size in attributes["kernel_shape"] * 2]
    return attributes | ({"dilations": sizes(1, 2)} if dilates and pick.random() < 0.3 else {})


def image(pick, rank):
    return floats(pick.randint(1, 2), 4, *(pick.randint(5, 8) for _ in range(rank)))


def convolution(pick, opset):
    rank, group, op = pick.randint(1, 3), pick.choice([1, 2, 4]), pick.choice(["Conv", "ConvTranspose"])
    attributes = window(pick, rank) | {"group": group}
    if op == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = [pick.randrange(step) for step in attributes["strides"]]
    return op, [image(pick, rank), floats(4, 4 // group, *attributes["kernel_shape"]), floats(4)], attributes, 1


def pool(pick, opset):
    rank, op = pick.randint(1, 3), pick.choice(["MaxPool", "AveragePool", "LpPool"])
    attributes = window(pick, rank, dilates=op == "MaxPool" or opset >= 19)
    if "pads" in attributes and op != "LpPool":
        attributes["ceil_mode"] = pick.randint(0, 1)
    if op == "AveragePool":
        attributes["count_include_pad"] = pick.randint(0, 1)
    return op, [image(pick, rank)], attributes, 1


def resize(pick, opset):
    x, mode = image(pick, 2), pick.choice(["nearest", "linear", "cubic"])
    where = pick.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    attributes = {"mode": mode, "coordinate_transformation_mode": where}
    attributes["nearest_mode"] = pick.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    none = floats(0) if opset < 13 else None
    if where == "align_corners" or pick.random() < 0.5:
        return (
            "Resize",
            [x, none, none, np.array([*x.shape[:2], pick.randint(2, 16), pick.randint(2, 16)])],
            attributes,
            1,
        )
    return "Resize", [x, none, np.float32([1, 1, *pick.choices([0.5, 1, 1.5, 2, 3], k=2)])], attributes, 1


def recurrent(pick, opset):
    op, gates = pick.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
    direction, steps = pick.choice(["forward", "reverse", "bidirectional"]), pick.choice([3, 20])
    count, attributes = 1 + (direction == "bidirectional"), {"direction": direction, "hidden_size": 4}
    lengths = pick.choice([None, None, np.int32([steps, steps]), np.int32([steps, 2])])
    weights = floats(count, gates * 4, 3), floats(count, gates * 4, 4) / 2, floats(count, gates * 8)
    inputs = [floats(steps, 2, 3), *weights, lengths, floats(count, 2, 4)]
    if op == "LSTM":
        inputs += [floats(count, 2, 4), pick.choice([None, None, floats(count, 12)])]
    if op == "GRU":
        attributes["linear_before_reset"] = pick.randint(0, 1)
    if pick.random() < 0.2:
        attributes["activations"] = ["Sigmoid", "Softsign", "Tanh"][: min(gates, 3) - (op == "GRU")] * count
    return op, inputs, attributes | ({"clip": 1.5} if pick.random() < 0.2 else {}), 2 + (op == "LSTM")


def movement(pick, opset):
    x, axis = floats(3, 4, 5), pick.randint(-3, 2)
    step = pick.choice([1, 2, -1, -3])
    bounds = [pick.choice([-99, 0, 1]), pick.choice([2**63 - 1, -1, 3])][:: 1 if step > 0 else -1]
    axes = ([np.array([axis])], {}) if opset >= 13 else ([], {"axes": [axis]})
    pads = np.array([0, *(pick.randint(0, 2) for _ in "ab")] * 2)
    return pick.choice(
        [
            ("Slice", [x, *(np.array([each]) for each in (*bounds, axis, step))], {}, 1),
            ("Pad", [x, pads], {"mode": pick.choice(["constant", "edge", "reflect"])}, 1),
            (pick.choice(["Softmax", "LogSoftmax", "Hardmax"]), [x], pick.choice([{}, {"axis": axis}]), 1),
            (pick.choice(["Unsqueeze", "ReduceSum"]), [x, *axes[0]], axes[1], 1),
            ("Gather", [x, np.array([[-1, 0], [2, -3]])], {"axis": axis}, 1),
            ("PRelu", [x, floats(*pick.choice([(1,), (5,), (4, 1), (3, 1, 1)]))], {}, 1),
            ("LRN", [x[None]], {"size": 3, "alpha": 0.5}, 1),
            ("GlobalLpPool", [x[None]], {"p": 3}, 1),
        ]
    )


@pytest.mark.parametrize("seed", range(50))
@pytest.mark.parametrize("make", [convolution, pool, resize, recurrent, movement])
def test_seeded_attributes_mean_what_they_do_to_onnx_runtime(make, seed, tmp_path):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    opset = pick.choice([11, 12, 13, 17, 19, 21])
    op, inputs, attributes, count = make(pick, opset)
    names, outputs = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)], [f"y{at}" for at in range(count)]
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, **attributes)],
        "case",
        [helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, inputs[0].shape)],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in zip(names[1:], inputs[1:]) if name],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), tmp_path / "a.onnx"
    )
    report = arm.compile(tmp_path / "a.onnx", torch.from_numpy(inputs[0]), "TOSA-1.0+FP").report
    assert report["sqnr_db"] > 80, (op, attributes)
