"""Run as a script, this saves depths of 1000 to 1630 millimetres as a 16-bit PNG, whose low bytes must arrive."""

import numpy as np
import torch
from torch import nn


class PlusOne(nn.Module):
    def forward(self, depth):
        return depth + 1


ModelUnderTest = PlusOne()
ModelInputs = (torch.zeros(1, 1, 8, 8, dtype=torch.int16),)

if __name__ == "__main__":
    from PIL import Image

    Image.fromarray((np.arange(64).reshape(8, 8) * 10 + 1000).astype(np.uint16)).save("depth.png")
