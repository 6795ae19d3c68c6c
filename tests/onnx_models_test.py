"""Trained ONNX and TorchScript models are one delegate, and reach 15 dB on real data that calibration did not see."""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import arm
from arm.frontend.onnx.file import read
from arm.testing import real_data, resnet, voice_detector

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def whole(path, target, calibration, test, **options):
    """The CPU may only narrow int64 inputs."""
    result = arm.compile(path, calibration[0], target, calibration_data=calibration, test_data=test, **options)
    report = result.report
    print({key: report[key] for key in ("sqnr_db", "precision", "cycles", "ram_bytes")})
    assert report["delegates"] == 1 and all("int64" in each["reason"] for each in report["cpu_ops"])
    assert report["checked_on"] == "test" and report["sqnr_db"] >= 15
    return result


def test_minilm(tmp_path):
    name = "Xenova/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encoded(path, count):
        texts = [" ".join(line.split()[: 6 + 3 * at % 30]) for at, line in enumerate(path.read_text().splitlines())]
        options = {"padding": "max_length", "truncation": True, "max_length": 32, "return_tensors": "pt"}
        return [dict(tokenizer(text, **options)) for text in texts[:count]]

    calibration, test = map(encoded, real_data.write_texts(tmp_path), (32, 8))
    path = hf_hub_download(name, "onnx/model.onnx")
    result = whole(path, "ethos-u85-256", calibration, test, memory_mode="Dedicated_Sram_384KB")
    assert result.report["cycles"] < 6e6


def test_resnet18(tmp_path):
    images = list(resnet.images(20).split(1))
    torch.onnx.export(resnet.resnet18(), (images[0],), tmp_path / "resnet18.onnx", dynamo=False)
    whole(tmp_path / "resnet18.onnx", "ethos-u55-128", images[:16], images[16:])


def test_resnet18_traced(tmp_path):
    images = list(resnet.images(20).split(1))
    torch.jit.trace(resnet.resnet18(), images[0]).save(tmp_path / "resnet18.pt")
    whole(tmp_path / "resnet18.pt", "ethos-u55-128", images[:16], images[16:])


def test_silero_vad(tmp_path):
    path = real_data.packaged("silero_vad/data/silero_vad.onnx", "silero-vad")

    def streamed(run, sound):
        """The inputs of each call, and its decision."""
        state, tail, calls = torch.zeros(2, 1, 128), torch.zeros(1, 64), {}
        for chunk in sound:
            inputs = (torch.cat([tail, chunk], 1), state, torch.tensor(real_data.RATE))
            speech, state = run(*inputs)
            calls[inputs], tail = bool(speech > 0.5), chunk[:, -64:]
        return calls

    sound, other = map(voice_detector.chunks, real_data.write_clips(tmp_path))
    with read(path).reference() as published:
        calibration, wanted = (streamed(lambda *x: published(x, "forward"), each) for each in (sound, other[:300]))
    result = whole(path, "ethos-u55-128", list(calibration), list(wanted))
    got = streamed(arm.Session(result, "builtin").run, other[:300])
    agreement = sum(a == b for a, b in zip(got.values(), wanted.values())) / len(wanted)
    print(f"agreement {agreement:.3f}")
    assert agreement >= 0.97 and 0.1 < sum(wanted.values()) / len(wanted) < 0.95
