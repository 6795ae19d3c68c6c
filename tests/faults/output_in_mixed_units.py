"""A gain turns four channels of a sigmoid into pixels, and leaves three as scores."""

import torch
from torch import nn

torch.manual_seed(0)


class Head(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).sigmoid() * torch.tensor([320.0] * 4 + [1.0] * 3)[:, None, None]


ModelUnderTest, ModelInputs = Head(8, 7, 1).eval(), (torch.randn(1, 8, 6, 6),)
CHANNELS = 1
