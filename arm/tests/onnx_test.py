"""ONNX files: sizes, branches, functions, QDQ, external data, and bad files."""

import json
import random
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import arm
from arm import aot_compiler
from arm.frontend.files import ImageFormat
from arm.frontend.imported import ImportedSource
from arm.frontend.onnx.file import read

FLOAT, U55 = "TOSA-1.0+FP", "ethos-u55-128"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore:Converting")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model/net.onnx"


def written(path, text, opset=17, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> net '
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path)
    return path


def exported(path, model, *inputs, **options):
    torch.onnx.export(model.eval(), inputs, path, dynamo=False, **options)
    return path


def refused(path, match, inputs=None):
    start = time.monotonic()
    with pytest.raises(arm.InputError, match=match):
        arm.compile(path, inputs, FLOAT)
    assert time.monotonic() - start < 20


def cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 10))


def test_the_command_fixes_dynamic_sizes_and_names_the_nodes(path, tmp_path, capsys):
    x, axes = torch.randn(2, 3, 16, 16), {"x": {0: "batch", 2: "height", 3: "width"}}
    exported(path, cnn(), x, input_names=["x"], dynamic_axes=axes)
    np.save(tmp_path / "x.npy", x.numpy())
    command = ["-m", str(path), "-q", "-d", "-o", str(tmp_path / "a.pte"), "--report", str(tmp_path / "a.json")]
    assert aot_compiler.main(command) == 2 and "--model_input" in capsys.readouterr().err
    assert aot_compiler.main([*command, "--model_input", str(tmp_path / "x.npy")]) == 0
    report = json.loads((tmp_path / "a.json").read_text())
    assert report["inputs"][0]["shape"] == [2, 3, 16, 16] and report["delegates"] == 1 and not report["cpu_ops"]
    assert "net.onnx:/0/Conv" in [layer["source"] for layer in report["layers"]]


def test_a_node_keeps_its_slashes_in_warnings_and_in_the_ir(path, tmp_path):
    x = torch.randn(8, 3, 16, 16)
    options = {"calibration_data": x, "min_sqnr": 40, "intermediates": tmp_path / "ir"}
    report = arm.compile(exported(path, cnn(), x[:1]), None, U55, **options).report
    assert "net.onnx:/4/Gemm" in report["warnings"][0]
    assert "# net.onnx:/0/Conv" in (tmp_path / "ir/01_import.ir").read_text()


@pytest.mark.parametrize("opset", [9, 11, 14, 17, 20])
def test_an_exported_transformer_at_each_opset(path, opset):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm, self.heads = nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 48)

        def forward(self, tokens):
            x = self.norm(self.table(tokens))
            q, k, v = (y.view(*x.shape[:2], 2, 8).transpose(1, 2) for y in self.heads(x).split(16, 2))
            return nn.functional.gelu((q @ k.transpose(2, 3)).softmax(3) @ v).transpose(1, 2).flatten(2) + x

    model, tokens = Block(), torch.randint(50, (1, 6))
    exported(path, model, tokens[:, :4], opset_version=opset, input_names=["x"], dynamic_axes={"x": {1: "length"}})
    (y,) = arm.Session(arm.compile(path, tokens, FLOAT)).run(tokens)
    assert torch.allclose(y, model(tokens), atol=1e-4)


@pytest.mark.parametrize(("kind", "op"), [(nn.LSTM, "lstm"), (nn.GRU, "gru"), (nn.RNN, "rnn_tanh")])
def test_a_recurrent_layer_is_the_compilers_own(path, kind, op):
    torch.manual_seed(0)
    x = torch.randn(8, 40, 1, 6)
    report = arm.compile(exported(path, kind(6, 8, bidirectional=True), x[0]), None, U55, calibration_data=x).report
    assert [layer["op"] for layer in report["layers"]].count(f"aten.{op}.input") == 1 and not report["cpu_ops"]


def choice(condition, other):
    return f"""(float[2, 3] x, bool flag) => (float[?, ?] y) {{
        count = Size(x)
        six = Constant<value_int = 6>()
        fits = Equal(count, six)
        y = If({condition})<then_branch = a () => (p) {{ p = Neg(x) }}, else_branch = b () => (q) {{ q = {other} }}>
    }}"""


def test_an_if_folds_or_else_selects(path):
    x, yes, no = torch.randn(2, 3), torch.tensor(True), torch.tensor(False)
    folded = arm.compile(written(path, choice("fits", "Transpose(x)")), None, FLOAT)
    assert [layer["op"] for layer in folded.report["layers"]] == ["aten.neg.default"]
    session = arm.Session(arm.compile(written(path, choice("flag", "Abs(x)")), None, FLOAT))
    assert torch.equal(session.run(x, yes)[0], -x) and torch.equal(session.run(x, no)[0], x.abs())
    refused(written(path, choice("flag", "Transpose(x)")), "results of different shapes")


def test_only_a_branch_that_onnx_forbids_is_left_out(path):
    result = arm.compile(written(path, choice("flag", "MatMul(x, x)")), None, FLOAT, verify=False)
    assert "net.onnx:y: this If always takes one branch" in result.report["warnings"][0]
    refused(written(path, choice("flag", "NonZero(x)")), "net.onnx:q: this NonZero .* must not depend")


