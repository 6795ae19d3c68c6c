"""Convolutions, pooling and resizing."""

import torch
from torch import nn, randn
from torch.nn import functional as F

from arm.testing.cases.case import Case, distinct

torch.manual_seed(0)
LINE, IMAGE, VOLUME, LARGE = randn(2, 4, 13), randn(1, 4, 9, 10), randn(1, 4, 5, 6, 7), randn(1, 4, 21, 22)


def _resized(*forms):
    return lambda x: [F.interpolate(x, **form) for form in forms]


CASES = [
    Case("conv1d", nn.Conv1d(4, 6, 3, 2, 1), LINE),
    Case("conv1d_dilated", nn.Conv1d(4, 6, 3, padding=8, dilation=8), randn(1, 4, 37)),
    Case("conv1d_long_padding", nn.Conv1d(1, 2, 300, 4, 150), randn(1, 1, 320)),
    Case("conv1d_unbatched", nn.Conv1d(4, 2, 3, padding="same", padding_mode="circular"), LINE[0]),
    Case("conv2d", nn.Conv2d(4, 6, 3, padding=1), IMAGE),
    Case("conv2d_uneven", nn.Conv2d(4, 5, (2, 3), (3, 2), (0, 2), bias=False), randn(2, 4, 9, 10)),
    Case("conv2d_grouped", nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect"), IMAGE),
    Case("conv2d_large_stride", nn.Conv2d(4, 6, 7, 4, 3), LARGE),
    Case("conv2d_dilated", nn.Conv2d(4, 6, 3, padding=4, dilation=(4, 3)), LARGE),
    Case("conv2d_dilated_strided", nn.Conv2d(4, 6, 3, (2, 5), 2, 3), LARGE),
    Case("conv2d_varying_weights", lambda x, w, b: F.conv2d(x, w, b, 2, 1), IMAGE, randn(3, 4, 3, 3), randn(3)),
    Case("depthwise_varying_weights", lambda x, w: F.conv1d(x, w, dilation=2, groups=4), LINE, randn(4, 1, 3)),
    Case("depthwise", nn.Conv2d(4, 4, 3, 2, 1, groups=4), IMAGE),
    Case("depthwise_multiplier", nn.Conv2d(4, 8, 3, groups=4), IMAGE),
    Case("depthwise_large_stride", nn.Conv2d(4, 4, 5, (4, 5), 2, groups=4), LARGE),
    Case("depthwise_dilated", nn.Conv2d(4, 4, 3, padding=5, dilation=5, groups=4), LARGE),
    Case("conv3d", nn.Conv3d(4, 6, 3, (2, 1, 2), 1, groups=2), VOLUME),
    Case("conv_transpose1d", nn.ConvTranspose1d(4, 3, 8, 4, 2), LINE),
    Case("conv_transpose2d", nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), IMAGE),
    Case("conv_transpose2d_odd", nn.ConvTranspose2d(4, 6, (2, 3), (3, 1), (1, 0), (2, 0), 2, dilation=2), IMAGE),
    Case("conv_transpose3d", nn.ConvTranspose3d(4, 2, 2, 2), randn(1, 4, 2, 3, 3)),
    Case("conv_transpose_varying_weights", lambda x, w: F.conv_transpose1d(x, w, None, 2, 1), LINE, randn(4, 2, 3)),
    Case("pools_1d", lambda x: (F.max_pool1d(x, 3, 2, 1), F.avg_pool1d(x, 3, 2, 1), F.lp_pool1d(x, 2, 3)), LINE),
    Case("max_pool2d", lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True)), IMAGE),
    Case("max_pool2d_dilated", nn.MaxPool2d(3, 1, 1, 2), IMAGE),
    Case("max_pool2d_indices", nn.MaxPool2d(3, 2, 1, return_indices=True), distinct(1, 2, 5, 6)),
    Case(
        "pools_large_stride", lambda x: (F.max_pool2d(x, 5, 4, 2), F.avg_pool2d(x, 5, 4, 2), F.avg_pool2d(x, 7)), LARGE
    ),
    Case("avg_pool2d", lambda x: (F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True, False)), IMAGE),
    Case("avg_pool2d_divisor", nn.AvgPool2d(2, divisor_override=3), IMAGE[0]),
    Case("pools_3d", lambda x: (F.max_pool3d(x, 3, 2, 1), F.avg_pool3d(x, 2), F.lp_pool3d(x, 2, 2)), VOLUME),
    Case("adaptive_1d", lambda x: (F.adaptive_avg_pool1d(x, 5), F.adaptive_max_pool1d(x, 5)), LINE),
    Case("adaptive_avg_2d", lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (4, 12))], IMAGE + 1),
    Case("adaptive_max_2d", lambda x: [F.adaptive_max_pool2d(x, size) for size in (1, (3, 5), 4)], IMAGE),
    Case("adaptive_3d", lambda x: (F.adaptive_avg_pool3d(x, (2, 3, 4)), F.adaptive_max_pool3d(x, 2)), VOLUME),
    Case("nearest", _resized({"scale_factor": 2}, {"scale_factor": 3}, {"size": (5, 13)}), IMAGE),
    Case("nearest_exact", _resized({"scale_factor": 1.5, "mode": "nearest-exact"}, {"size": 4, "mode": "area"}), IMAGE),
    Case("bilinear", _resized(*({"scale_factor": f, "mode": "bilinear"} for f in (2, 3, 0.5))), IMAGE),
    Case("bilinear_corners", nn.UpsamplingBilinear2d((17, 14)), IMAGE),
    Case(
        "bicubic", _resized({"size": 12, "mode": "bicubic"}, {"size": 4, "mode": "bilinear", "antialias": True}), IMAGE
    ),
    Case("bicubic_antialiased", _resized({"size": 5, "mode": "bicubic", "antialias": True}), IMAGE),
    Case(
        "resize_1d",
        _resized({"scale_factor": 2}, {"size": 9, "mode": "nearest-exact"}, {"size": 20, "mode": "linear"}),
        LINE,
    ),
    Case("nearest_exact_3d", _resized({"size": 4, "mode": "nearest-exact"}), VOLUME),
    Case("resize_3d", _resized({"scale_factor": 2}, {"size": (3, 8, 8), "mode": "trilinear"}), VOLUME),
]
