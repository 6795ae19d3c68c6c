import torch
import torchao.quantization.pt2e  # noqa: F401

ModelUnderTest, ModelInputs = torch.nn.Linear(16, 4), (torch.linspace(-1, 1, 16),)