def test_a_counted_loop_over_a_sequence_unrolls(path):
    text = """(float[4, 3] x) => (float[?, ?] y) {
        rows = SplitToSequence(x)
        count = SequenceLength(rows)
        none = SequenceEmpty()
        yes = Constant<value = bool {1}>()
        all = Loop(count, yes, none)<body = b (int64 at, bool on, seq(float) old) => (bool more, seq(float) new) {
            more = Identity(on)
            row = SequenceAt(rows, at)
            first = SequenceConstruct(row, row)
            twice = ConcatFromSequence<axis = 1>(first)
            new = SequenceInsert(old, twice)
        }>
        y = ConcatFromSequence<axis = 0>(all)
    }"""
    x = torch.randn(4, 3)
    assert torch.equal(arm.Session(arm.compile(written(path, text), x, FLOAT)).run(x)[0], x.repeat(1, 2))


FUNCTION = '<domain: "own", opset_import: ["": 17, "own": 1]> '


def test_local_functions_get_their_attributes(path):
    text = f"""(float[4] x) => (float[4] y) {{ z = own.Outer<slope = 0.5>(x) y = own.Inner(z) }}
        {FUNCTION} Outer<slope>(a) => (b) {{ b = own.Inner<alpha: float = @slope>(a) }}
        {FUNCTION} Inner<alpha: float = 0.25>(a) => (b) {{ b = LeakyRelu<alpha: float = @alpha>(a) }}"""
    result, x = arm.compile(written(path, text), None, FLOAT), torch.tensor([-8.0, -1, 0, 2])
    assert arm.Session(result).run(x)[0].tolist() == [-1, -0.125, 0, 2]
    assert result.report["layers"][0]["source"] == "net.onnx:z/b/b"
    text = f"(float[4] x) => (float[4] y) {{ y = own.F(x) }} {FUNCTION} F(a) => (b) {{ b = own.F(a) }}"
    refused(written(path, text), "too deeply")


def test_tiny_probabilities_pass_the_check(path):
    written(path, "(float[8] x) => (float[8] y) { y = Sigmoid(x) }")
    assert arm.compile(path, torch.linspace(-17, -15, 8), FLOAT).report["sqnr_db"] > 80


def quantized(path, form="QDQ", activations="QInt8", **options):
    from onnxruntime import quantization  # After the importer has turned its telemetry off.

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    exported(source := path.with_name("float.onnx"), cnn(), torch.zeros(1, 3, 16, 16), input_names=["x"])
    x = torch.randn(8, 1, 3, 16, 16)
    samples = ({"x": each.numpy()} for each in x)
    options["activation_type"] = quantization.QuantType[activations]
    quantization.quantize_static(source, path, Samples(), quantization.QuantFormat[form], **options)
    return x


@pytest.mark.parametrize("target", [U55, "cortex-m55"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True},
        {"per_channel": True, "activations": "QUInt8"},
        {"per_channel": True, "extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False}},
    ],
)
def test_a_qdq_file_keeps_its_scales_and_needs_no_data(path, options, target):
    x, result = quantized(path, **options), arm.compile(path, None, target)
    assert result.report["delegates"] == 1 and not result.report["cpu_ops"]
    assert result.report["calibration_samples"] is None and not result.report["warnings"]
    graph = onnx.load(path).graph
    step = next(numpy_helper.to_array(each) for each in graph.initializer if each.name == graph.node[-1].input[1])
    session = arm.Session(result)
    with read(path).reference() as reference:
        steps = torch.cat([session.run(each)[0] - reference((each,), "forward")[0] for each in x]).abs() / float(step)
    assert steps.max() < 1.01 and (steps < 0.01).float().mean() > 0.9


def test_a_partly_quantized_file_asks_for_data_and_uses_it(path):
    x = quantized(path, op_types_to_quantize=["Gemm"])
    noise, unscaled = arm.compile(path, None, U55).report["warnings"][:2]
    assert "Calibrated on noise" in noise and "no scale for the input of /0/Conv" in unscaled
    assert arm.compile(path, None, U55, calibration_data=x[:6], test_data=x[6:]).report["sqnr_db"] > 25


def test_uint8_activations_cost_no_more_than_int8(path):
    def cycles(activations):
        quantized(path, activations=activations)
        return arm.compile(path, None, U55).report["cycles"]

    assert cycles("QUInt8") == cycles("QInt8")


def test_another_quantized_form_says_what_to_give(path):
    quantized(path, "QOperator")
    refused(path, "QLinearConv.*not in QDQ form")


def with_external_data(path, **fields):
    written(path, "(float[2, 40] x) => (float[2, 40] y) { y = MatMul(x, w) }", w=torch.randn(40, 40).numpy())
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="net.data")
    model = onnx.load(path, load_external_data=False)
    for each in model.graph.initializer[0].external_data:
        each.value = fields.get(each.key, each.value)
    path.write_bytes(model.SerializeToString())
    return path.with_name("net.data")


