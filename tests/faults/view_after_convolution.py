"""A view that only row-major memory allows. It must compile though a Cortex-M program takes its image channels-last."""

import torch
from torch import nn

torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.head = nn.Conv2d(3, 5, 3), nn.Linear(5 * 4 * 6, 3)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.features(image).relu()
        return self.head(features.view(len(features), -1))


ModelUnderTest = Classifier().eval()
ModelInputs = (torch.randn(1, 3, 6, 8),)
