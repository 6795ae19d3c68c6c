"""Several methods, their shared weights and state, and sessions."""

import copy
import json
from contextlib import contextmanager
from types import MappingProxyType

import numpy as np
import pytest
import torch
from executorch.runtime import Runtime
from torch import nn, randn

import arm
from arm import run
from arm.api.compile import build
from arm.api.request import Request, resolve_options
from arm.engines import host_library
from arm.formats.needs import needs
from arm.frontend.signature import Signature
from arm.ir.builder import Builder
from arm.ir.graph import Origin, Value
from arm.ir.program import Program
from arm.ir.sqnr import sqnr_db
from arm.testing.programs import aten, kernels_of

pytestmark = pytest.mark.filterwarnings("ignore:.*calibrat")
U55, U85, M55 = "ethos-u55-128", "ethos-u85-256", "cortex-m55"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Cache(nn.Module):
    """Of 16,384 elements."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(64, 192)
        self.register_buffer("keys", torch.zeros(1, 4, 128, 16))
        self.register_buffer("values", torch.zeros(1, 4, 128, 16))

    def forward(self, x, position):
        q, k, v = (part.view(1, 1, 4, 16).transpose(1, 2) for part in self.project(x).chunk(3, -1))
        self.keys[:, :, position] = k
        self.values[:, :, position] = v
        visible = (torch.arange(128) <= position)[None]
        return nn.functional.scaled_dot_product_attention(q, self.keys, self.values, visible)


@pytest.mark.parametrize("target", [U55, U85, M55])
def test_a_cache_stays_in_integers_and_in_place(target):
    calls = [(randn(1, 1, 64), torch.tensor([at], dtype=torch.int32)) for at in range(8)]
    result = arm.compile(Cache(), calls[0], target, calibration_data=calls, test_data=calls, io="int8")
    assert result.report["planned_bytes"] <= 40_000 and result.report["sqnr_db"] > 25
    assert kernels_of(result.pte) == ()
    assert {state.initial.dtype for state in result.job.program.states.values()} == {torch.int8}


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(128, 128)
        self.register_buffer("total", torch.zeros(1, 128))

    def write(self, x):
        self.total.copy_(self.total * 0.5 + self.layer(x))
        return self.total.sum(1)

    def read(self, x):
        return self.layer(x) + self.total

    def clear(self, x):
        self.total.mul_(x)


def memory(target, names=("write", "read")):
    model = Memory()
    data = {name: [(torch.rand(1, 1) if name == "clear" else randn(1, 128),) for _ in range(16)] for name in names}
    methods, examples = {name: getattr(model, name) for name in names}, {name: data[name][0] for name in names}
    return model, data, arm.compile(methods, examples, target, calibration_data=None if "FP" in target else data)


CALLS = [("read", 0), ("write", 1), ("read", 2), ("write", 3), ("write", 4), ("read", 0)]


@pytest.mark.parametrize(
    ("target", "engine"),
    [
        (U55, "builtin"),
        (U55, "simulator"),
        (U55, "qemu"),
        (U85, None),
        (M55, "simulator"),
        (M55, "qemu"),
        ("TOSA-1.0+FP", None),
    ],
)
def test_a_session_runs_methods_by_name_over_one_state(target, engine):
    model, data, result = memory(target)
    session = arm.Session(result, engine)
    assert session.methods == ["write", "read"] and not model.total.any()
    for _ in range(2):
        eager = copy.deepcopy(model).requires_grad_(False)
        for name, at in CALLS:
            (got,), wanted = session.run(*data[name][at], method=name), getattr(eager, name)(*data[name][at])
            assert name == "write" or sqnr_db([wanted], [got]) > 25
        session.reset()


@pytest.mark.parametrize("target", [U55, M55])
def test_methods_share_their_weights(target):
    one, two = (memory(target, names)[2] for names in (["write"], ["write", "read"]))
    assert len(two.pte) < len(one.pte) + 128 * 128 / 2


@pytest.mark.parametrize("suffix", [".pte", ".bpte"])
def test_a_file_runs_as_its_result_does(tmp_path, suffix):
    _, data, result = memory(U55)
    result.save(path := tmp_path / f"model{suffix}")
    stored, fresh = arm.Session(path), arm.Session(result)
    for name, at in CALLS:
        assert stored.run(*data[name][at], method=name)[0].equal(fresh.run(*data[name][at], method=name)[0])


def test_the_report_describes_each_method_and_arm_run_picks_one(tmp_path):
    _, data, result = memory(U55)
    methods = result.report["methods"]
    assert [each["outputs"][0]["shape"] for each in methods.values()] == [[1], [1, 128]]
    assert all(each["cycles"] and not each["cpu_ops"] for each in methods.values())
    assert json.loads(json.dumps(result.report)) == result.report
    result.save(path := tmp_path / "model.pte")
    np.save(tmp_path / "x.npy", data["read"][0][0].numpy())
    flags = [str(path), "--engine=simulator", f"--model_input={tmp_path}/x.npy", f"--outputs={tmp_path}/y.npz"]
    assert run.main([*flags, "--method=read"]) == 0
    assert np.array_equal(
        np.load(tmp_path / "y.npz")["output_0"], arm.Session(result).run(*data["read"][0], method="read")[0]
    )
    assert run.main([*flags, "--method=erase"]) == 2


def test_a_bundle_tests_each_method_in_firmware(tmp_path):
    memory(M55)[2].save(path := tmp_path / "model.bpte")
    assert run.main([str(path), "--engine=qemu"]) == 0


def test_a_method_may_only_change_the_state():
    _, data, result = memory(U55, ("write", "read", "clear"))
    session, (x,) = arm.Session(result, "qemu"), data["read"][0]
    (before,) = session.run(x, method="read")
    session.run(x, method="write")
    assert not session.run(x, method="read")[0].equal(before)
    assert session.run(torch.zeros(1, 1), method="clear") == ()
    assert session.run(x, method="read")[0].equal(before)


class Meter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 16), nn.Linear(64, 8)
        self.register_buffer("window", torch.zeros(4, 16))

    def push(self, frame):
        features = nn.functional.dropout(self.embed(frame).tanh(), training=self.training)
        self.window.copy_(torch.cat([self.window[1:], features]))

    def score(self):
        return self.head(self.window.view(1, 64))


@pytest.mark.parametrize("scores", [{}, {"score": [()] * 3}], ids=["none", "few"])
def test_a_method_that_only_reads_is_calibrated_and_checked_on_every_state(scores):
    model, frames = Meter(), randn(32, 1, 8)
    methods, examples = {"score": model.score, "push": model.push}, {"score": (), "push": frames[0]}
    result = arm.compile(methods, examples, calibration_data={"push": frames} | scores, test_data={"push": frames})
    assert model.training and result.report["checked_samples"] == 64
    session, eager = arm.Session(result), model.eval().requires_grad_(False)
    for frame in frames[:4]:
        session.run(frame, method="push")
        eager.push(frame)
    assert sqnr_db([eager.score()], session.run(method="score")) > 30
    assert all("methods_test.py:" in each["source"] for each in result.report["layers"] if each["index"] is not None)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        self.register_buffer("memory", torch.zeros(1, 8))
        self.register_buffer("last", torch.zeros(1, 8))

    def encode(self, x):
        self.memory.copy_(self.encoder(x))

    def decode(self, token):
        self.last.copy_(token)
        return self.decoder(self.memory * token)


@pytest.mark.parametrize("names", [("encode", "decode"), ("decode", "encode")])
def test_a_state_is_written_before_it_is_read_in_calibration(names):
    model, inputs = Translator().requires_grad_(False), {"encode": randn(1, 8), "decode": randn(1, 8)}
    session = arm.Session(arm.compile({name: getattr(model, name) for name in names}, inputs))
    session.run(inputs["encode"], method="encode")
    model.encode(inputs["encode"])
    assert sqnr_db([model.decode(inputs["decode"])], session.run(inputs["decode"])) > 30


class Stepped(nn.Module):
    def __init__(self, step, fill=0.0):
        super().__init__()
        self.step, self.layer = step, nn.Linear(8, 8)
        self.register_buffer("a", torch.full((1, 8), fill))
        self.register_buffer("b", torch.zeros(1, 8))

    def forward(self, x):
        return self.step(self, x)


def kept_scores(model, x):
    model.a.copy_(torch.cat([model.a[:, 1:], x[:, :1]], 1))
    return model.a.softmax(-1)


def kept_mask(model, x):
    model.a.copy_(torch.cat([model.a[:, 1:], torch.zeros(1, 1)], 1))
    return (model.layer(x) + model.a).softmax(-1)


def mask_of_the_call_before(model, x):
    y = (model.layer(x) + model.a).softmax(-1)
    model.a.copy_(torch.cat([torch.zeros(1, 2), model.a[:, 1:-1]], 1))
    return y


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min, -torch.inf])
@pytest.mark.parametrize("step", [kept_scores, kept_mask, mask_of_the_call_before])
def test_a_mask_in_a_state_does_not_ruin_its_scale(step, fill):
    model, data = Stepped(step, fill), randn(24, 1, 8)
    model.a[0, 0] = 0
    assert arm.compile(model, data[0], calibration_data=data, test_data=data).report["sqnr_db"] > 35


def test_a_state_that_is_copied_into_another_gives_it_its_range():
    def delay(model, x):
        model.b.copy_(model.a)
        model.a.copy_(model.layer(x))
        return model.b.clone()

    model, x = Stepped(delay).requires_grad_(False), randn(1, 8)
    session = arm.Session(arm.compile(model, x))
    session.run(x)
    assert sqnr_db([model.layer(x)], session.run(x)) > 35


def test_the_report_says_when_only_some_methods_have_test_data():
    model, x = Memory(), randn(3, 1, 128)
    methods, examples = {"write": model.write, "read": model.read}, {"write": x[0], "read": x[0]}
    assert arm.compile(methods, examples, test_data={"write": x}).report["checked_on"] == "test and calibration"


def test_modules_share_a_buffer_that_is_one_tensor():
    class Writer(nn.Module):
        def __init__(self, shared):
            super().__init__()
            self.register_buffer("last", shared)

        def forward(self, x):
            self.last.copy_(x)
            return -x

    class Reader(nn.Module):
        def __init__(self, shared):
            super().__init__()
            self.register_buffer("seen", shared)

        def forward(self, x):
            return x + self.seen

    shared, x = torch.zeros(4), torch.arange(4.0)
    session = arm.Session(arm.compile({"a": Writer(shared), "b": Reader(shared)}, {"a": x, "b": x}, "TOSA-1.0+FP"))
    session.run(x, method="a")
    assert session.run(x, method="b")[0].equal(2 * x)


def test_the_stock_runtime_runs_each_method():
    model, x = nn.Linear(128, 128), {"one": (randn(1, 128),), "four": (randn(4, 128),)}
    result = arm.compile(dict.fromkeys(x, model), x, U55)
    host_library.register_with_executorch(needs(result.pte).npu_config)
    program = Runtime.get().load_program(result.pte)
    for name, inputs in x.items():
        assert program.load_method(name).execute(inputs)[0].equal(arm.Session(result).run(*inputs, method=name)[0])


def test_with_integer_io_a_session_takes_either_kind():
    result = arm.compile(nn.Linear(8, 4), x := randn(1, 8), io="int8")
    (given,), (made,), session = result.report["inputs"], result.report["outputs"], arm.Session(result)
    (integers,) = session.run((x / given["scale"] + given["zero_point"]).round().char())
    assert integers.dtype == torch.int8
    torch.testing.assert_close(session.run(x)[0], (integers.float() - made["zero_point"]) * made["scale"])


def test_wrong_calls_say_what_is_wrong():
    _, data, result = memory(U55)
    session = arm.Session(result)
    with pytest.raises(arm.InputError, match="no method named forward, only: write, read"):
        session.run(*data["read"][0], method="forward")
    with pytest.raises(arm.InputError, match="takes 1 tensors, and was given 0"):
        session.run(method="read")
    with pytest.raises(arm.InputError, match=r"\[1, 128\]"):
        session.run(randn(3, 5), method="read")
    with pytest.raises(arm.InputError, match="Unknown engine"):
        arm.Session(result, "board")
    with pytest.raises(arm.InputError, match="or a Result, not bytes"):
        arm.Session(result.pte)
    for methods in ({}, {1: nn.ReLU()}):
        with pytest.raises(arm.InputError, match="by their names"):
            arm.compile(methods, {})
    with pytest.raises(arm.InputError, match="nothing for the method read"):
        arm.compile({"write": nn.ReLU(), "read": nn.ReLU()}, {"write": randn(2)})


class Imported:
    """A source that is no PyTorch model: tanh(x) + x."""

    name, signatures = "imported", {"forward": Signature(("x",), (torch.linspace(-2, 2, 64),))}
    scales = MappingProxyType({})

    def trace(self, keep, warn):
        b, x = Builder(None), Value((64,), torch.float32)
        b.origin = Origin("Tanh", index=0)
        y = b.call(aten.tanh.default, [x], Value(x.shape, x.dtype), "")
        b.origin = Origin("Add", index=1)
        return Program.of(b.graph([x], [b.call(aten.add.Tensor, [y, x], Value(x.shape, x.dtype), "")]))

    @contextmanager
    def reference(self):
        yield lambda inputs, method: [inputs[0].tanh() + inputs[0]]

    def stand_in_samples(self):
        return None

    def task(self, calibration, test, progress):
        return None

    def check_weights(self):
        pass


def test_any_source_gets_the_rules_and_the_check():
    report = build(Imported(), Request(resolve_options(U55))).report
    assert (report["delegated_ops"], report["delegate_checks"][0]["ran"]) == (2, "command stream")
    assert report["sqnr_db"] > 35
