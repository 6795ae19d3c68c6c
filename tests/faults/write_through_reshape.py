"""The reshape is a view of row-major memory but a copy of channels-last memory, where the write would be lost."""

import torch
from torch import nn

torch.manual_seed(0)


class Blanked(nn.Conv2d):
    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = super().forward(image)
        features.reshape(-1)[:40] = 0
        return features


ModelUnderTest = Blanked(3, 4, 3).eval()
ModelInputs = (torch.randn(1, 3, 6, 8),)
