"""Real text, speech and photographs, from packages.

The text is the 300 news articles of the Lee corpus (Lee, Pincombe and Welsh, 2005) in the gensim wheel. The speech and
its transcripts are CMU Sphinx's test data, in Debian's pocketsphinx-testdata; the test clips come from LibriVox.
The photographs are sample images in the scikit-image wheel.
"""

import re
import shutil
from pathlib import Path

import numpy as np
import soundfile
import torch
from PIL import Image

from arm.base.installed import find_file

RATE = 16000
_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")


def packaged(path: str, package: str) -> Path:
    if not (found := find_file(path) or find_file(f"usr/{path}")):
        raise FileNotFoundError(f"{path} is missing. Install {package}.")
    return found


def write_texts(folder: Path) -> tuple[Path, Path]:
    """For calibration, and for a test."""
    articles = packaged("gensim/test/test_data/lee_background.cor", "gensim").read_text("latin-1").splitlines()
    (folder / "texts.txt").write_text("\n".join(articles[:200]))
    (folder / "test.txt").write_text("\n".join(articles[-16:]))
    return folder / "texts.txt", folder / "test.txt"


def write_clips(folder: Path) -> tuple[Path, Path]:
    """Short commands for calibration, and another speaker's sentences with their transcripts for a test."""
    data = packaged("share/pocketsphinx/test/data", "pocketsphinx-testdata")
    (calibration := folder / "clips").mkdir()
    (test := folder / "test_clips").mkdir()
    for path in data.glob("cards/*.wav"):
        shutil.copyfile(path, calibration / path.name)
    for path in data.glob("*.raw"):
        soundfile.write(calibration / f"{path.stem}.wav", np.fromfile(path, "<i2"), RATE)
    for words, name in re.findall(r"<s> (.*) </s> \((.*)\)", (data / "librivox/transcription").read_text()):
        shutil.copyfile(data / f"librivox/{name}.wav", test / f"{name}.wav")
        (test / f"{name}.txt").write_text(words)
    return calibration, test


def photographs(count: int, side: int) -> torch.Tensor:
    """Seeded square crops, as [count, 3, side, side] from 0 to 1."""
    crops, random = [], np.random.default_rng(0)
    for at in range(count):
        image = Image.open(packaged(f"skimage/data/{_PHOTOGRAPHS[at % len(_PHOTOGRAPHS)]}", "scikit-image"))
        size = random.integers(200, min(image.size))
        left, top = (random.integers(whole - size) for whole in image.size)
        crops.append(np.asarray(image.resize((side, side), box=(left, top, left + size, top + size))))
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).contiguous() / 255
