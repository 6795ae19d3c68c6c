"""What a user meets with a .tflite file: its inputs and methods, its data, and what is said of a bad one."""

import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

import arm
import arm.aot_compiler
import arm.run
from arm.api.request import Request, resolve_options
from arm.api.sources import opened
from arm.base.errors import CheckError, InputError
from arm.testing.tflite_cases import CASES, conv, first_values, handle
from arm.testing.tflite_files import Lite, Net, packed

INT8 = ("int8", 0.05, -7)
pytestmark = pytest.mark.filterwarnings("ignore:Calibrated on")


def small(grid=INT8, shape=(1, 8, 8, 3), **settings):
    net = Net(grid)
    return net.gives(conv(net, conv(net, net.input(*shape, **settings), (4, 3, 3, 3), 2), (4, 1, 1, 4)))


def integers(*shape):
    return torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(1), dtype=torch.int8)


@pytest.mark.parametrize("target", ["ethos-u55-128", "cortex-m55"])
def test_an_int8_file_gives_an_int8_program_with_its_scales(target, tmp_path):
    result = arm.compile(path := small().save(tmp_path), None, target)
    result.save(tmp_path / "net.pte")
    assert [node.op for node in result.job.program.default.graph.nodes] == ["delegate"]
    inside = [node.op for node in result.compiled.program.delegates()[0].graph.nodes]
    assert "transpose" not in inside and "pad" not in inside
    (given,) = result.job.program.default.inputs
    assert (given.shape, given.dtype, given.dim_order) == ((1, 8, 8, 3), torch.int8, None)
    assert (given.quant.scale, given.quant.zero_point) == (np.float32(0.05), -7)
    assert not result.report["warnings"] and result.report["calibration_samples"] is None
    assert {"net.tflite:t0_3", "net.tflite:t0_6"} <= {layer["source"] for layer in result.report["layers"]}
    session, x = arm.Session(tmp_path / "net.pte", "simulator"), integers(1, 8, 8, 3)
    (expected,) = map(torch.from_numpy, Lite(path.read_bytes())(x))
    assert torch.equal(session.run(x)[0], expected)
    torch.testing.assert_close(session.run((x.float() + 7) * 0.05)[0], (expected.float() + 7) * 0.1)


def test_data_for_integer_inputs_may_be_integers_floats_or_images(tmp_path):
    path, x = small().save(tmp_path), integers(1, 8, 8, 3)
    Image.fromarray((x[0].int() + 128).byte().numpy()).save(picture := tmp_path / "x.png")
    real = arm.ImageFormat(mean=(121 / 255,), std=(20 / 255,))
    for data, images in ((x, None), ((x.float() + 7) * 0.05, None), (picture, None), (picture, real)):
        result = arm.compile(path, data, test_data=data, images=images)
        assert torch.equal(result.source.signatures["forward"].examples[0], x)
        assert torch.equal(next(iter(result.samples["forward"]))[0], x)


def test_a_result_gives_floats_for_floats_unless_they_are_in_other_units(tmp_path):
    result, x = arm.compile(small().save(tmp_path)), torch.randn(1, 8, 8, 3)
    assert torch.equal(result.run(x)[0], arm.Session(result).run(x)[0]) and result.run(x)[0].is_floating_point()
    with pytest.raises(InputError, match="far beyond the input's range"):
        arm.compile(tmp_path / "net.tflite", test_data=torch.rand(1, 8, 8, 3) * 255)


def outputs_of(folder, *arguments):
    assert arm.run.main([*map(str, arguments), "--engine=simulator", f"--outputs={folder}/out.npz"]) == 0
    return np.load(folder / "out.npz")["output_0"]


