"""Trains the embedded example and writes arm/examples/digits/*.npz. Needs scikit-learn.

python -m tools.train_digits
"""

import importlib

import numpy as np
import torch

from arm.examples import DIGITS
from arm.examples.models import Digits

CALIBRATION_IMAGES, TEST_IMAGES, EPOCHS, BATCH = 64, 200, 30, 32


def main() -> None:
    torch.manual_seed(0)
    digits = importlib.import_module("sklearn.datasets").load_digits()  # optional
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]
    test, train = torch.arange(len(labels)).tensor_split([TEST_IMAGES])

    model = Digits()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(EPOCHS):
        for batch in train[torch.randperm(len(train))].split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()

    np.savez_compressed(DIGITS / "weights.npz", **{name: t.numpy() for name, t in model.state_dict().items()})
    np.savez_compressed(DIGITS / "calibration.npz", image=images[train[:CALIBRATION_IMAGES]].numpy())
    np.savez_compressed(DIGITS / "test.npz", image=images[test].numpy(), labels=labels[test].numpy())
    print(f"Held-out accuracy: {(model(images[test]).argmax(1) == labels[test]).float().mean():.1%}")


if __name__ == "__main__":
    main()
