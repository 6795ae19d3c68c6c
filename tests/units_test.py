"""Channels and parts that cannot share a scale stay in int8, in one delegate, and each keeps its precision."""

import pytest
import torch
from torch import nn, randn, tensor
from torch.nn import functional as F

from arm import CheckError
from arm.testing.fresh import Formula, calibrated, fresh_db

torch.manual_seed(0)
MEAN, SPREAD = tensor([101325, 21, 45, 0, 0, 3.3]), tensor([400, 4, 12, 0.05, 0.05, 0.1])
COUNTS = tensor([2048, 30000, 100, 0, 0, 0]), tensor([500, 20, 5, 9, 9, 9])
FRACTIONS = tensor([1, 0.002, 0.1])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def reading():
    return (MEAN + SPREAD * randn(1, 6),)


def series():
    return (MEAN[:, None] + SPREAD[:, None] * randn(1, 6, 32),)


def counts():
    return ((COUNTS[0] + COUNTS[1] * randn(1, 6)).short(),)


def image():
    return (randn(1, 8, 8, 8),)


def thermal_image():
    return (series()[0].view(1, 6, 4, 8).contiguous(memory_format=torch.channels_last),)


def standard(x):
    return (x - MEAN) / SPREAD


def batch_norm(kind):
    norm = kind(6)
    norm.running_mean, norm.running_var = MEAN, SPREAD.square()
    return norm


def trained_on_readings():
    layer = nn.Linear(6, 16).requires_grad_(False)
    layer.bias -= layer.weight.div_(SPREAD) @ MEAN
    return layer


def features(net, x):
    return net(torch.stack([(x[:, 0] - 101325) / 400, x[:, 2].clamp(min=1).log(), x[:, 3] * x[:, 4] * 400], 1))


