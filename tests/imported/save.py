"""Saves a small model of each imported format in the folder that is named."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from arm.testing.tflite_cases import CASES
from arm.testing.tflite_files import Net

if __name__ == "__main__":
    torch.manual_seed(0)
    folder, x = Path(sys.argv[1]), torch.randn(1, 3, 8, 8)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval()
    np.save(folder / "example.npy", x.numpy())
    torch.jit.trace(model, x).save(folder / "net.pt")
    torch.onnx.export(model, (x,), folder / "net.onnx", dynamo=False)
    net = Net(("int8", 0.05, -7))
    net.gives(CASES["CONV_2D"][0](net)).save(folder)
