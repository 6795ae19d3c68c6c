"""The trained silero-vad as a module that keeps its state in buffers, and how often a program agrees with it."""

from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import arm
from arm.testing.real_data import RATE, packaged

CHUNK, _OVERLAP, _HOP = 512, 64, 128


def published() -> torch.jit.ScriptModule:
    return torch.jit.load(packaged("silero_vad/data/silero_vad.jit", "silero-vad"))  # type: ignore[no-any-return]


class VoiceDetector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = {name: each.clone() for name, each in published()._model.state_dict().items()}
        self.cell = nn.LSTMCell(128, 128)
        self.cell.load_state_dict({name: self.weights[f"decoder.rnn.{name}"] for name in self.cell.state_dict()})
        self.tail, self.hidden, self.memory = (nn.Buffer(torch.zeros(1, size)) for size in (_OVERLAP, 128, 128))

    def convolve(self, x: Tensor, name: str, stride: int = 1) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        return F.conv1d(x, weight, self.weights[f"{name}.bias"], stride, weight.shape[2] // 2)

    def forward(self, chunk: Tensor) -> Tensor:
        sound = F.pad(torch.cat([self.tail, chunk], 1)[:, None], (0, _OVERLAP), "reflect")
        real, imaginary = F.conv1d(sound, self.weights["stft.forward_basis_buffer"], stride=_HOP).chunk(2, 1)
        x = (real**2 + imaginary**2).sqrt()
        for at, stride in enumerate((1, 2, 2, 1)):
            x = self.convolve(x, f"encoder.{at}.reparam_conv", stride).relu()
        hidden, memory = self.cell(x[..., 0], (self.hidden, self.memory))
        for state, new in ((self.tail, chunk[:, -_OVERLAP:]), (self.hidden, hidden), (self.memory, memory)):
            state.copy_(new)
        return self.convolve(hidden.relu()[..., None], "decoder.decoder.2").sigmoid()[..., 0]


def chunks(folder: Path) -> Tensor:
    """Of its clips in a row, each followed by a second of faint noise."""
    generator, parts = torch.Generator().manual_seed(0), list[Tensor]()
    for path in sorted(folder.glob("*.wav")):
        parts += (
            torch.from_numpy(soundfile.read(path, dtype="float32")[0]),
            torch.randn(RATE, generator=generator) / 500,
        )
    return torch.cat(parts).unfold(0, CHUNK, CHUNK)[:, None]


def compiled(clips: Path) -> arm.Result:
    samples = chunks(clips)
    return arm.compile(VoiceDetector(), (samples[0],), "ethos-u55-128", calibration_data=samples)


@torch.no_grad()
def agreement(result: arm.Result, sound: Tensor) -> float:
    """The share of decisions on the simulator that are those of the model as it is published."""
    model, session = published(), arm.Session(result, "simulator")
    return sum(bool((model(x, RATE) > 0.5) == (session.run(x)[0] > 0.5)) for x in sound) / len(sound)
