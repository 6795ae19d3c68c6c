"""Tones over 40 dB of loudness give a power spectrum that 16 bits cannot hold."""

import torch
from torch import nn

torch.manual_seed(0)
WINDOW, MEL = torch.hann_window(128), (1 - (torch.arange(65) - torch.linspace(2, 60, 16)[:, None]).abs() / 4).relu()


class Spotter(nn.Conv1d):
    def forward(self, sound):
        power = torch.stft(sound, 128, 64, window=WINDOW, return_complex=True).abs() ** 2
        return super().forward(((MEL @ power + 1e-6).log() + 6) / 4)


def samples(count):
    pitches, gains = 2 * torch.rand(count, 1, 1), 0.6 * 0.01 ** torch.rand(count, 1, 1)
    return [(x,) for x in gains * ((pitches * torch.arange(1024)).sin() + 0.05 * torch.randn(count, 1, 1024))]


ModelUnderTest, ModelInputs = Spotter(16, 8, 3).eval(), samples(1)[0]