def test_an_image_is_the_same_for_the_file_and_for_its_program(tmp_path):
    arm.compile(path := small().save(tmp_path)).save(program := tmp_path / "net.pte")
    Image.fromarray((integers(8, 8, 3).int() + 128).byte().numpy()).save(picture := tmp_path / "x.png")
    found = []
    for flags in (["--model_input", picture], ["--model_input", picture, "--image_std=1"]):
        found.append(outputs_of(tmp_path, program, *flags))
        direct = outputs_of(tmp_path, "-m", path, "-d", "-o", tmp_path / "again.pte", *flags)
        assert np.array_equal(direct, found[-1])
    assert not np.array_equal(*found)


def test_the_commands_take_a_file_with_several_signatures(tmp_path):
    first = Net()
    second = first.subgraph()
    first.gives(first.op("RELU", first.input(1, 8)), "1st")
    second.gives(second.op("NEG", second.input(1, 8)), "second")
    np.save(data := tmp_path / "x.npy", x := np.linspace(-3, 3, 8, dtype=np.float32)[None])
    flags = "-m", first.save(tmp_path), "-q", "-d", "--calibration_data", data
    given = "--method=second", "--model_input", data, "-o", tmp_path / "net.pte"
    assert np.allclose(outputs_of(tmp_path, *flags, *given), -x, atol=0.05)
    assert arm.aot_compiler.main([*map(str, flags), "--bundleio", f"-o={tmp_path}/a.bpte", f"-i={tmp_path}/i"]) == 0


def test_a_float_step_before_the_scales_needs_calibration(tmp_path):
    net = Net()
    rounded = net.op("QUANTIZE", net.op("TANH", net.input(1, 64)), out={"dtype": "int8", "scale": 1 / 127, "zero": 0})
    with pytest.warns(UserWarning, match="Calibrated on noise"):
        arm.compile(net.gives(rounded).save(tmp_path))


def test_an_input_that_is_an_output_too_keeps_its_scale(tmp_path):
    x = (net := Net(INT8)).input(1, 8)
    assert arm.compile(net.gives([net.op("RELU", x), x]).save(tmp_path)).report["output_sqnr_db"][1] == 99


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_uint8_about_128(target, tmp_path):
    assert arm.compile(small(("uint8", 0.05, 128)).save(tmp_path), None, target).report["sqnr_db"] > 40


def test_a_float_file_without_data_says_that_it_was_calibrated_on_noise(tmp_path):
    with pytest.warns(UserWarning, match="Calibrated on noise"):
        arm.compile(path := small(None).save(tmp_path))
    assert not arm.compile(path, calibration_data=torch.randn(16, 8, 8, 3)).report["warnings"]


@pytest.mark.parametrize("target", ["ethos-u55-128", "TOSA-1.0+FP"])
def test_int8_weights_with_float_activations_keep_their_integers(target, tmp_path):
    net = Net()
    weights = net.weights(8, 64, axis=0, dtype="int8", size=1)
    stored = net.model.buffers[-1].data.view(np.int8).reshape(8, 64)
    net.gives(net.op("FULLY_CONNECTED", net.input(1, 64), weights, None, options="FullyConnected"))
    result = arm.compile(net.save(tmp_path), None, target)
    assert result.report["sqnr_db"] > (30 if result.options.quantize else 90)
    if result.options.quantize:
        (layer,) = (node for node in result.compiled.quantized.program.union().nodes if node.op == "conv2d")
        assert np.array_equal(layer.inputs[1].data.reshape(8, 64), stored)


def test_uint8_weights_stay_as_they_are_in_each_channel_that_fits_int8(tmp_path):
    net = Net(("uint8", 0.05, 121))
    stored = net.random.integers(40, 200, (8, 16)).astype(np.uint8)
    stored[0, 0] = 0
    weights = net.constant(stored, scale=0.001, zero=160)
    net.gives(net.op("FULLY_CONNECTED", net.input(1, 16), weights, net.bias(8, weights), options="FullyConnected"))
    result = arm.compile(net.save(tmp_path))
    (layer,) = (node for node in result.compiled.quantized.program.union().nodes if node.op == "conv2d")
    assert np.array_equal(layer.inputs[1].data.reshape(8, 16)[1:], stored[1:].astype(int) - 160)
    assert result.report["sqnr_db"] > 40


