"""Trained models doing their tasks on real data. It downloads them; the language models are cut to two layers."""

import json
import shutil

import pytest
import transformers

from arm import aot_compiler, run
from arm.frontend.pretrained.speech import word_errors, words_of
from arm.testing import real_data, voice_detector

U85 = ["-t", "ethos-u85-256", "--memory_mode", "Dedicated_Sram_384KB", "-q", "-d"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return real_data.write_texts(tmp_path_factory.mktemp("texts"))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return real_data.write_clips(tmp_path_factory.mktemp("clips"))


def report_of(command, folder, *arguments):
    assert command.main(list(map(str, (*arguments, "--report", folder / "report.json")))) == 0
    return json.loads((folder / "report.json").read_text())


def compiled(folder, model, calibration, test, *flags):
    data = "--calibration_data", calibration, "--test_data", test
    return report_of(aot_compiler, folder, "-m", model, *U85, *data, "-o", folder / "model.pte", *flags)


def two_layers(name, folder):
    transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def test_smollm2_is_whole_on_the_npu_and_a_loss_buys_flash_and_cycles(texts, tmp_path):
    model = two_layers("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "cut")
    plain = compiled(tmp_path, model, *texts, "--context=32")
    assert plain["delegates"] == 2 and len(plain["cpu_ops"]) == 1 and plain["top1_agreement"] > 0.9
    assert plain["task"]["compiled"] == pytest.approx(plain["task"]["float"], rel=0.03)
    assert plain["methods"]["prefill"]["cycles"] / 16 < 0.25 * plain["cycles"]
    lossy = compiled(tmp_path, model, *texts, "--context=32", "--max_loss=5")
    assert lossy["top1_agreement"] > 0.8 and lossy["cycles"] < plain["cycles"]
    assert lossy["flash_bytes"] < 0.95 * plain["flash_bytes"]


def test_another_architecture_continues_a_prompt_as_its_float_model_does(texts, tmp_path):
    model, prompt = two_layers("distilbert/distilgpt2", tmp_path / "cut"), "The capital of France is"
    report = compiled(tmp_path, model, *texts, "--context=32")
    assert report["delegates"] == 2 and report["top1_agreement"] > 0.9
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(tokenizer.decode(report["prefix_tokens"]) + prompt, return_tensors="pt")
    made = transformers.AutoModelForCausalLM.from_pretrained(model).generate(**tokens, max_new_tokens=2)
    ran = report_of(run, tmp_path, tmp_path / "model.pte", "--prompt", prompt, "--max_tokens=2")
    assert ran["engine"] == "simulator" and ran["text"] == tokenizer.decode(made[0, -2:])


def test_whisper_transcribes_a_speaker_whom_calibration_did_not_hear(clips, tmp_path):
    clip = min(clips[1].glob("*.wav"), key=lambda path: path.stat().st_size)
    (few := tmp_path / "few").mkdir()
    for path in sorted(clips[0].iterdir())[4:6]:
        shutil.copy(path, few)
    report = compiled(tmp_path, "hf:openai/whisper-tiny", few, clip)
    assert report["task"]["compiled"] <= report["task"]["float"] < 0.3 and report["ram_bytes"] < 32e6
    text = report_of(run, tmp_path, tmp_path / "model.pte", "--model_input", clip)["text"]
    said = words_of(clip.with_suffix(".txt").read_text())
    assert word_errors(words_of(text), said) / len(said) == pytest.approx(report["task"]["compiled"])


def test_a_classifier_of_text_makes_its_float_models_choices(texts, tmp_path):
    name = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    (few := tmp_path / "few.txt").write_text("\n".join(texts[0].read_text().splitlines()[:32]))
    report = compiled(tmp_path, name, few, texts[1], "--context=32")
    assert report["delegates"] == 1 and report["task"]["metric"] == "top-1 agreement"
    assert report["task"]["compiled"] > 0.9


def test_the_voice_detector_agrees_on_loud_and_on_quiet_speech(clips):
    result, sound = voice_detector.compiled(clips[0]), voice_detector.chunks(clips[1])[:400]
    assert result.report["delegates"] == 1
    assert voice_detector.agreement(result, sound) >= 0.98 and voice_detector.agreement(result, sound / 10) >= 0.95
