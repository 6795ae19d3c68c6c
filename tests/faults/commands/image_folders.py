"""Run as a script, this makes a folder for each colour. The green pictures are .bmp, and must count as a class."""

import os

import torch
from torch import nn


class Colour(nn.Module):
    def forward(self, x):
        return x.mean((2, 3)).flip(1)


ModelUnderTest = Colour()
ModelInputs = (torch.rand(1, 3, 8, 8),)

if __name__ == "__main__":
    from PIL import Image

    for colour, kind in (("blue", "png"), ("green", "bmp"), ("red", "png")):
        os.makedirs(f"colours/{colour}", exist_ok=True)
        for i in range(3):
            Image.new("RGB", (8, 8), colour).save(f"colours/{colour}/{i}.{kind}")
