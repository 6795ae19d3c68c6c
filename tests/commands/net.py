"""The small models and data that the commands are given."""

import torch

NET = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(64, 5)

    def forward(self, image):
        x = self.conv(image).relu()
        return self.head(x.flatten(1))

torch.manual_seed(1)
ModelUnderTest = Net()
ModelInputs = (torch.rand(1, 3, 6, 6),)
Bright = (ModelInputs[0] * 3,)
"""
FORMULA = """\
import torch
class Formula(torch.nn.Module):
    def forward(self, x):
        return {}
ModelUnderTest, ModelInputs = Formula(), (torch.randn(1, 32),)
"""
DATA = torch.rand(8, 3, 6, 6, generator=torch.Generator().manual_seed(2))


def sqnr(expected, actual):
    return 10 * torch.log10(expected.square().sum() / (expected - torch.as_tensor(actual)).square().sum())
