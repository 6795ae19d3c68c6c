import torch
from torch import nn


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(4, 8, 3), nn.Linear(8, 3)
        self.register_buffer("past", torch.randn(1, 4, 2))

    def forward(self, x):
        window = torch.cat([self.past, x], 2)
        self.past.copy_(window[..., -2:])
        return self.head(self.conv(window).relu().mean(2)).softmax(-1)


ModelUnderTest = Stream().eval()
ModelInputs = (torch.randn(1, 4, 6),)
