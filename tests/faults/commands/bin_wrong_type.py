"""Run as a script, this saves the same rows as bare float64 in cal.bin, which must be refused, and in test.npz."""

import numpy as np
import torch
from torch import nn

ModelUnderTest = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
ModelInputs = (torch.randn(1, 4),)

if __name__ == "__main__":
    rows = np.random.default_rng(0).normal(size=(20, 4))
    rows.astype(np.float32).astype(np.float64).tofile("cal.bin")
    np.savez("test.npz", rows)
