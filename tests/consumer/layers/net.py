from torch import nn


class Net(nn.Module):
    """Tells whether 16 samples of a sensor fall (0) or rise (1)."""

    def __init__(self):
        super().__init__()
        self.filter = nn.Conv1d(1, 4, 3)
        self.head = nn.Linear(4 * 14, 2)

    def forward(self, samples):
        return self.head(self.filter(samples).relu().flatten(1))
