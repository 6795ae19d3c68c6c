"""Each pass keeps what the graph computes, and does what it is for."""

import random

import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

from arm.base.options import Options
from arm.base.target import TARGETS
from arm.compiler.backends.ethos_u.tiling import ever_smaller, live_at_peak, with_free_savings
from arm.compiler.backends.ethos_u.transposes import plan_transposes
from arm.compiler.lowering.rules import keeps
from arm.compiler.lowering.to_tosa import lower_to_tosa
from arm.compiler.passes.layout import grid
from arm.compiler.pipeline import compile_program
from arm.compiler.registry import backend_for
from arm.frontend.torch_source import TorchSource
from arm.ir.builder import Builder
from arm.ir.graph import Value
from arm.ir.interpreter import run, run_tosa
from arm.ir.passes import PassRunner
from arm.ir.verifier import check_tosa
from arm.testing.cases.case import Case, trained
from arm.testing.cases.harness import eager, sqnr_db
from arm.testing.sketch import estimate

U55, U85 = TARGETS["ethos-u55-128"], TARGETS["ethos-u85-256"]
torch.manual_seed(0)


def last(*shape):
    return randn(shape).contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def optimized(model, *inputs, target=U55):
    """Runs the graph after every pass. Of two forms of a convolution, the one with more nodes is taken."""
    case = Case("", model, *inputs)
    program = lower_to_tosa(TorchSource.of(case.exported).trace(keeps(True), print), target, True, {})
    for each in backend_for(Options(target)).passes(True, lambda graph: 1 / len(graph.nodes)):
        program = PassRunner().run_all([each], program, target, True)
        graph = program.default.graph
        for wanted, got in zip(eager(case), run(graph, inputs), strict=True):
            assert wanted.shape == got.shape and sqnr_db(wanted, got) > 100, each
    return graph


def work(graph):
    return [node.op for node in graph.nodes if node.op not in ("reshape", "reinterpret")]


class Layers(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def conv(inputs, outputs, kernel=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, **options)


def test_a_network_is_transposed_only_where_it_starts_and_ends():
    def body(x, a, b):
        y = a(x).relu()
        return torch.cat([F.pad(y, (1, 0))[..., :-1], x + b(y)], 1).flip(2)

    ops = work(optimized(Layers(body, conv(8, 8, 3, padding=1), conv(8, 8)), randn(1, 8, 6, 6)))
    assert [i for i, op in enumerate(ops) if op == "transpose"] == [0, len(ops) - 1]


def test_flattening_is_folded_into_the_weights():
    model = nn.Sequential(conv(4, 8, 3), nn.Flatten(), nn.Linear(8 * 3 * 4, 5))
    assert work(optimized(model, last(1, 4, 5, 6))) == ["conv2d", "conv2d"]


def test_a_channel_shuffle_is_folded_into_the_weights():
    model = Layers(lambda x, a: a(x.view(1, 2, 4, 5, 5).transpose(1, 2).reshape(1, 8, 5, 5)).sum(1), conv(8, 8, 3))
    assert "transpose" not in work(optimized(model, last(1, 8, 5, 5)))


def test_fewer_pixels_than_channels_are_still_transposed():
    assert work(optimized(nn.Conv1d(8, 1, 4), randn(1, 8, 5))) == ["transpose", "conv2d"]


def test_a_batch_norm_goes_into_the_convolution_before_it():
    model = nn.Sequential(conv(8, 8, 3, groups=8), trained(nn.BatchNorm2d(8)))
    assert work(optimized(model, last(1, 8, 5, 5))) == ["depthwise_conv2d"]


def test_a_convolution_with_another_reader_keeps_its_weights():
    model = Layers(lambda x, a: (y := a(x), y * 2 + 1), conv(8, 8))
    assert work(optimized(model, last(1, 8, 4, 4))) == ["conv2d", "mul", "add"]


@pytest.mark.parametrize(("padding", "left"), [(0, []), (1, ["sub"])])
def test_normalisation_goes_into_the_convolution_after_it_unless_padding_would_be_offset(padding, left):
    mean, deviation = torch.rand(8, 1, 1), torch.rand(8, 1, 1) + 0.5
    model = Layers(lambda x, a: a((x - mean) / deviation), conv(8, 8, 3, padding=padding))
    assert work(optimized(model, last(1, 8, 5, 5))) == [*left, "conv2d"]


def test_padding_goes_into_the_convolution():
    model = nn.Sequential(nn.ZeroPad2d((0, 1, 2, 1)), conv(8, 8, 3))
    assert work(optimized(model, last(1, 8, 5, 5))) == ["conv2d"]


def test_a_lone_batch_norm_is_one_depthwise_convolution():
    assert work(optimized(trained(nn.BatchNorm2d(8)), last(1, 8, 3, 3))) == ["depthwise_conv2d"]


def test_functions_of_one_tensor_are_one_table():
    assert work(optimized(lambda x: torch.where(x > 0, x * x.sigmoid(), x.exp() - 1) + 3, randn(4, 9))) == ["function"]


def test_a_constant_mask_is_added():
    mask = torch.ones(6, 6).triu(1).bool()
    assert "select" not in work(optimized(lambda x: x.masked_fill(mask, -1e9).softmax(-1), randn(6, 6)))


@pytest.mark.parametrize("options", [{"kernel": 8, "stride": 8}, {"kernel": 7, "stride": (4, 5), "padding": 3}])
def test_large_strides_become_channels(options):
    graph = optimized(conv(3, 8, **options), randn(1, 3, 24, 27))
    assert [node.attrs.stride for node in graph.nodes if node.op == "conv2d"] == [(1, 1)]


@pytest.mark.parametrize("options", [{"kernel": 5, "padding": 2}, {"kernel": 7, "stride": 2, "padding": 3}])
def test_few_channels_are_joined_by_neighbouring_pixels(options):
    graph = optimized(nn.Sequential(conv(3, 16, **options), nn.Tanh()), last(1, 3, 16, 16))
    (convolution, function) = (node for node in graph.nodes if node.op in ("conv2d", "function"))
    assert convolution.inputs[0].shape[3] >= 6 and function.inputs[0] is convolution.output


def test_a_large_maximum_takes_two_small_ones():
    graph = optimized(nn.MaxPool2d(7, 1, 3), last(1, 8, 9, 9))
    assert [node.attrs.kernel for node in graph.nodes if node.op == "max_pool2d"] == [(7, 1), (1, 7)]


def test_a_maximum_over_channels_is_halved():
    assert work(optimized(lambda x: x.amax(-1), randn(1, 32, 33))).count("maximum") == 4


def test_a_convolution_read_in_slices_is_split():
    model = Layers(lambda x, a: torch.mul(*a(x).tanh().chunk(2, 1)), conv(8, 32))
    assert work(optimized(model, last(1, 8, 4, 4))) == ["conv2d", "function", "conv2d", "function", "mul"]


@pytest.mark.parametrize("target", [U55, U85], ids=["u55", "u85"])
@pytest.mark.parametrize(
    "model",
    [nn.Sequential(conv(8, 32), nn.PixelShuffle(2)), nn.ConvTranspose2d(8, 8, 2, stride=2)],
    ids=["pixel_shuffle", "transposed"],
)
def test_depth_to_space_after_a_convolution_moves_nothing(model, target):
    model = nn.Sequential(model, conv(8, 8, 3))
    assert work(optimized(model, last(1, 8, 6, 6), target=target)) == ["conv2d", "conv2d", "concat", "conv2d"]


@pytest.mark.parametrize("dims", [(0, 2, 1, 3, 4), (4, 2, 0, 3, 1), (1, 3, 0, 2, 4)])
def test_a_transpose_of_many_axes_becomes_ones_of_three(dims):
    graph = optimized(lambda x: x.permute(dims), randn(3, 4, 5, 2, 8))
    assert all(node.output.shape[:-3] in ((), (1,)) for node in graph.nodes if node.op == "transpose")


@pytest.mark.parametrize("target", [U55, U85], ids=["u55", "u85"])
def test_a_plan_is_the_permutation_in_swaps_of_two_axes(target):
    pick = random.Random(0)
    for _ in range(60):
        shape = tuple(pick.choice((1, 2, 3, 9, 33)) for _ in range(pick.randint(2, 5)))
        perms, x, b = pick.sample(range(len(shape)), len(shape)), Value(shape, torch.float32), Builder(target)
        graph = plan_transposes(b.graph([x], [b.transpose(x, perms)]), Builder(target, quantized=True))
        numbers = torch.arange(float(x.numel)).view(shape)
        assert run(graph, [numbers])[0].equal(numbers.permute(perms))
        assert {node.attrs.perms for node in graph.nodes if node.op == "transpose"} <= {(0, 1, 3, 2), (0, 2, 1, 3)}


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1, 8, 9, 11), (2, 3)),
        ((1, 4, 70, 3), (2,)),
        ((2, 5003), (1,)),
        ((1, 2100, 3), (1,)),
        ((2, 3, 4, 5), (0, 2, 3)),
    ],
)
def test_sums_take_forms_that_the_npu_has(shape, axes):
    x = torch.rand(shape)
    assert "sum" not in work(
        optimized(lambda x: x.mean(axes), x.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else x)
    )