def test_external_data_is_read_from_the_models_folder(path):
    data = with_external_data(path)
    assert arm.compile(path, None, FLOAT).report["sqnr_db"] > 80
    data.write_bytes(data.read_bytes()[:-1])
    refused(path, "net.data lacks. It is truncated")
    data.unlink()
    refused(path, "net.data, which is missing")


@pytest.mark.parametrize("location", ["../net.data", "{folder}/net.data", "link.data", "linked/net.data"])
def test_external_data_elsewhere_is_refused(path, tmp_path, location):
    with_external_data(path, location=location.format(folder=tmp_path)).rename(tmp_path / "net.data")
    path.with_name("link.data").symlink_to(tmp_path / "net.data")
    path.with_name("linked").symlink_to(tmp_path)
    refused(path, "outside the model's folder")


def test_unknown_operators_are_listed_at_once(path):
    text = choice("fits", "own.Outer(x)").replace("Neg(x)", "Det(x)").replace("Size(x)", "com.vendor.Relu(x)")
    written(path, f"{text} {FUNCTION} Outer(a) => (b) {{ b = Unique(a) }}")
    refused(path, r"cannot be imported: Det, Unique, com\.vendor\.Relu\.")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu<slope = 1>(x)", "net.onnx:y: this Relu is not valid.*slope"),
        ("y = Relu(x, x)", "this Relu is not valid"),
        ("y = Relu(z)", "reads z before"),
        ("y = Cast<to = 8>(x)", "has the type string"),
        ("y = MaxPool<kernel_shape = [1], strides = [0]>(x)", "its attribute strides is out of range"),
        ("y = LayerNormalization<axis = 2147483648>(x, x)", "its attribute axis is out of range"),
        ('y = Pad<mode = "odd">(x, pads)', "no mode odd"),
        ("y = ConstantOfShape(huge)", "too large"),
        ("y = Tile(x, huge)", "too large"),
        (
            "z = Squeeze(x) size = Cast<to = 7>(z) y = Reshape(x, size)",
            "its shape must not depend on",
        ),
    ],
)
def test_a_bad_node_is_named(path, nodes, message):
    weights = {"huge": np.array([2000, 2000, 2000]), "pads": np.ones(6, np.int64)}
    refused(written(path, f"(float[1, 1, 3] x) => (float[?, ?, ?] y) {{ {nodes} }}", **weights), message)


def test_huge_declared_sizes_are_refused(path):
    refused(written(path, "(float[99999, 99999] x) => (float[?, ?] y) { y = Relu(x) }"), "1 GiB")
    model = onnx.load(written(path, "(float[1] x) => (float[?] y) { y = Add(x, w) }", w=np.float32([1])))
    for size, message in ((1 << 40, "weights may have up to"), (1 << 20, "the tensor w is damaged")):
        model.graph.initializer[0].dims[0] = size
        path.write_bytes(model.SerializeToString())
        refused(path, message)


def test_a_truncated_file_is_refused(path):
    data = exported(path, cnn(), torch.zeros(1, 3, 16, 16)).read_bytes()
    for size in (1, 2, 30, len(data) // 2, len(data) - 4, len(data) - 1):
        path.write_bytes(data[:size])
        refused(path, "truncated")


def test_a_mutated_file_is_imported_or_refused(path):
    small = nn.Sequential(nn.Conv2d(1, 1, 2, 2, 1), nn.AvgPool2d(2), nn.Upsample(scale_factor=2), nn.Softmax(1))
    makers = [
        lambda: exported(path, small, torch.zeros(1, 1, 4, 4)),
        lambda: exported(path, nn.LSTM(1, 1), torch.zeros(2, 1, 1)),
        lambda: written(path, choice("flag", "own.F(x)") + FUNCTION + "F(a) => (b) { b = Abs(a) }"),
        lambda: with_external_data(path) and path,
    ]
    seeds, pick, outcomes = [make().read_bytes() for make in makers], random.Random(0), set()
    for _ in range(3000):
        data = bytearray(pick.choice(seeds))
        for _ in range(pick.randint(1, 2)):
            data[pick.randrange(len(data))] = pick.choice([0, 1, 2, 127, 255, pick.randrange(256)])
        path.write_bytes(data)
        try:
            ImportedSource(str(path), read(path), None, ImageFormat(), None).stand_in_samples()
            outcomes.add("imported")
        except arm.InputError:
            outcomes.add("refused")
    assert outcomes == {"imported", "refused"}


def test_the_packages_are_needed_only_for_an_onnx_file(path):
    written(path, "(float[4] x) => (float[4] y) { y = Relu(x) }")
    program = f"""
import sys
sys.path[:] = {sys.path}
import arm, torch, arm.frontend.onnx.operators
arm.compile(torch.nn.ReLU(), torch.ones(4), "{FLOAT}")
assert not {{"onnx", "onnxruntime"}} & set(sys.modules)
sys.modules["onnxruntime"] = None
arm.compile("{path}", None, "{FLOAT}")
"""
    last = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "InputError" in last and "arm-aot[onnx]" in last
