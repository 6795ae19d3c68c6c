"""A seeded Llama of two layers, with a tokenizer and texts. It needs no network."""

import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import arm

UNKNOWN, START, END = range(3)
WORDS = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
VOCABULARY = ["<unk>", "<s>", "</s>", *WORDS]  # By id.
CONTEXT = 32


def save(folder: Path) -> Path:
    """As `save_pretrained` does, and with lines of random words in texts.txt."""
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(VOCABULARY)}, VOCABULARY[UNKNOWN]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    marks = {"unk_token": VOCABULARY[UNKNOWN], "bos_token": VOCABULARY[START], "eos_token": VOCABULARY[END]}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks).save_pretrained(folder)

    config = LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        bos_token_id=START,
        eos_token_id=END,
        initializer_range=0.1,  # With the default, the next token hardly depends on any but the last.
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)

    words = random.Random(0)
    (folder / "texts.txt").write_text("".join(" ".join(words.choices(WORDS, k=20)) + "\n" for _ in range(60)))
    return folder


def compiled(folder: Path, target: str, **options: Any) -> arm.Result:
    """Saves it in the folder first."""
    defaults = {"calibration_data": str(folder / "texts.txt"), "context": CONTEXT}
    return arm.compile(str(save(folder)), None, target, **defaults | options)
