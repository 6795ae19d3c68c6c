"""What export would change in a model's meaning is kept, or refused with its cause."""

import copy
import types
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from arm.base.errors import InputError
from arm.compiler.lowering.rules import keeps
from arm.frontend.models import as_methods, as_model
from arm.frontend.torch_source import TorchSource
from arm.ir.interpreter import Executor

CALLS = torch.randn(14, 1, 4, generator=torch.Generator().manual_seed(0))
ticks = 0


@dataclass
class Buffer:
    value: torch.Tensor | None

    def __str__(self):
        return str(self.value)


class Holder(nn.Module):
    def __init__(self, held, step):
        super().__init__()
        self.step = step
        if isinstance(held, Buffer):
            self.register_buffer("held", held.value)
        else:
            self.held = held

    def forward(self, x):
        return self.step(self, x)


def traced(model, *inputs, warn=pytest.fail):
    source = TorchSource({"forward": as_model("net", model, inputs or torch.zeros(1, 4))})
    return source, source.trace(keeps(quantized=False), warn)


def average(self, x):
    self.held = 0.5 * self.held + x
    return self.held


def delay(self, x):
    y, self.held = self.held, x
    return y


def add_in_place(self, x):
    self.held += x
    return self.held * 2


def window(self, x):
    self.held.append(x)
    return sum(self.held)


def recur(self, x):
    y, self.state = self.held(x, getattr(self, "state", None))
    return y


def start_with_zeros(self, x):
    if self.held is None:
        self.held = torch.zeros_like(x)
    return average(self, x)


def in_a_dict(self, x):
    self.held["sum"] = self.held["sum"] + x
    return self.held["sum"]


def count_calls(self, x):
    self.held += 1
    return x * 2


def count_in_a_dict(self, x):
    self.held["calls"] = self.held.get("calls", 0) + 1
    return x * 2


def replace_data(self, x):
    self.held.data = 0.5 * self.held.data + x
    return self.held * 2


def write_to_data(self, x):
    self.held.data.mul_(0.5).add_(x)
    return self.held * 2


def limit_the_weights(self, x):
    self.held.weight.data = torch.renorm(self.held.weight.data, 2, 0, 0.25)
    return self.held(x)


def register_a_table(self, x):
    if self.held is None or len(self.held) < x.shape[1]:
        self.register_buffer("held", torch.arange(x.shape[1]))
    return x + self.held


def keep_for_plotting(self, x):
    self.held.append(x)
    self.last = x.tanh()
    return x * 2


def cache_a_table(self, x):
    if self.held < x.shape[1]:
        self.held, self.table = x.shape[1], torch.arange(x.shape[1])
    return x + self.table


