"""Pretrained encoders from Hugging Face, unedited. Their outliers leave nothing of the result in plain int8."""

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import arm

SUBJECTS = ("The old ferry", "A sensor in the barn", "My neighbour", "Nobody", "This cheap microphone")
PREDICATES = ("wakes up at dawn.", "never heard the storm coming over the hills.", "works.", "costs more, I think!")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"])
def test_an_encoder_comes_out_right(name, target):
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    texts = [f"{subject} {predicate}" for subject in SUBJECTS for predicate in PREDICATES]
    encoded = (tokenizer(text, padding="max_length", max_length=20, return_tensors="pt") for text in texts)
    samples = [(each["input_ids"], each["attention_mask"]) for each in encoded]
    result = arm.compile(model, samples[0], target, calibration_data=samples[:16], test_data=samples[16:])
    print(name, target, result.report["sqnr_db"], "dB")
    assert result.report["delegates"] == 1 and result.report["sqnr_db"] > 15
    with torch.no_grad():
        wanted = model(*samples[-1])[0].mean(1)
    assert torch.cosine_similarity(result.run(*samples[-1])[0].mean(1), wanted) > 0.98
