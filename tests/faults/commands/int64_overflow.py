"""A hash of two tokens passes 2**31, so its arithmetic must stay in int64 on the CPU."""

import torch
from torch import nn


class Bigrams(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(97, 4)

    def forward(self, tokens):
        return self.table((tokens[:, :-1] * 1000003 + tokens[:, 1:]) % 97)


ModelUnderTest = Bigrams()
ModelInputs = (torch.randint(5000, (1, 6)),)
