import torch

ModelUnderTest, ModelInputs = torch.nn.Linear(16, 4), (torch.linspace(-1, 1, 16),)
