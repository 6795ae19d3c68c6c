"""A mask that hides nothing in calibration, or hardly anything, works when it hides most of a sequence."""

import pytest
import torch
from torch import inf, nn, randn

from arm import InputError
from arm.testing.fresh import Formula, calibrated, fresh_db

torch.manual_seed(0)
STEPS = torch.arange(8)[None]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def attended(layer, x, bias):
    return (layer(x) @ x.mT / 3 + bias[:, None]).softmax(-1) @ x


def fill(is_hidden):
    return torch.where(is_hidden, -1e9, 0)


def mean(layer, x, weights):
    return (layer(x) * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


def with_mask(form):
    return lambda shown: (randn(1, 8, 8), form(shown))


def tokens(shown):
    return (torch.where(shown, torch.randint(4, 20, (1, 8)), 3),)


def frames(shown):
    return (randn(1, 8, 8) * shown[..., None],)


def embedded(ids):
    return nn.functional.embedding(ids, TABLE)


TABLE = randn(20, 8)
ADDITIVE, LENGTH = with_mask(lambda shown: torch.where(shown, 0, -inf)), with_mask(lambda shown: shown.sum(1))
ONES, PADDING = with_mask(lambda shown: shown.float()), with_mask(lambda shown: (~shown).float())
CASES = {  # The model, and its inputs for the steps that are shown.
    "infinity_before_a_softmax": (attended, ADDITIVE),
    "infinity_before_a_maximum": (lambda layer, x, bias: (layer(x) + bias[..., None]).amax(1), ADDITIVE),
    "padding_times_a_fill": (lambda layer, x, padding: attended(layer, x, padding * -1e9), PADDING),
    "ones_in_a_mean": (mean, ONES),
    "padding_in_a_mean": (lambda layer, x, padding: mean(layer, x, 1 - padding), PADDING),
    "column_in_a_mean": (lambda layer, x, m: mean(layer, x, m[..., 0]), with_mask(lambda s: s.float()[..., None])),
    "length_before_a_softmax": (lambda layer, x, n: attended(layer, x, fill(n <= STEPS)), LENGTH),
    "length_in_a_mean": (lambda layer, x, n: (layer(x) * (n > STEPS)[..., None]).sum(1) / n, LENGTH),
    "token_before_a_softmax": (lambda layer, ids: attended(layer, embedded(ids), fill(ids == 3)), tokens),
    "token_in_a_mean": (lambda layer, ids: mean(layer, embedded(ids), ids != 3), tokens),
    "empty_frames": (lambda layer, x: attended(layer, x, fill(x.abs().sum(2) == 0)), frames),
}


def showing(inputs, least, most):
    return lambda: inputs(torch.randint(least, most + 1, (1, 1)) > STEPS)


@pytest.mark.parametrize(("shortest", "target"), [(8, "ethos-u55-128"), (7, "cortex-m55")])
@pytest.mark.parametrize("name", CASES)
def test_short_sequences_after_calibrating_on_long_ones(name, shortest, target):
    function, inputs = CASES[name]
    model = Formula(function, nn.Linear(8, 8))
    result = calibrated(model, showing(inputs, shortest, 8), target, precision="a8w8")
    assert fresh_db(result, model, showing(inputs, 1, 4)) > 20


def test_whole_sequences_after_calibrating_on_short_ones():
    function, inputs = CASES["length_in_a_mean"]
    model = Formula(function, nn.Linear(8, 8))
    assert fresh_db(calibrated(model, showing(inputs, 1, 2)), model, showing(inputs, 8, 8)) > 20


def test_a_picture_in_black_and_white_is_no_mask():
    def picture():
        return (torch.randint(2, (1, 64)).float(),)

    model = Formula(lambda layer, x: layer(x / x.sum()), nn.Linear(64, 8))
    assert fresh_db(calibrated(model, picture, precision="a8w8"), model, picture) > 25


@pytest.mark.parametrize("bias", [[0.0, inf], [-1.0, -inf]])
def test_other_infinities_are_refused(bias):
    with pytest.raises(InputError, match="holds infinity"):
        calibrated(Formula(attended, nn.Linear(8, 8)), lambda: (randn(1, 8, 8), torch.tensor([bias * 4])))
