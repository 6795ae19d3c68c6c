"""Two slices of one tensor are joined again after one has grown 320 times, and int16 is not allowed."""

import torch
from torch import nn

torch.manual_seed(0)


class Head(nn.Conv2d):
    def forward(self, x):
        boxes, scores = super().forward(x).sigmoid().split([4, 3], 1)
        return torch.cat([320 * boxes, scores], 1)


ModelUnderTest, ModelInputs = Head(8, 7, 1).eval(), (torch.randn(1, 8, 6, 6),)
OPTIONS, CHANNELS = {"precision": "a8w8"}, 1
