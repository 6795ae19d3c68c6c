import torch

ModelUnderTest, ModelInputs = torch.nn.ReLU(), (torch.linspace(-1, 1, 16),)