@pytest.mark.parametrize(("rows", "expected"), [(1, (1, 1)), (64, (8, 8)), (65, (5, 13))])
def test_rows_get_an_even_squarish_grid(rows, expected):
    assert grid(rows) == expected


def integer_graph(model, x):
    source, options = TorchSource.of(Case("", model, x).exported), Options(U55, io="int8", precision="a8w8")
    program = compile_program(source, options, {"forward": [(x,)]}).quantized.program
    return backend_for(options).legalize(program.default.graph)


def assert_same_integers(before, after):
    inputs = [torch.randint(-128, 128, value.shape, dtype=value.dtype) for value in before.inputs]
    for node in after.nodes:
        check_tosa(node)
    torch.testing.assert_close(run_tosa(after, inputs), run_tosa(before, inputs), rtol=0, atol=0)


def test_an_expansion_is_made_a_range_of_channels_at_a_time():
    model = nn.Sequential(conv(16, 128), nn.ReLU6(), conv(128, 128, 3, stride=2, padding=1, groups=128), conv(128, 8))
    graph = integer_graph(model, last(1, 16, 56, 56))
    smaller = with_free_savings(graph, U55, lambda each: estimate(each, Options(U55)))
    assert_same_integers(graph, smaller)
    before, after = (estimate(each, Options(U55)) for each in (graph, smaller))
    assert after.scratch_bytes < 0.75 * before.scratch_bytes and after.cycles < 1.015 * before.cycles


def test_every_tile_of_rows_gives_the_same_integers():
    def body(x, a, b, c):
        y = F.silu(a(x))
        z = F.max_pool2d(b(y) + y, 3, 2, 1)
        return c(torch.cat([z, z * y.mean((2, 3), keepdim=True)], 1))

    layers = conv(4, 32, 5, padding=2), conv(32, 32, 3, padding=2, dilation=2), conv(64, 4, 2, stride=2)
    graph = integer_graph(Layers(body, *layers), last(1, 4, 37, 20))
    tilings = ever_smaller(graph, U55)
    assert tilings[-1].peak < sum(live_at_peak(graph).values()) / 2
    for tiling in tilings:
        assert_same_integers(graph, tiling.graph)
