import copy

import executorch.exir.passes.dim_order_ops_registry  # noqa: F401
import pytest
import torch
from torch import nn, randn
from torch.utils._pytree import tree_leaves

from arm.base.errors import InputError
from arm.compiler.lowering.rules import keeps
from arm.formats.pte_reader import read_pte
from arm.frontend.torch_source import TorchSource
from arm.ir.interpreter import run
from arm.testing.cases.case import Case
from arm.testing.cases.harness import build, check

torch.manual_seed(0)
X, IMAGE = randn(3, 4, 5), randn(1, 3, 4, 5)
LAST = IMAGE.contiguous(memory_format=torch.channels_last)


def traced(model, *inputs, warn=lambda _: None):
    return TorchSource.of(Case("", model, *inputs).exported).trace(keeps(quantized=False), warn)


def view_made_before_a_write(x):
    y = x * 2
    row = y[1]
    y.add_(1)
    return row, y


def value_read_before_a_write(x):
    y = x * 2
    before = y + 0.5
    y[0] = 7
    return before, y


def write_through_three_views(x):
    y = x.clone()
    y.permute(2, 0, 1)[1:4:2].select(1, 2).neg_()
    y.view(12, 5).diagonal().zero_()
    return y


def write_into_a_constant(x):
    y = torch.zeros(3, 4, 5)
    first = y + x
    y[:, 1:3] = x[:, :2]
    return first, y


def overlapping_copy(x):
    y = x.clone()
    y[1:] = y[:-1].clone()
    return y


def view_in_place(x):
    y = x + 1
    y.transpose_(0, 2).unsqueeze_(0)
    y[0, 1] *= 3
    return y


def out_argument(x):
    return torch.add(x, x, out=torch.empty(3, 4, 5)).relu_()


def writes_to_split_parts(x):
    y = x.clone()
    first, second = y.chunk(2, 1)
    first += second
    return y


WRITES = [
    view_made_before_a_write,
    value_read_before_a_write,
    write_through_three_views,
    write_into_a_constant,
    overlapping_copy,
    view_in_place,
    out_argument,
    writes_to_split_parts,
]


@pytest.mark.parametrize("model", WRITES)
def test_writes_become_pure_calls(model):
    graph, other = traced(model, X).default.graph, randn(X.shape)
    assert not any(node.attrs.target._schema.is_mutable for node in graph.nodes)
    torch.testing.assert_close(run(graph, [other]), tree_leaves(model(other)))


def test_constants_are_folded_and_unused_calls_dropped():
    graph = traced(lambda x: (x.exp(), x + torch.arange(5.0).sin() * 2)[1], X).default.graph
    assert [node.origin.op for node in graph.nodes] == ["aten.add.Tensor"]
    assert "case.py:" in graph.nodes[0].origin.source  # Export records the line in forward().


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("past", torch.ones(2, 3))
        self.register_buffer("gain", torch.full((3,), 2.0))

    def forward(self, x):
        self.past[0] = self.past[1]
        self.past[1] = x
        return self.past.sum(0) * self.gain


@pytest.mark.parametrize("functional", [False, True])
def test_only_a_buffer_that_is_written_becomes_state(functional):
    model = History()
    exported = torch.export.export(copy.deepcopy(model), (randn(3),))
    source = TorchSource.of(exported.run_decompositions({}) if functional else exported)
    program = source.trace(keeps(quantized=False), pytest.fail)
    assert list(program.states) == ["past"]
    state = program.states["past"].initial
    for x in randn(3, 3):
        y, state = run(program.default.graph, [x, state])
        torch.testing.assert_close(y, model(x))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x[x > 0].sum(), r"case.py:\d+: .* depend on the input"),
        (lambda x: torch.fft.rfft(x), "returns a complex tensor"),
        (lambda x: torch.fft.rfft(x).sqrt().real, "sqrt.* of complex numbers is not supported"),
        (lambda x: torch.fft.rfft(x.flatten().repeat(70)).abs(), "more than 4096 points"),
    ],
)
def test_what_cannot_be_traced_is_a_clear_error(model, message):
    with pytest.raises(InputError, match=message):
        traced(model, X)


def steps_of(built):
    return [node.op for node in read_pte(built.pte).default.graph.nodes]