@pytest.mark.parametrize(
    ("held", "step", "states"),
    [
        (torch.ones(1, 4), average, 1),
        (torch.zeros(1, 4), delay, 1),
        (torch.ones(1, 4), add_in_place, 1),
        (deque(torch.zeros(3, 1, 4), maxlen=3), window, 3),
        (nn.LSTM(4, 4), recur, 2),
        (None, start_with_zeros, 1),
        ({"sum": torch.ones(1, 4)}, in_a_dict, 1),
        (Buffer(None), start_with_zeros, 1),
        (Buffer(torch.zeros(())), average, 1),
        (Buffer(torch.ones(1, 4)), replace_data, 1),
        (Buffer(torch.ones(1, 4)), write_to_data, 1),
        (torch.ones(1, 4), replace_data, 1),
        (Buffer(None), register_a_table, 0),
        (Buffer(torch.arange(2)), register_a_table, 0),
        (nn.Linear(4, 4), limit_the_weights, 0),
        ({}, count_in_a_dict, 0),
        (0, count_calls, 0),
        ([], keep_for_plotting, 0),
        (0, cache_a_table, 0),
        (nn.utils.spectral_norm(nn.Linear(4, 4)), lambda self, x: self.held(x), 0),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_attributes_keep_their_meaning_from_call_to_call(held, step, states):
    model = nn.Sequential(Holder(copy.deepcopy(held), step)).eval()
    source, program = traced(model)
    executor = Executor(program)
    with source.reference() as reference:
        checked = [reference((x,), "forward")[0] for x in CALLS]
    assert len(program.states) == states and not list(model.buffers(recurse=False))
    with torch.no_grad():
        for x, expected in zip(CALLS, checked):
            torch.testing.assert_close(model(x.clone()), expected)
            torch.testing.assert_close(executor.run([x])[0], expected)


def late(self, x):
    self.held += 1
    return x if self.held < 100_000 else -x


def first_call(self, x):
    y, self.held = x if self.held else -x, False
    return y


def background(self, x):
    self.held = x if self.held is None else self.held
    return x - self.held


def grow(self, x):
    self.held = torch.cat([self.held, x])
    return self.held.sum(0)


def in_an_object(self, x):
    self.held.calls += 1
    return x / self.held.calls


def in_numpy(self, x):
    self.held[0] += 1
    return x * float(self.held[0])


@pytest.mark.parametrize(
    ("held", "step"),
    [
        (0, late),
        (True, first_call),
        (None, background),
        ([], window),
        (Buffer(torch.zeros(1, 4)), grow),
        (types.SimpleNamespace(calls=0), in_an_object),
        (np.zeros(1), in_numpy),
    ],
)
def test_state_that_no_tensor_can_hold_is_refused_by_name(held, step):
    model = nn.Sequential(Holder(copy.deepcopy(held), step))
    with pytest.raises(InputError, match=r"changes self\.0\.held .* state .* register_buffer"):
        traced(model)
    assert str(model[0].held) == str(held)


def test_state_in_a_global_is_refused():
    class Ticking(nn.Module):
        def forward(self, x):
            global ticks
            ticks += 1
            return x * (ticks % 2)

    with pytest.raises(InputError, match="changes the global ticks"):
        traced(Ticking())
    assert ticks == 0


def test_state_in_a_class_or_a_closure_is_refused():
    calls = 0

    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return x * (self.calls > 100)

    def step(_, x):
        nonlocal calls
        calls += 1
        return x * (calls > 100)

    for model, name in ((Counted(), "Counted.calls"), (Holder(None, step), "the variable calls")):
        with pytest.raises(InputError, match=f"changes {name}"):
            traced(model)
    assert Counted.calls == calls == 0


@pytest.mark.parametrize("step", [replace_data, write_to_data])
def test_state_in_a_parameter_is_refused(step):
    with pytest.raises(InputError, match=r"changes the parameter held.*register_buffer"):
        traced(Holder(nn.Parameter(torch.ones(1, 4)), step))


def test_an_attribute_that_one_method_leaves_for_another_is_refused():
    class Pair(nn.Module):
        def store(self, x):
            self.held = x

        def match(self, x):
            return x * self.held

    model = Pair()
    model.held = torch.ones(1, 4)
    methods = as_methods({"store": model.store, "match": model.match}, {"store": CALLS[0], "match": CALLS[0]})
    with pytest.raises(InputError, match=r"store: each call changes self\.held"):
        TorchSource(methods).trace(keeps(quantized=False), pytest.fail)


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize("functional_form", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        nn.Dropout1d(),
        nn.BatchNorm1d(2),
        nn.InstanceNorm1d(2, track_running_stats=True),
        nn.GRU(2, 2, 2, dropout=0.5),
        nn.RReLU(),
        Attention(2, 1, dropout=0.5),
    ],
)
def test_an_export_in_training_mode_is_refused(layer, functional_form):
    def exported():
        program = torch.export.export(layer, (torch.ones(2, 2, 2),))
        return program.run_decompositions({}) if functional_form else program

    layer.train()
    with pytest.raises(InputError, match=r"exported in training mode.*Call eval\(\)"):
        traced(exported(), torch.ones(2, 2, 2))
    layer.eval()
    assert not traced(exported(), torch.ones(2, 2, 2))[1].states


@pytest.mark.parametrize(
    ("step", "fix"),
    [
        (lambda _, x: functional.dropout(x, 0.2), "training=self.training"),
        (lambda _, x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "dropout_p=0"),
    ],
)
def test_dropout_that_eval_leaves_on_is_named_with_its_line(step, fix):
    with pytest.raises(InputError, match=rf"meaning_test.py:\d+ stays in training mode after eval\(\). Pass {fix}"):
        traced(Holder(None, step))


class Two(Holder):
    def forward(self, x, y):
        return self.step(x, y)


def zero_a_column(x, y):
    x[:, 0] = 0
    return x + y


@pytest.mark.parametrize("functional_form", [False, True])
@pytest.mark.parametrize(
    ("step", "refused"),
    [
        (lambda x, y: x.div_(255).relu_() + y, None),
        (zero_a_column, None),
        (lambda x, y: x.add_(y) * 2, "x"),
        (lambda x, y: x * y.add_(1), "y"),
        (lambda x, y: (x + y, x.zero_())[0], "x"),
        (lambda x, y: (x + y, x.mul_(2))[0], "x"),
    ],
)
def test_a_write_to_an_input_is_refused_unless_it_is_only_a_step(step, refused, functional_form):
    model, notes, inputs = torch.export.export(Two(None, step), (torch.ones(1, 4), torch.ones(1, 4))), [], CALLS[2:4]
    model = model.run_decompositions({}) if functional_form else model
    if refused:
        with pytest.raises(InputError, match=f"writes to its input {refused}"):
            traced(model, *inputs)
    else:
        program = traced(model, *inputs, warn=notes.append)[1]
        assert torch.equal(Executor(program).run(list(inputs))[0], step(*inputs.clone())) and len(notes) == 1
