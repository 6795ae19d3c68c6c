"""A long recurrent layer is a loop: its flash does not grow with its steps, and it is right on every runtime."""

import copy
import statistics
import warnings
from dataclasses import replace

import pytest
import torch
from executorch.runtime import Runtime
from torch import nn
from torch.utils._pytree import tree_leaves

import arm
from arm.base.target import TARGETS
from arm.engines import host_library
from arm.engines.qemu import Board
from arm.formats.needs import needs
from arm.ir.loops import loops_of
from arm.ir.sqnr import sqnr_db

U55, U85, M55 = "ethos-u55-128", "ethos-u85-256", "cortex-m55"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Then(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x)[0])


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8)
        self.register_buffer("h", torch.zeros(1, 1, 8))
        self.register_buffer("c", torch.zeros(1, 1, 8))

    def forward(self, x):
        y, (h, c) = self.lstm(x, (self.h, self.c))
        self.h.copy_(h)
        self.c.copy_(c)
        return y


def sequence(*shape):
    return lambda: (torch.randn(shape),)


def with_states():
    """Large inputs, or else an untrained layer's last state would hardly vary, and int8 would rightly be refused."""
    return 3 * torch.randn(11, 2, 4), (torch.randn(2, 2, 3).tanh(), torch.randn(2, 2, 6))


def compiled(model, make, target, **options):
    data = [tuple(tree_leaves(make())) for _ in range(12)] if options.get("quantize", True) else None
    return arm.compile(copy.deepcopy(model), make(), target, calibration_data=data, **options)


def least_db(model, result, inputs):
    pairs = zip(tree_leaves(model(*inputs)), result.run(*tree_leaves(inputs)), strict=True)
    return min(sqnr_db([wanted], [got]) for wanted, got in pairs)


def loop_ends(result):
    return [end for _, end in loops_of(result.compiled.program.union())]


def on_the_stock_runtime(result, inputs):
    host_library.register_with_executorch(needs(result.pte).npu_config)
    method = Runtime.get().load_program(result.pte).load_method("forward")
    return [[y.clone() for y in method.execute(inputs)] for _ in range(2)]


# Each model, what makes its inputs, and how many loops it has.
LAYERS = {
    "lstm": (lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True), sequence(2, 10, 4), 4),
    "projection": (lambda: nn.LSTM(4, 6, 2, proj_size=3), with_states, 2),
    "gru": (lambda: Then(nn.GRU(4, 6, batch_first=True), lambda y: y[:, -1]), sequence(3, 13, 4), 1),
    "rnn": (lambda: nn.RNN(4, 6, nonlinearity="relu", bias=False, bidirectional=True), sequence(9, 4), 2),
}
BUILDS = [(U55, "a8w8", 20), (U85, "a16w8", 38), (M55, "a16w8", 38), (M55, "float", 90)]


@pytest.mark.parametrize(("target", "precision", "floor"), BUILDS)
@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_is_right_in_firmware(name, target, precision, floor):
    build, make, loops = LAYERS[name]
    options = {"quantize": False} if precision == "float" else {"precision": precision}
    result, inputs = compiled(model := build(), make, target, **options), make()
    assert len(loop_ends(result)) == loops
    assert least_db(model, result, inputs) > floor
    flat = tree_leaves(inputs)
    if precision == "float":
        torch.testing.assert_close(on_the_stock_runtime(result, flat), [result.run(*flat)] * 2)
    exactly = {} if precision == "float" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(result.run(*flat, engine="qemu"), result.run(*flat), **exactly)


@pytest.mark.parametrize("target", [U55, M55])
def test_the_stock_runtime_runs_a_loop_around_a_delegate(target):
    x = torch.randn(12, 1, 4)
    result = arm.compile(nn.GRU(4, 6, bidirectional=True), (x,), target, direct_drive=target == U55, io="int8")
    inputs = result.encode("forward", [x])
    wanted = result.example_call("forward").outputs
    torch.testing.assert_close(on_the_stock_runtime(result, inputs), [wanted] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"quantize": False}, {"delegate": False}], ids=str)
def test_flash_does_not_grow_with_the_steps(options):
    model = nn.LSTM(8, 32)
    short, long = (arm.compile(model, (torch.randn(n, 1, 8),), U55, verify=False, **options) for n in (20, 600))
    assert long.report["flash_bytes"] < 1.1 * short.report["flash_bytes"] < 32_000