@pytest.mark.parametrize("target", ["TOSA-1.0+INT", "TOSA-1.0+FP", "ethos-u55-128"])
def test_a_channels_last_input_is_read_as_it_lies(target):
    built = check(Case("", nn.Conv2d(3, 4, 3), LAST), target)
    graph = read_pte(built.pte).default.graph
    assert graph.inputs[0].dim_order == graph.outputs[0].dim_order == (0, 2, 3, 1)
    (delegate,) = (node.attrs.delegate for node in built.program.default.graph.nodes if node.op == "delegate")
    assert "call" not in steps_of(built) and all(node.op != "transpose" for node in delegate.graph.nodes)


def test_each_output_keeps_its_dim_order():
    built = check(Case("", lambda x: (x.relu(), x.relu().contiguous()), LAST), "TOSA-1.0+INT")
    orders = [value.dim_order or (0, 1, 2, 3) for value in read_pte(built.pte).default.graph.outputs]
    assert orders == [(0, 2, 3, 1), (0, 1, 2, 3)]


@pytest.mark.parametrize("target", ["TOSA-1.0+FP", "ethos-u55-128", "cortex-m55"])
@pytest.mark.parametrize(
    "last",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.to(memory_format=torch.channels_last).relu(),
        lambda x: torch.ops.dim_order_ops._to_dim_order_copy(x, dim_order=[0, 2, 3, 1]),
        lambda x: torch.ops.dim_order_ops._clone_dim_order(x, dim_order=[0, 2, 3, 1]),
    ],
)
def test_an_output_is_channels_last_if_the_model_asks_for_that(last, target):
    built = check(Case("", lambda x: (last(x * 2), x + 1), IMAGE), target)
    assert [value.dim_order for value in read_pte(built.pte).default.graph.outputs] == [(0, 2, 3, 1), None]
    assert "call" not in steps_of(built)


def test_channels_last_weights_give_such_an_output():
    built = check(Case("", nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), IMAGE), "TOSA-1.0+INT")
    assert read_pte(built.pte).default.graph.outputs[0].dim_order == (0, 2, 3, 1)


def test_no_ops_split_no_delegate():
    def model(x):
        y = x.relu().clone(memory_format=torch.channels_last).to(torch.float32).detach()
        return nn.functional.dropout(y, training=False).contiguous().view(y.shape).expand(y.shape).tanh()

    assert steps_of(check(Case("", model, IMAGE), "ethos-u55-128")) == ["quantize", "delegate", "dequantize"]


@pytest.mark.parametrize("x", [X, X.half(), X.long()])
def test_no_ops_alone_leave_no_delegate(x):
    assert "delegate" not in steps_of(check(Case("", lambda x: x.clone().to(x.dtype), x), "TOSA-1.0+INT"))


class Offsets(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("offsets", torch.arange(5) * step)

    def forward(self, a):
        return (a + (self.offsets + torch.arange(5)) > 3).int()


def test_int64_constants_are_narrowed_if_they_fit():
    a = torch.randint(-9, 9, (2, 5), dtype=torch.int32)
    assert steps_of(check(Case("", Offsets(2), a), "TOSA-1.0+INT")) == ["delegate"]
    for model in (Offsets(1 << 40), lambda a: a.long() * (1 << 40) // 3 > 5):
        check(Case("", model, a, on_cpu={"all": "could overflow"}), "TOSA-1.0+INT")
    check(Case("", lambda a: a.long() < 1 << 40, a, on_cpu={"all": "not fit in 32 bits"}), "TOSA-1.0+INT")


@pytest.mark.parametrize(
    ("dtype", "target", "casts"),
    [(torch.float16, "TOSA-1.0+FP", 0), (torch.bfloat16, "TOSA-1.0+FP+bf16", 0), (torch.bfloat16, "TOSA-1.0+FP", 2)],
)
def test_half_floats_are_delegated_where_the_target_has_them(dtype, target, casts):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LayerNorm(3), nn.GELU(), nn.Softmax(1)).to(dtype)
    built = check(Case("", model, (IMAGE * 400).to(dtype)), target)  # The squares of these overflow float16.
    assert steps_of(built).count("call") == casts
    assert build(built.case, target).run("builtin")[0].dtype == dtype