def test_int4_weights(tmp_path):
    net, values = Net(INT8), np.arange(64, dtype=np.uint8) * 37
    weights = net.constant(values, shape=(8, 16), dtype="int4", scale=0.02)
    net.gives(net.op("FULLY_CONNECTED", net.input(1, 16), weights, net.bias(8, weights), options="FullyConnected"))
    assert arm.compile(net.save(tmp_path)).report["sqnr_db"] > 60


def test_dynamic_sizes(tmp_path):
    path = small(None, (1, 1, 1, 3), shapeSignature=[-1, -1, -1, 3]).save(tmp_path)
    with pytest.raises(InputError, match=r"dynamic shape \[\?, \?, \?, 3\].*--model_input"):
        arm.compile(path)
    assert arm.compile(path, torch.randn(2, 6, 10, 3)).run(torch.zeros(2, 6, 10, 3))[0].shape == (2, 3, 5, 4)
    assert arm.compile(small(shapeSignature=[-1, 8, 8, 3]).save(tmp_path)).report["sqnr_db"] == 99


def test_signatures_are_methods_that_share_their_variables(tmp_path):
    add = Net(INT8)
    show = add.subgraph()
    first_values(add, total=lambda n: n.constant(np.full((1, 8), 3, np.int8), scale=0.05, zero=-7))
    total = add.op("ADD", add.op("READ_VARIABLE", handle(add, "total")), add.input(1, 8), options="Add")
    add.graph.tensors[total].shape = [1, 8]
    add.op("ASSIGN_VARIABLE", handle(add, "total"), total, count=0)
    add.gives(total, "add")
    held = show.op("READ_VARIABLE", handle(show, "total"))
    show.gives(show.op("SUB", held, show.input(1, 8), options="Sub"), "show-less")
    result = arm.compile(add.save(tmp_path))
    assert result.source.signatures["add"].names == ("x0",) and result.report["sqnr_db"] == 99
    session, x = arm.Session(result, "simulator"), torch.arange(8, dtype=torch.int8)[None]
    assert session.methods == ["add", "show_less"]
    for _ in range(2):
        session.run(x, method="add")
    assert torch.equal(session.run(x, method="show_less")[0], 3 + x + 7)


def test_the_command(tmp_path):
    def run(*arguments):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=env)

    flags = "-m", str(small().save(tmp_path)), "-t", "ethos-u55-128", "-d", "-o", str(tmp_path / "net.pte")
    main = "from arm.aot_compiler import command; command()"
    assert (done := run("-c", main, *flags)).returncode == 0, done.stderr
    assert arm.Session(tmp_path / "net.pte").engine and "warning" not in done.stderr.lower()
    done = run("-c", f"import sys; sys.modules['ai_edge_litert'] = None; {main}", *flags)
    assert done.returncode == 2 and "arm-aot[tflite]" in done.stderr
    light = "import sys, arm.api.compile, arm.frontend.tflite.operators; assert 'ai_edge_litert' not in sys.modules"
    assert run("-c", light).returncode == 0


def with_operators(*kinds):
    net = Net()
    x = net.input(4)
    return packed(net.gives([net.op(kind, x) for kind in kinds]).model)


def changed(change, net=None):
    change(net := net or small())
    return packed(net.model)


def one(kind, *constants, **settings):
    net = Net()
    return packed(net.gives(net.op(kind, net.input(1, 4, 4, 2), *constants, **settings)).model)


def calls_itself():
    net = Net()
    return packed(net.gives(net.op("IF", np.array([True]), net.input(4), options="If")).model)


def varying_shape():
    net = Net()
    return packed(net.gives(net.op("RESHAPE", net.input(1), net.input(2, dtype="int32"))).model)


