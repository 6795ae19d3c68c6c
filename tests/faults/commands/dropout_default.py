"""F.dropout is on by default, whatever the model's mode. The error must say to pass training=self.training."""

import torch
from torch import nn


class Net(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.2)


ModelUnderTest = Net(6, 6)
ModelInputs = (torch.randn(1, 6),)
