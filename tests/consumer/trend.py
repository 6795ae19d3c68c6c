import os

import torch
from layers.net import Net

ModelUnderTest = Net()
ModelUnderTest.load_state_dict(torch.load(os.environ["WEIGHTS"]))
ModelInputs = (torch.linspace(-1, 1, 16).view(1, 1, 16),)