BAD = {
    "not a TFLite model": b"PK\3\4" * 20,
    "cut short or damaged": packed(small().model)[:-300],
    "imported: FlexErf, MyLayer, UNIQUE. ": with_operators("MyLayer", "ABS", "UNIQUE", "FlexErf", "MyLayer"),
    "Vela has already compiled it": with_operators("ethos-u"),
    "refers to tensor 99": changed(lambda n: n.graph.operators[0].inputs.append(99)),
    "refers to tensor -2": changed(lambda n: n.graph.outputs.append(-2)),
    "refers to buffer 70": changed(lambda n: setattr(n.graph.tensors[1], "buffer", 70)),
    "refers to operator code 9": changed(lambda n: setattr(n.graph.operators[0], "opcodeIndex", 9)),
    "the limit is 134,217,728": changed(lambda n: setattr(n.graph.tensors[0], "shape", [1 << 30] * 4)),
    "and 108 elements": changed(lambda n: setattr(n.graph.tensors[1], "shape", [1 << 20] * 4)),
    "a scale or a zero point": changed(lambda n: setattr(n.graph.tensors[0].quantization, "scale", [float("nan")])),
    "has the type STRING": changed(lambda n: setattr(n.graph.tensors[0], "type", schema.TensorType.STRING)),
    "nothing has written the tensor t0_3": changed(lambda n: n.graph.operators.reverse()),
    "t0_1: this TILE cannot be imported: a tensor has the shape": one("TILE", [1, 9999, 9999, 9999]),
    "t0_1: this PAD cannot be imported: a tensor has the shape": one("PAD", [[0, 1 << 20]] * 4),
    "t0_1: this GATHER cannot be imported": one("GATHER", [7], options="Gather", axis=1),
    "call each other without end": calls_itself(),
    "its input 1 must not depend on the model's input": varying_shape(),
    "LiteRT cannot run it": changed(lambda n: setattr(n.model.operatorCodes[0], "version", 99)),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_its_cause(cause, tmp_path):
    (path := tmp_path / "net.tflite").write_bytes(BAD[cause])
    with pytest.raises(InputError, match=r"net\.tflite") as error:
        arm.compile(path)
    assert cause in str(error.value)


def test_a_file_that_crashes_litert_does_not_crash_the_compiler(tmp_path):
    net = Net(("int16", 2**-12, 0))  # Its adder for scales that are powers of two aborts on a broadcast.
    net.gives(net.op("ADD", net.input(2, 4, 8), net.input(4, 1), options="Add", fusedActivationFunction=1))
    with pytest.raises(InputError, match=r"LiteRT cannot run it \(it crashed"):
        arm.compile(net.save(tmp_path))


def mutated(content, chance):
    data = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 6])):
        word = chance.choice([0, 1, 2, 3, 5, -1, 127, 1 << 20, (1 << 31) - 1]).to_bytes(4, "little", signed=True)
        at = chance.randrange(8, len(data) - 4)
        new = word if chance.random() < 0.5 else bytes([data[at] ^ 1 << chance.randrange(8)])
        at -= at % len(new)
        data[at : at + len(new)] = new
    return data


def fuzz(seed, path, compiles):
    """Whether the file was taken."""
    chance = random.Random(seed)
    build, types = CASES[chance.choice(sorted(CASES))]
    net = Net(INT8 if "int8" in types and (chance.random() < 0.5 or "float32" not in types) else None)
    path.write_bytes(mutated(packed(net.gives(build(net)).model), chance))
    try:
        if compiles:
            arm.compile(path, None, "cortex-m55")
        else:
            with opened(path, None, Request(resolve_options("cortex-m55"))):
                pass
    except (InputError, CheckError):
        return False
    return True


@pytest.mark.filterwarnings("ignore")
def test_seeded_mutations_are_taken_or_refused_quickly(tmp_path):
    taken = 0
    for seed in range(600):
        start = time.process_time()
        taken += fuzz(seed, tmp_path / "net.tflite", compiles=seed % 4 == 0)
        assert time.process_time() - start < 20, seed
    assert 60 < taken < 540
