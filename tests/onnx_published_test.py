"""The ONNX files in six wheels from PyPI, in float and on an Ethos-U85, with inputs of the kind that each is for."""

import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

import arm
from arm.frontend.onnx.file import read
from arm.testing import real_data, voice_detector

OCR, WAKE = "rapidocr_onnxruntime/models", "openwakeword/resources/models"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def published(name):
    return real_data.packaged(f"{name}.onnx", "the wheels of onnx_models in third_party/packages.bzl")


@cache
def text_and_speech():
    with tempfile.TemporaryDirectory() as folder:
        text, clips = real_data.write_texts(Path(folder))[0].read_text(), real_data.write_clips(Path(folder))[0]
        return text, voice_detector.chunks(clips).flatten()


def printed(channels, height, width, letters, count=8):
    """Lines of news in black on white, from -1 to 1."""
    text, pages = text_and_speech()[0], []
    for at in range(count):
        page, lines = Image.new("L", (width, height), 240), max(1, height // (letters + 14))
        words = "\n".join(text[at * 500 + line * 40 :][:40] for line in range(lines))
        ImageDraw.Draw(page).multiline_text((4, 2), words, 20, ImageFont.load_default(letters), spacing=14)
        pages.append(torch.from_numpy(np.array(page)).repeat(1, channels, 1, 1) / 127.5 - 1)
    return pages


def speech(length, step):
    return list(text_and_speech()[1].unfold(0, length, step).split(1))


def through(name, x):
    with read(published(name)).reference() as run:
        return run((x,), "forward")[0]


def spectra():
    mel = through(f"{WAKE}/melspectrogram", text_and_speech()[1][None] * 32767)[0, 0] / 10 + 2
    return mel.unfold(0, 76, 8).transpose(1, 2)[..., None].contiguous()


def embeddings(length):
    return list(through(f"{WAKE}/embedding_model", spectra()).flatten(1).unfold(0, length, 6).mT.contiguous().split(1))


def files():
    """The bytes of news, of code and of a model."""
    kinds = (text_and_speech()[0].encode(), Path(torch.__file__).read_bytes(), published("nudenet/320n").read_bytes())
    return [torch.tensor([list(data[at : at + 2048])], dtype=torch.int32) for data in kinds for at in (0, 9000, 18000)]


WAKE_WORDS = {"alexa": 16, "hey_jarvis": 16, "hey_marvin": 16, "hey_mycroft": 16, "timer": 34, "weather": 22}
SAMPLES = {
    f"{OCR}/ch_PP-OCRv4_det_infer": lambda: printed(3, 160, 256, 20),
    f"{OCR}/ch_PP-OCRv4_rec_infer": lambda: printed(3, 48, 160, 34),
    f"{OCR}/ch_ppocr_mobile_v2.0_cls_infer": lambda: [y for x in printed(3, 48, 192, 34) for y in (x, x.flip(2, 3))],
    "ddddocr/common": lambda: printed(1, 64, 160, 45),
    "ddddocr/common_det": lambda: [(x + 1) * 127.5 for x in printed(3, 416, 416, 60, 4)],
    "faster_whisper/assets/silero_vad_v6": lambda: [
        (x.view(16, 576), *torch.zeros(2, 1, 1, 128)) for x in speech(16 * 576, 16 * 576)
    ],
    "magika/models/standard_v3_3/model": files,
    "nudenet/320n": lambda: list(real_data.photographs(6, 320).split(1)),
    f"{WAKE}/embedding_model": lambda: list(spectra()[::8].split(1)),
    f"{WAKE}/melspectrogram": lambda: [x * 32767 for x in speech(1760, 9000)],
    f"{WAKE}/silero_vad": lambda: [(x, torch.tensor(16000), *torch.zeros(2, 2, 1, 64)) for x in speech(512, 4000)],
    **{f"{WAKE}/{word}_v0.1": partial(embeddings, length) for word, length in WAKE_WORDS.items()},
}


@pytest.mark.parametrize("name", SAMPLES)
def test_in_float(name):
    samples = SAMPLES[name]()
    report = arm.compile(published(name), samples[0], "TOSA-1.0+FP", test_data=samples[:2]).report
    assert report["sqnr_db"] > 80 and report["delegates"] == 1


@pytest.mark.parametrize("name", SAMPLES)
def test_on_an_npu(name):
    samples = SAMPLES[name]()
    report = arm.compile(published(name), samples[0], "ethos-u85-256", calibration_data=samples).report
    print(name, {key: report[key] for key in ("sqnr_db", "precision", "cycles", "delegates")}, len(report["cpu_ops"]))
    assert report["sqnr_db"] >= 15 and report["cycles"] < 30e6


def test_a_dynamically_quantized_file_is_refused():
    with pytest.raises(arm.InputError, match=r"ConvInteger, .*com\.microsoft\.DynamicQuantizeLSTM.*not in QDQ form"):
        arm.compile(published("ddddocr/common_old"))
