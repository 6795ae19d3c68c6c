"""A linear layer over a whole feature map has more inputs than one NPU operation takes. It must run there in parts."""

import torch
from torch import nn

torch.manual_seed(0)

OPTIONS = {"cpu_fallback": "error"}
ModelUnderTest = nn.Sequential(nn.Conv2d(2, 23, 1), nn.ReLU(), nn.Flatten(), nn.Linear(23 * 55 * 57, 3)).eval()
ModelInputs = (torch.randn(1, 2, 55, 57),)