def grid(side):
    return torch.stack([torch.arange(side * side) % side, torch.arange(side * side) // side]) + 0.5


def corners_to_boxes(fine, coarse, x):
    y = torch.cat([fine(x).flatten(2), coarse(F.avg_pool2d(x, 2)).flatten(2)], 2).sigmoid()
    centres, strides = torch.cat([grid(8), grid(4)], 1), tensor([32.0] * 64 + [64.0] * 16)
    first, last = centres - 4 * y[:, :2], centres + 4 * y[:, 2:4]
    return torch.cat([torch.cat([(first + last) / 2, last - first], 1) * strides, y[:, 4:]], 1)


def decoded_in_place(head, x):
    y = head(x).flatten(2).transpose(1, 2).clone()
    y[..., :2] = (y[..., :2] + grid(8).T) * 32
    y[..., 2:4] = y[..., 2:4].exp() * 32
    y[..., 4:] = y[..., 4:].sigmoid()
    return y


def written_into_zeros(head, x):
    y, result = head(x).sigmoid(), torch.zeros(1, 6, 8, 8)
    result[:, :4], result[:, 4:] = y[:, :4] * 640, y[:, 4:]
    return result


def chosen_by_channel(head, x):
    return torch.where(torch.arange(6).view(6, 1, 1) < 4, head(x) * 300, head(x).sigmoid())


def channels_last(head, x):
    gains = tensor([640, 640, 1, 1.0]).view(4, 1, 1)
    return (head(x).sigmoid() * gains).contiguous(memory_format=torch.channels_last)


def boxes_and_scores():
    return Formula(lambda head, x: torch.cat([head(x)[:, :4] * 320, head(x)[:, 4:].sigmoid()], 1), nn.Conv2d(8, 7, 1))


def detector(classes):
    return Formula(corners_to_boxes, nn.Conv2d(8, 4 + classes, 1), nn.Conv2d(8, 4 + classes, 1))


CASES = {  # The model, its inputs, and the output's axis of quantities.
    "norm_before_padding": (nn.Sequential(batch_norm(nn.BatchNorm1d), nn.Conv1d(6, 8, 3, padding=1)), series, None),
    "channels_last_input": (nn.Sequential(batch_norm(nn.BatchNorm2d), nn.Conv2d(6, 8, 3)), thermal_image, None),
    "scaler_in_the_weights": (nn.Sequential(trained_on_readings(), nn.ReLU(), nn.Linear(16, 3)), reading, None),
    "both_ends": (Formula(lambda net, x: net(standard(x)) * SPREAD + MEAN, mlp(6, 6)), reading, 1),
    "clamped": (Formula(lambda net, x: net(standard(x).clamp(-2, 2)), mlp(6, 4)), reading, None),
    "columns": (Formula(features, mlp(3, 3)), reading, None),
    "differences": (Formula(lambda c, x: c(x.diff() / SPREAD[:, None]), nn.Conv1d(6, 4, 3)), series, None),
    "means": (Formula(lambda net, x: net(standard(x.mean(2))), mlp(6, 4)), series, None),
    "peaks": (Formula(lambda net, x: net(standard(F.max_pool1d(x, 4).amin(2))), mlp(6, 4)), series, None),
    "integer_counts": (Formula(lambda net, x: net((x.float() - COUNTS[0]) / COUNTS[1]), mlp(6, 3)), counts, None),
    "two_levels_of_boxes": (detector(3), image, 1),
    "decoded_in_place": (Formula(decoded_in_place, nn.Conv2d(8, 8, 1)), image, 2),
    "written_into_zeros": (Formula(written_into_zeros, nn.Conv2d(8, 6, 1)), image, 1),
    "chosen_by_channel": (Formula(chosen_by_channel, nn.Conv2d(8, 6, 1)), image, 1),
    "channels_last_output": (Formula(channels_last, nn.Conv2d(8, 4, 1)), image, 1),
    "small_fractions": (Formula(lambda net, x: (net(standard(x)) + 3) * FRACTIONS / 6, mlp(6, 3)), reading, 1),
    "scaled_sigmoids": (Formula(lambda net, x: net(standard(x)).sigmoid() * FRACTIONS, mlp(6, 3)), reading, 1),
}


@pytest.mark.parametrize("target", ["cortex-m55", "ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("name", CASES)
def test_each_quantity_keeps_its_precision_in_int8(name, target):
    model, draw, axis = CASES[name]
    result = calibrated(model.eval().requires_grad_(False), draw, target, precision="a8w8", cpu_fallback="error")
    assert fresh_db(result, model, draw, axis) > 20
    assert result.report["delegates"] == 1 and not result.report["cpu_ops"]


def test_a_grid_does_not_become_a_constant_as_large_as_the_scores():
    few, many = (calibrated(detector(classes), image).report["flash_bytes"] for classes in (4, 104))
    assert many - few < 100 * 80


def test_units_are_restored_in_the_outputs_own_memory():
    model = Formula(lambda head, x: head(x) * SPREAD[:, None, None] + MEAN[:, None, None], nn.Conv2d(1, 6, 1))
    report = calibrated(model, lambda: (randn(1, 1, 32, 32),)).report
    assert report["strict_sqnr_db"] > 25 and report["planned_bytes"] < 1.5 * 6 * 32 * 32 * 4


def test_a_model_that_needs_no_units_gets_no_kernel_for_them():
    assert b"aten::" not in calibrated(mlp(6, 4).eval(), lambda: (randn(1, 6),)).pte
    assert b"aten::mul" in calibrated(boxes_and_scores(), image).pte


@pytest.mark.parametrize(
    "head",
    [
        lambda y: y.softmax(2),
        lambda y: y.log_softmax(2).exp(),
        lambda y: y.sigmoid().mean(1),
        lambda y: (y.softmax(2) + y.sigmoid()).amax(1) / 2,
        lambda y: y.exp() / y.exp().sum(2, keepdim=True),
    ],
    ids=["softmax", "log_softmax", "mean of frames", "ensemble", "written out"],
)
def test_a_rare_class_may_round_to_zero(head):
    model = Formula(lambda net, x: head(4 * net(x) - 4 * torch.arange(4)), mlp(6, 4))
    result = calibrated(model, lambda: (randn(1, 20, 6),), io="int8", cpu_fallback="error")
    assert result.report["strict_sqnr_of"] == "output 0"


def test_integer_inputs_and_outputs_keep_one_scale():
    model = boxes_and_scores()
    with pytest.raises(CheckError, match="Accuracy is low"):
        calibrated(model, image, io="int8")
    result = calibrated(model, image, io="int16")
    (output,) = result.report["outputs"]
    assert output["dtype"] == "int16" and output["scale"] > 0 and b"aten::" not in result.pte


@pytest.mark.parametrize(("shift", "is_clipped"), [(0, False), (0.5, True)])
def test_test_values_beyond_their_own_channels_range_are_counted(shift, is_clipped):
    model, test = Formula(lambda net, x: net(standard(x)), mlp(6, 4)), [reading() for _ in range(8)]
    test[0][0][0, 3] += shift
    warnings = calibrated(model, reading, test_data=test, min_sqnr=0).report["warnings"]
    assert any("clipped to their channel's range" in each for each in warnings) == is_clipped
