import sys

import torch
from layers.net import Net


def ramps(count):
    rising = torch.randint(2, (count,))
    return (2 * rising - 1).view(-1, 1, 1) * torch.linspace(-1, 1, 16) + 0.3 * torch.randn(count, 1, 16), rising


torch.manual_seed(0)
net = Net()
for _ in range(50):
    samples, rising = ramps(32)
    gradients = torch.autograd.grad(torch.nn.functional.cross_entropy(net(samples), rising), [*net.parameters()])
    for parameter, gradient in zip(net.parameters(), gradients):
        parameter.data -= 0.1 * gradient

for content, path in zip((net.state_dict(), ramps(32)[0], ramps(20)), sys.argv[1:], strict=True):
    torch.save(content, path)
