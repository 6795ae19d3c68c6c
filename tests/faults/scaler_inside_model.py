"""The model standardizes its own input, whose columns are in pascals, degrees, percent, g and volts."""

import torch
from torch import nn

torch.manual_seed(0)
MEAN, DEVIATION = torch.tensor([101325, 21, 45, 0, 0, 3.3]), torch.tensor([400, 4, 12, 0.05, 0.05, 0.1])


class Station(nn.Sequential):
    def forward(self, readings):
        return super().forward((readings - MEAN) / DEVIATION)


def samples(count):
    return [(torch.normal(MEAN, DEVIATION)[None],) for _ in range(count)]


ModelUnderTest, ModelInputs = Station(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 4)).eval(), samples(1)[0]
