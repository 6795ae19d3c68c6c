import torch

ModelUnderTest = torch.nn.AvgPool2d(2)
ModelInputs = (torch.randn(1, 4, 8, 8),)
