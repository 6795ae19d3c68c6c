import re

import pytest
import torch

from arm.ir.sqnr import sqnr_db
from arm.ir.strict_sqnr import StrictSqnr, Trial


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def in_int8(x):
    step = (x.max().clamp(min=0) - x.min().clamp(max=0)) / 255
    return (x / step).round() * step


def strict(expected, actual=None):
    total = StrictSqnr()
    for pair in zip(expected, in_int8(expected) if actual is None else actual):
        total.add(*pair)
    return total.worst


def with_column(x, at, values):
    x[..., at] = values
    return x


@pytest.mark.parametrize(
    ("make", "where"),
    [
        (lambda: 1000 + torch.randn(16, 1), ""),
        (lambda: torch.rand(16, 9, 5) * torch.tensor([320, 320, 320, 320, 1]), " at index 4 of axis 1"),
        (lambda: torch.rand(4, 84, 30) * torch.tensor([640] * 4 + [1] * 80)[:, None], " at indices 4 to 83 of axis 0"),
        (lambda: torch.randn(32, 2) + torch.tensor([1000, 0]), " at index [01] of axis 0"),
        (lambda: torch.randn(32, 3) + torch.tensor([1000, 1025, 1050]), " at index . of axis 0"),
        (lambda: torch.randn(32, 16) * 1.6 ** torch.arange(16), " at ind.* of axis 0"),
        (lambda: torch.randn(32, 8) * with_column(torch.ones(32), 5, 3000)[:, None], " without its largest samples"),
        (lambda: with_column(torch.randn(4, 100), slice(50), -1e9), ""),
    ],
    ids=["offset", "score", "classes", "two offsets", "near offsets", "gains", "one large sample", "masked logits"],
)
def test_what_the_plain_figure_misses(make, where):
    x = make()
    assert sqnr_db(x, in_int8(x)) > 25
    assert strict(x).decibels < 5 and re.fullmatch(where, strict(x).where)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.randn(32, 10) * 2 - 3 * torch.arange(10)).softmax(1),
        lambda: (torch.randn(8, 6, 40) - torch.tensor([0, 0, 0, 0, 0, 2.5])[:, None]).relu(),
        lambda: with_column(torch.randn(16, 384), [7, 99], 1e-3 * torch.randn(16, 2)),
        lambda: torch.randn(12) + 0.05 * torch.randn(32, 12),
        lambda: with_column(torch.randn(16, 4), 2, 0.001),
        lambda: torch.full((16, 1), 3.0) + 1e-7 * torch.randn(16, 1),
        lambda: torch.tensor([[100.0, 101.0]]),
    ],
    ids=["rare classes", "idle ReLU", "dead features", "steady logits", "constant channel", "constant", "two values"],
)
def test_what_is_no_loss(make):
    assert strict(make()).decibels > 25


def test_a_half_precision_output_keeps_its_offset():
    x = 100 + torch.randn(16, 8)
    assert strict(x.bfloat16(), x).decibels > 50


def test_a_trial_is_judged_apart_and_cannot_flatter():
    x, total = torch.randn(16, 64), StrictSqnr()
    for row in x:
        total.add(row, row + 0.01)
    total.add(100 * x[0], 100 * x[0], Trial("exact"))
    assert total.worst.decibels == pytest.approx(40, abs=0.5)
    total.add(x[0] / 10, x[0] / 10 + 0.1, Trial("quiet inputs", allowance_db=6))
    assert total.worst == (pytest.approx(26, abs=0.5), " on quiet inputs")


def test_nan_is_noise_unless_the_model_has_it_too():
    x = with_column(torch.randn(4, 8), 0, torch.nan)
    assert strict(x, x).decibels == 99 and strict(x.nan_to_num(), x).decibels == -99


def test_a_faint_signal_on_a_large_offset_counts_but_the_rounding_of_floats_does_not():
    x = 300 + 0.002 * torch.randn(32, 1)
    assert strict(x, torch.full_like(x, 300)).decibels < 1 and strict(x, x.nextafter(2 * x)).decibels == 99


def test_a_few_quantities_are_judged_apart_if_their_means_are():
    x = torch.tensor([0.2, -0.3]) + 0.03 * torch.randn(32, 2)
    assert strict(x, x + 0.015 * torch.randn(32, 2)).decibels < 8
