"""Reads WAV and FLAC clips as the waveforms that a model takes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from arm.base.errors import InputError
from arm.base.installed import needing
from arm.frontend.arrays import describe, reading
from arm.frontend.files import MAX_DATA_BYTES, check_file
from arm.frontend.signature import Signature, squeezed


def rate_for(clips: Sequence[Path], signature: Signature, warn: Callable[[str], None]) -> int:
    """The model's rate. If that is unknown the clips' own will do, where their length bears it out."""
    facts = {path: _facts(path) for path in clips}
    length = max(_layout(path, signature, each.channels)[0] for path, each in facts.items())
    rate = signature.sample_rate or int(facts[clips[0]].samplerate)
    odd = [path for path, each in facts.items() if round(each.frames * rate / each.samplerate) != length]
    if not signature.sample_rate:
        fix = "Give the rate that the model was trained at with --sample_rate."
        for path in (path for path, each in facts.items() if each.samplerate != rate):
            raise InputError(f"{path}: it is at {facts[path].samplerate} Hz, but {clips[0]} is at {rate} Hz. {fix}")
        if len(odd) == len(facts) and length != rate:
            cause = f"it has {facts[odd[0]].frames:,} samples at {rate} Hz, but the model takes {length:,}"
            raise InputError(f"{odd[0]}: {cause} at a rate that is not known. {fix}")
    if odd:
        warn(
            f"{len(odd)} of {len(facts)} clips, such as {odd[0]}, are not {length:,} samples long at {rate} Hz. "
            "A short one is filled with silence, and a long one is cut into windows."
        )
    return rate


def read_sound(path: Path, signature: Signature, rate: int) -> torch.Tensor:
    """A batch of windows in a row. A last one that would be mostly silence is left out."""
    example, (length, channels) = signature.examples[0], _layout(path, signature, _facts(path).channels)
    batch = torch.from_numpy(_in_windows(_read(path, rate, is_mono=channels == 1), length))
    batch = batch if squeezed(example.shape)[:1] == (length,) else batch.transpose(1, 2)
    if not example.is_floating_point():
        batch = (batch * 32768).round().clamp(-32768, 32767).to(torch.int16)
    return batch.reshape(-1, *example.shape)


def read_mono(path: Path, rate: int) -> Any:
    _facts(path)
    return _read(path, rate, is_mono=True)[:, 0]


def read_windows(path: Path, rate: int, length: int) -> Any:
    """All of the sound, with silence after it."""
    sound = read_mono(path, rate)
    return _in_windows(np.pad(sound, (0, -len(sound) % length)), length)


def _in_windows(sound: Any, length: int) -> Any:
    windows = np.zeros((max(1, round(len(sound) / length)) * length, *sound.shape[1:]), np.float32)
    windows[: len(sound)] = sound[: len(windows)]
    return windows.reshape(-1, length, *sound.shape[1:])


def _read(path: Path, rate: int, is_mono: bool) -> Any:
    soundfile, soxr = _libraries()
    with reading(path), path.open("rb") as file:
        sound, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    sound = sound.mean(1, keepdims=True) if is_mono else sound
    return sound if own_rate == rate else soxr.resample(sound, own_rate, rate)


def _layout(path: Path, signature: Signature, channels: int) -> tuple[int, int]:
    """The length and the channels of the model's input."""
    example = signature.examples[0]
    *fewer, length = sorted(squeezed(example.shape)) or [1]
    if fewer not in ([], [channels]):
        cause = (
            f"the model takes {describe(example)}, which is not a waveform of {channels} channel{'s' * (channels > 1)}"
        )
        raise InputError(f"{path}: {cause}. If it takes features, compute them as in training and save those.")
    if not example.is_floating_point() and example.dtype != torch.int16:
        raise InputError(f"{path}: sound is read as floats or int16, not {describe(example)}. Save it as a .npy file.")
    return length, channels if fewer else 1


def _facts(path: Path) -> Any:
    check_file(path, MAX_DATA_BYTES)
    with reading(path), path.open("rb") as file:
        facts = _libraries()[0].info(file)
    if not facts.frames:
        raise InputError(f"{path}: the clip is empty. Record it again, or remove it.")
    return facts


def _libraries() -> tuple[Any, Any]:
    with needing("Reading sound", "soundfile and soxr"):
        import soundfile  # optional
        import soxr  # optional

    return soundfile, soxr
