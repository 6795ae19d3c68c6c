"""Strided writes put each keypoint's column and row in pixels beside its visibility."""

import torch
from torch import nn

torch.manual_seed(0)


class Pose(nn.Conv2d):
    def forward(self, x):
        points, cells = super().forward(x).flatten(2).clone(), torch.arange(64)
        for first, place in enumerate((cells % 8, cells // 8)):
            points[:, first::3] = 32 * (points[:, first::3] + place)
        points[:, 2::3] = points[:, 2::3].sigmoid()
        return points


ModelUnderTest, ModelInputs = Pose(8, 15, 1).eval(), (torch.randn(1, 8, 8, 8),)
CHANNELS = 1
