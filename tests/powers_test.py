"""Squares, magnitudes and variances keep their precision from loud signals to quiet ones."""

import pytest
import torch
from torch import nn, rand, randn
from torch.nn import functional as F

import arm
from arm.testing.fresh import Formula, calibrated, decibels, fresh_db

torch.manual_seed(0)
TARGETS = ["cortex-m55", "ethos-u55-128", "ethos-u85-256"]
WINDOW, BANDS = torch.hann_window(64), (1 - (torch.arange(33) - torch.linspace(2, 30, 8)[:, None]).abs() / 4).relu()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def sound():
    return ((torch.sin(torch.arange(512) * 2 * rand(1)) + 0.1 * randn(1, 512)) * 10 ** (-3 * rand(1)),)


def vibration():
    return (randn(1, 3, 64) * 10 ** (-3 * rand(1, 3, 1)),)


def spectrum(x):
    return torch.stft(x, 64, 32, window=WINDOW, return_complex=True)


def learned_bands(real, imaginary, x):
    return (F.avg_pool1d(real(x[:, None]) ** 2 + imaginary(x[:, None]) ** 2, 4) + 1e-8).log()


CASES = {  # Their inputs span 60 dB.
    "log_mel": (Formula(lambda x: 10 * (BANDS @ spectrum(x).abs() ** 2).clamp(min=1e-10).log10()), sound),
    "log_of_magnitudes": (Formula(lambda x: (BANDS @ spectrum(x).abs() + 1e-5).log()), sound),
    "log_spectrum": (Formula(lambda x: (torch.view_as_real(spectrum(x)).square().sum(-1) + 1e-6).log()), sound),
    "learned_bands": (Formula(learned_bands, *(nn.Conv1d(1, 8, 32, 16, bias=False) for _ in range(2))), sound),
    "log_variance": (Formula(lambda x: (x.var(2) + 1e-9).log()), vibration),
    "level_of_three_axes": (Formula(lambda x: 20 * (x.norm(dim=1) + 1e-4).log10()), vibration),
    "rectified_level": (Formula(lambda x: (x.abs().mean(2) + 1e-6).log()), vibration),
    "standardized": (Formula(lambda x: F.layer_norm(x, (64,), eps=1e-9)), vibration),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_a_front_end_stays_in_one_delegate(name, target):
    model, draw = CASES[name]
    assert fresh_db(calibrated(model, draw, target, cpu_fallback="error"), model, draw) > 20


@pytest.mark.parametrize("target", TARGETS)
def test_a_power_also_serves_a_reader_that_takes_16_bits(target):
    def level_and_swing(x):
        power = x.square().mean(2)
        return torch.stack([(power + 1e-9).log(), power * x[..., 0]])

    model = Formula(level_and_swing)
    assert fresh_db(calibrated(model, vibration, target, precision="a16w8"), model, vibration, 0) > 25


def in_16_bits(x):
    step = 2 ** (1.4 * x.abs().max()).log2().ceil() / 32767
    return (x / step).round() * step


def losses(model, inputs, target, parts):
    """In dB, against exact arithmetic on inputs of 16 bits."""
    (got,) = arm.compile(model, inputs, target, precision="a16w8", verify=False).run(*inputs, engine="builtin")
    wanted, exact = model(*inputs), model(*map(in_16_bits, inputs))
    return [decibels(wanted[part], exact[part]) - decibels(wanted[part], got[part]) for part in parts]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", TARGETS)
def test_a_magnitude_is_nearly_exact_down_to_a_thousandth(target):
    pair = tuple(randn(4, 512).clamp(-3.5, 3.5) * torch.logspace(0, -3, 4)[:, None] for _ in range(2))
    assert max(losses(Formula(lambda x, y: (x * x + y * y).sqrt()), pair, target, range(4))) < 6


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("peak", [200, 2000, 26000])
def test_a_norm_is_nearly_exact_beside_an_outlier(peak, target):
    x = randn(16, 576) * 10
    x[0, 7] = peak
    assert max(losses(nn.RMSNorm(576, 1e-5).eval().requires_grad_(False), (x,), target, [slice(1, None)])) < 6


@pytest.mark.parametrize("name", ["log_mel", "log_variance"])
def test_an_input_far_too_loud_saturates_and_does_not_wrap(name):
    model, draw = CASES[name]
    result, x = calibrated(model, draw), randn(draw()[0].shape)
    (loud,), (too_loud,) = (result.run(x * gain, engine="builtin") for gain in (0.1, 1e4))
    assert (too_loud > loud).all()