def test_cycles_and_accuracy_are_those_of_the_unrolled_layer(monkeypatch):
    model, make = nn.LSTM(8, 32), sequence(16, 1, 8)
    looped = compiled(model, make, U55)
    monkeypatch.setitem(TARGETS, U55, replace(TARGETS[U55], max_unrolled_steps=16))
    unrolled, inputs = compiled(model, make, U55), make()
    assert loop_ends(looped) and not loop_ends(unrolled)
    assert looped.report["cycles"] == pytest.approx(unrolled.report["cycles"], rel=0.1)
    assert sum(layer["cycles"] or 0 for layer in looped.report["layers"]) > 0.9 * looped.report["cycles"]
    assert least_db(model, looped, inputs) > least_db(model, unrolled, inputs) - 1


def test_the_profile_adds_up_the_trips():
    x = torch.randn(30, 1, 4)
    board = Board(arm.compile(nn.RNN(4, 6), (x,), M55).job)
    board.run([x], "forward")
    profile = board.profile([x], "forward")
    assert len(profile) < 30
    assert sum(count for _, count in profile) == pytest.approx(board.instructions, rel=0.25)


@pytest.mark.parametrize("quantize", [True, False])
@pytest.mark.parametrize(
    ("function", "collects"),
    [(lambda y: y[:, -1], False), (lambda y: y[:, -1:], False), (lambda y: y[:, 0], True), (lambda y: y[-1], True)],
    ids=["last", "last slice", "first", "last of the batch"],
)
def test_only_a_sequence_that_is_read_is_collected(function, collects, quantize):
    model, x = Then(nn.GRU(2, 16, batch_first=True), function), torch.randn(2, 20, 2)
    result = arm.compile(model, (x,), M55, quantize=quantize)
    (end,) = loop_ends(result)
    assert len(end.outputs) == 1 + collects
    assert least_db(model, result, (x,)) > 25


def test_the_report_counts_the_sequences_while_the_loop_runs():
    report = arm.compile(nn.RNN(16, 16), (torch.randn(200, 1, 16),), M55, io="int8").report
    sizes = [moment["bytes"] for moment in report["memory"]["timeline"]]
    assert 2 * 200 * 16 <= statistics.median(sizes) <= report["ram_bytes"]  # Most moments are in the loop.


@pytest.mark.parametrize("target", [U55, M55])
def test_state_is_kept_between_calls(target):
    model, make = Streaming(), sequence(10, 1, 4)
    result = compiled(model, make, target)
    calls = [make() for _ in range(4)]
    on_host, in_firmware = (arm.Session(result, engine) for engine in ("builtin", "qemu"))
    got = [on_host.run(*inputs)[0] for inputs in calls]
    assert sqnr_db([model(*inputs)[0] for inputs in calls], [y[0] for y in got]) > 25  # A first step shows the state.
    torch.testing.assert_close([in_firmware.run(*inputs)[0] for inputs in calls], got, rtol=0, atol=0)


def test_the_weights_of_a_layer_with_state_in_buffers_are_not_taken_for_lost_state():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = compiled(Streaming(), sequence(2, 1, 4), U55)
    assert not [text for text in (*result.report["warnings"], *map(str, caught)) if "attribute" in text]


def test_export_gives_the_layer_itself_without_going_through_its_steps(monkeypatch):
    x, steps = torch.randn(2, 50, 4), []
    cell = torch._decomp.decompositions.lstm_cell
    monkeypatch.setattr(torch._decomp.decompositions, "lstm_cell", lambda *a, **k: steps.append(1) or cell(*a, **k))
    model = nn.LSTM(4, 6, batch_first=True, bidirectional=True, proj_size=3)
    exported = arm.compile(model, (x,), M55, quantize=False).exported
    assert 0 < len(steps) < 50
    (node,) = exported.graph.find_nodes(op="call_function", target=torch.ops.aten.lstm.input)
    assert [y.shape for y in node.meta["val"]] == [y.shape for y in tree_leaves(model(x))]


@pytest.mark.parametrize(
    ("model", "shape"),
    [(nn.LSTM(8, 32, batch_first=True), (1, 16000, 8)), (nn.GRU(1, 2, 2, bidirectional=True), (4000, 1, 1))],
)
def test_too_many_steps_are_refused(model, shape):
    with pytest.raises(arm.InputError, match=r"16,000 steps in one call, over the limit of 10,000\. Give each call"):
        arm.compile(model, (torch.zeros(shape),))


def test_a_long_python_loop_over_cells_is_refused():
    class Cells(nn.LSTMCell):
        def forward(self, x):
            state = None
            for step in x:
                state = super().forward(step, state)
            return state

    with pytest.raises(arm.InputError, match=r"export unrolls a Python loop\. Give the whole sequence to an nn\.LSTM"):
        arm.compile(Cells(2, 2), (torch.zeros(2000, 1, 2),))
