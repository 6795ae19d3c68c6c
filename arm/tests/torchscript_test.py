"""Traced and scripted modules, from their files."""

import numpy as np
import pytest
import torch
from torch import nn

import arm
from arm.ir.sqnr import sqnr_db

pytestmark = pytest.mark.filterwarnings("ignore")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


class Looping(nn.Module):
    def forward(self, x, gain: float = 2.0):
        total = torch.zeros_like(x[0])
        for row in range(x.size(0)):
            if row % 2 == 0:
                total += x[row] * torch.tensor([gain])
        return {"total": total, "first": x[0].relu()}


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        result, shares = self.attention(x, x, x, key_padding_mask=torch.arange(5)[None] > 2)
        assert shares is not None
        return result, shares


def cnn():
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(32, 4)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), *head)


MODELS = {
    "cnn": (cnn, (1, 3, 8, 8)),
    "decoder": (lambda: nn.Sequential(nn.ConvTranspose2d(3, 4, 2, 2), nn.Upsample(scale_factor=2)), (1, 3, 4, 4)),
    "recurrent": (Recurrent, (1, 5, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (1, 5, 16)),
    "pre_norm": (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", 1e-3, True, True), (1, 5, 16)),
    "attending": (Attending, (1, 5, 16)),
    "looping": (Looping, (5, 16)),
}
SAVERS = {
    "traced": lambda model, x: torch.jit.trace(model, x, strict=False),
    "scripted": lambda model, x: torch.jit.script(model),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.script(model)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def saved(module, folder, name="model.pt"):
    module.save(folder / name)
    return folder / name


@pytest.mark.parametrize("how", SAVERS)
@pytest.mark.parametrize("name", MODELS)
def test_it_compiles_whole_and_follows_the_module_that_it_was_made_from(name, how, tmp_path):
    model, (x, *samples) = MODELS[name][0]().eval(), torch.randn(17, *MODELS[name][1])
    result = arm.compile(saved(SAVERS[how](model, x), tmp_path), x, "ethos-u85-256", calibration_data=samples)
    assert result.report["cpu_ops"] == []
    assert sqnr_db(torch.utils._pytree.tree_leaves(model(x)), list(result.run(x))) > 18


def test_layers_are_named_by_their_weights_and_the_layout_is_the_files(tmp_path):
    path, x = saved(torch.jit.script(cnn()), tmp_path, "net.jit"), torch.randn(1, 3, 8, 8)
    np.save(tmp_path / "x.npy", x.double().numpy())
    result = arm.compile(path, tmp_path / "x.npy", module_precision={"6": "a16w8"})
    layers = {layer["source"]: layer["precision"] for layer in result.report["layers"] if "linear" in layer["op"]}
    assert layers == {"net.jit:6": "a16w8"}
    assert not result.compiled.program.default.inputs[0].dim_order


def test_arguments_may_be_named_and_need_not_be_tensors():
    x = torch.randn(5, 16)
    result = arm.compile(torch.jit.script(Looping()), {"gain": -3.0, "x": x})
    assert sqnr_db([-3 * x[::2].sum(0)], result.run(x)[:1]) > 25


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last, self.total = nn.Linear(8, 8), torch.zeros(1, 8), nn.Buffer(torch.zeros(1, 8))

    def forward(self, x):
        self.last = (self.layer(x) + self.last).tanh()
        self.total.mul_(0.5).add_(x)
        return self.last + self.total


def test_attributes_and_buffers_that_change_are_state():
    model, samples = nn.Sequential(Streaming()), torch.randn(32, 1, 8)
    script = torch.jit.script(model)
    session = arm.Session(arm.compile(script, samples[0], calibration_data=samples))
    assert sqnr_db([model(x) for x in samples], [session.run(x)[0] for x in samples]) > 25


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x


class Listing(nn.Module):
    def forward(self, x):
        numbers: list[float] = x.flatten().tolist()
        return x * numbers[0]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x).abs()


def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: torch.jit.script(Branching()), "model.pt:forward: .* depend on the input"),
        (lambda x: torch.jit.script(Listing()), "cannot be imported: prim::tolist"),
        (lambda x: torch.jit.script(Counting()), "changes its attribute calls"),
        (lambda x: torch.jit.script(Spectrum()), "complex numbers"),
        (lambda x: torch.jit.trace(cnn(), x, check_trace=False), "model.pt:1: .* traced in training mode"),
        (lambda x: torch.jit.trace(quantized(), x), "cannot be imported: quantized::linear_dynamic"),
        (lambda x: torch.jit.script(nn.Linear(3, 3)), "fails on its input .*cannot be multiplied"),
    ],
)
def test_what_cannot_be_a_program_is_refused_with_its_cause(make, message, tmp_path):
    x = torch.randn(1, 3, 8, 8)
    with pytest.raises(arm.InputError, match=message):
        arm.compile(saved(make(x), tmp_path), x)


@pytest.mark.parametrize("name", ["model.pt", "model.jit"])
def test_a_truncated_file_is_refused(name, tmp_path):
    path = saved(torch.jit.script(cnn()), tmp_path, name)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(arm.InputError, match="truncated"):
        arm.compile(path, torch.randn(1, 3, 8, 8))
