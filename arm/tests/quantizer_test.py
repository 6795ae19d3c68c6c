import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

from arm.base.errors import InputError
from arm.compat.compile_spec import EthosUCompileSpec, TosaCompileSpec, TosaSpecification, VgfCompileSpec
from arm.quantizer import (
    EthosUQuantizer,
    TOSAQuantizer,
    get_symmetric_a8w4_quantization_config,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
    get_uint8_io_quantization_config,
)

ops = torch.ops.quantized_decomposed
A8, A16 = get_symmetric_quantization_config(), get_symmetric_a16w8_quantization_config()


class Model(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.register_buffer if isinstance(part, torch.Tensor) else self.add_module)(name, part)

    def forward(self, x):
        return self.function(self, x)


def u55():
    return EthosUQuantizer(EthosUCompileSpec("ethos-u55-128")).set_global(A8)


def quantized(model, x, quantizer=None):
    prepared = prepare_pt2e(torch.export.export(copy.deepcopy(model).eval(), (x,)).module(), quantizer or u55())
    prepared(x)
    return convert_pt2e(prepared)


def calls(module, name):
    return [node for node in module.graph.nodes if getattr(node.target, "_opname", "") == name]


def input_type(node):
    """The integer type that an operator's first input is rounded to, if any."""
    return node.args[0].args[5] if node.args[0].target is ops.dequantize_per_tensor.default else None


def sqnr(expected, actual):
    return 10 * math.log10(expected.square().sum() / (expected - actual).square().sum())


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_a_relu_is_fused_only_if_it_is_the_one_reader_and_moves_share_a_scale():
    def function(self, x):
        y = self.second(self.first(x).relu_())
        return F.max_pool2d(torch.cat([y.relu(), y], 1), 2).flatten()

    model, x = Model(function, first=nn.Conv2d(2, 3, 1), second=nn.ConvTranspose2d(3, 4, 2)), torch.randn(1, 2, 5, 5)
    module = quantized(model, x)
    assert [input_type(node) for node in calls(module, "relu")] == [None, torch.int8]
    assert len({node.args[1:3] for node in calls(module, "quantize_per_tensor")[2:]}) == 1
    weights = [(node.args[3], node.args[6]) for node in calls(module, "dequantize_per_channel")]
    assert weights == [(0, torch.int8), (0, torch.int32), (1, torch.int8), (0, torch.int32)]
    assert sqnr(model(x), module(x)) > 35


@pytest.mark.parametrize(
    "config", [get_symmetric_a8w4_quantization_config(), get_symmetric_a16w8_quantization_config(False, True)]
)
def test_training_a_transposed_convolution(config):
    model, x = nn.ConvTranspose2d(2, 3, 3), torch.randn(1, 2, 5, 5)
    prepared = prepare_qat_pt2e(torch.export.export(model, (x,)).module(), u55().set_global(config))
    assert sqnr(prepared(x), convert_pt2e(prepared)(x) + 1e-9) > 35


MASK = torch.ones(6, 6, dtype=torch.bool).triu(1)
MASKINGS = {
    "fill": lambda self, x: (x @ x.mT).masked_fill(self.mask, -math.inf).softmax(-1),
    "add": lambda self, x: ((x @ x.mT + self.huge[:6]) / 2).softmax(-1),
    "from_input": lambda self, x: (x @ x.mT + (x[..., :1].mT > 1).float() * -1e9).softmax(-1),
    "attention": lambda self, x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_masks_ruin_no_scale(name):
    model, x = Model(MASKINGS[name], mask=MASK, huge=MASK * -1e9), torch.randn(1, 1, 6, 4)
    module = quantized(model, x)
    assert max(node.args[1] for node in calls(module, "quantize_per_tensor")) < 1
    assert sqnr(model(x), module(x)) > 28


def test_the_gates_of_a_recurrent_layer_are_observed():
    model, x = Model(lambda self, x: self.gru(x)[0], gru=nn.GRU(3, 4)), torch.randn(2, 1, 3)
    module = quantized(model, x)
    assert [input_type(node) for node in calls(module, "tanh")] == [torch.int8] * 2
    assert sqnr(model(x), module(x)) > 30


def test_writes_in_place_are_kept():
    def function(self, x):
        y = x * 2
        y[:, 0] = x[:, 1].exp()
        self.last.copy_(y)
        return y + self.last.flip(0)

    model, x = Model(function, last=torch.zeros(2, 3)), torch.randn(2, 3)
    module = quantized(model, x)
    module.last.zero_()
    assert sqnr(model(x), module(x)) > 30 and sqnr(model.last, module.last) > 30
    assert input_type(calls(module, "add")[0]) == torch.int8


@pytest.mark.parametrize(("composable", "first"), [(True, torch.int8), (False, None)])
def test_choices_by_name_and_type(composable, first):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Tanh(), nn.Linear(4, 4))
    quantizer = EthosUQuantizer(EthosUCompileSpec("ethos-u85-256"), composable).set_global(A16)
    quantizer.set_module_name("0", None).set_module_type(nn.Linear, get_symmetric_a8w4_quantization_config(True, False))
    with pytest.warns(UserWarning, match="module name 'head' matches nothing"):
        module = quantized(model, torch.randn(2, 4), quantizer.set_module_name("head", A8))
    assert [input_type(node) for node in calls(module, "linear")] == [first, torch.int8]
    assert input_type(calls(module, "tanh")[0]) == torch.int16
    assert calls(module, "linear")[1].args[1].args[4:6] == (-7, 7)


def test_io_config():
    module = quantized(nn.Linear(4, 4), torch.randn(2, 4), u55().set_io(get_uint8_io_quantization_config()))
    types = [node.args[5] for node in calls(module, "quantize_per_tensor")]
    assert types == [torch.uint8, torch.int8, torch.int8, torch.uint8]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EthosUCompileSpec("ethos-u55-129"), "Did you mean ethos-u55-128"),
        (lambda: EthosUCompileSpec("vgf"), "not an Ethos-U"),
        (lambda: TosaSpecification.create_from_string("TOSA-0.80+BI"), r"Use TOSA-1.0\+INT"),
        (lambda: TosaCompileSpec("TOSA-1.1+INT"), "not a TOSA 1.0 specification"),
        (lambda: TOSAQuantizer(VgfCompileSpec("TOSA-1.0+FP")), "no integer operators"),
        (lambda: get_symmetric_quantization_config(is_dynamic=True), "is_dynamic"),
        (lambda: TOSAQuantizer(TosaCompileSpec("TOSA-1.0+INT")).set_global(A16).validate(None), "no 16-bit"),
    ],
)
def test_bad_requests(make, message):
    with pytest.raises(InputError, match=message):
        make()
