"""Causal language models: `prefill` and `decode` over one cache, judged by perplexity."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from arm.base.errors import InputError
from arm.frontend.pretrained.cache import POSITION, add_position, caching
from arm.frontend.pretrained.logits import Comparison
from arm.frontend.pretrained.texts import read_texts
from arm.frontend.task import Call, Runner, Score, script
from arm.ir.interpreter import Calls
from arm.ir.passes import Progress

PREFILL_TOKENS = 16  # An Ethos-U multiplies so many rows in the time that it takes to fetch the weights.
_CALIBRATION_TOKENS, _FEW_TOKENS = 4096, 1024
_TRIAL_TOKENS = 128
_TEST_TOKENS = 512


def prefix_of(tokenizer: Any) -> list[int]:
    """Whichever token comes first gets activations a hundred times the others', so it is always the same one."""
    with_marks, without = (tokenizer("a", add_special_tokens=adds).input_ids for adds in (True, False))
    marks = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, 0)
    return with_marks[: with_marks.index(without[0])] or [next(mark for mark in marks if mark is not None)]


def methods_of(model: Any, prefix: Sequence[int], context: int) -> dict[str, tuple[Any, tuple[Tensor, ...]]]:
    """Each with an example. The model gets the buffers, and has then seen the prefix."""

    def step(self: Any, tokens: Tensor, count: Tensor | None) -> Tensor:
        with caching(self, context, tokens.shape[1]) as positions:
            last = 0 if count is None else count - 1
            logits: Tensor = self(tokens, position_ids=positions, use_cache=False, logits_to_keep=last).logits
        self.get_buffer(POSITION).add_(1 if count is None else count)
        return logits

    def decode(self: Any, token: Tensor) -> Tensor:
        return step(self, token, None)

    def prefill(self: Any, tokens: Tensor, count: Tensor) -> Tensor:
        return step(self, tokens, count.int())

    add_position(model)
    with torch.no_grad():
        for token in prefix:
            decode(model, torch.tensor([[token]]))
    _, example = next(prefill_calls(prefix[-1:], PREFILL_TOKENS))
    return {
        "decode": (MethodType(decode, model), (torch.tensor([prefix[-1:]]),)),
        "prefill": (MethodType(prefill, model), example),
    }


def prefill_calls(tokens: Sequence[int], size: int) -> Iterator[Call]:
    for start in range(0, len(tokens), size):
        part = list(tokens[start : start + size])
        yield "prefill", (torch.tensor([part + part[-1:] * (size - len(part))]), torch.tensor([len(part)]))


def decode_calls(tokens: Sequence[int]) -> Iterator[Call]:
    return (("decode", (torch.tensor([[token]]),)) for token in tokens)


def continuation(program: Runner, prompt: Sequence[int], size: int) -> Iterator[int]:
    """The likeliest tokens, without end. Each is given to the program only when the next is asked for."""
    program.reset()
    for method, inputs in prefill_calls(prompt, size):
        (logits,) = program.run(*inputs, method=method)
    while True:
        yield (token := int(logits.argmax()))
        (logits,) = program.run(torch.tensor([[token]]), method="decode")


class LanguageTask:
    data = "texts like those that it will meet, one on each line of a .txt file"
    default_max_loss = 5.0

    def __init__(self, model: Any, tokenizer: Any, context: int, calibration: Any, test: Any, progress: Progress):
        self.model, self.prefix, self.progress, self.notes = model, prefix_of(tokenizer), progress, list[str]()
        self.prefix_tokens: list[int] | None = self.prefix
        self.room = context - len(self.prefix)

        def tokenized(data: Any, what: str, end: str, most: int) -> list[list[int]]:
            texts = [text + end for text in evenly(read_texts(data, what), most)]
            found = [each[: self.room + 1] for each in tokenizer(texts, add_special_tokens=False).input_ids]
            if (top := max(chain(*found), default=0)) >= model.config.vocab_size:
                cause = f"the tokenizer gives the token {top}, and the model has only {model.config.vocab_size}"
                raise InputError(f"{what}: {cause}. Save the model with its own tokenizer.")
            return found

        # Ranges depend on the position, so short texts are joined until they fill the cache.
        texts = [] if calibration is None else tokenized(calibration, "calibration_data", "\n", _CALIBRATION_TOKENS)
        tokens = [*chain(*texts)]
        if 0 < len(tokens) < _FEW_TOKENS:
            self.notes.append(f"Calibrated on only {len(tokens)} tokens. Give {_CALIBRATION_TOKENS:,} or more.")
        tokens = list(islice(cycle(tokens), max(len(tokens), self.room + 1)))
        windows = [tokens[at : at + self.room + 1] for at in range(0, len(tokens) - self.room, self.room)]
        self.calibration = evenly(windows, -(-_CALIBRATION_TOKENS // self.room))
        unused = [window for window in windows if window not in self.calibration] or windows
        self.trial = _up_to(unused[::2], _TRIAL_TOKENS, most_each=_TRIAL_TOKENS // 2)
        tested = unused[1::2] or unused if test is None else tokenized(test, "test_data", "", _TEST_TOKENS)
        self.test = _up_to([text for text in tested if len(text) > 1], _TEST_TOKENS, self.room)
        if test is not None and not self.test:
            raise InputError("test_data: no text has two tokens, so there is nothing to predict. Give sentences.")

    def calibration_calls(self) -> Calls:
        """Most tokens go through `prefill`, which is quicker and has the same layers."""
        return script(self._mostly_prefilled(text[:-1], at) for at, text in enumerate(self.calibration))

    def _mostly_prefilled(self, text: Sequence[int], number: int) -> Iterator[Call]:
        """Between them, the texts take `decode` to every part of the cache."""
        cuts, done = sorted({*range(0, len(text), PREFILL_TOKENS), len(text) - 1}), 0
        for cut in cuts[number % len(cuts) :: len(self.calibration)]:
            yield from prefill_calls(text[done:cut], PREFILL_TOKENS)
            yield from decode_calls(text[cut : (done := cut + 1)])
        yield from prefill_calls(text[done:], PREFILL_TOKENS)

    def trial_calls(self) -> Calls:
        return script(self._calls(text, at) for at, text in enumerate(self.trial))

    def _calls(self, text: Sequence[int], number: int) -> list[Call]:
        """One for each of the last tokens, which it predicts. Texts start with prompts of different lengths."""
        start = 1 + min((5 * number + 2) % PREFILL_TOKENS, len(text) // 4)
        return [*prefill_calls(text[:start], PREFILL_TOKENS), *decode_calls(text[start:-1])]

    @torch.no_grad()
    def score(self, program: Runner) -> Score:
        compared, runs = Comparison(), [self._calls(text, at) for at, text in enumerate(self.test)]
        for text, calls in zip(self.test, runs):
            expected = self.model(torch.tensor([self.prefix + text[:-1]]), use_cache=False).logits[0, -len(calls) :]
            program.reset()
            for (method, inputs), logits, token in zip(calls, expected, text[-len(calls) :]):
                self.progress("checking", compared.count, sum(map(len, runs)))
                compared.add(logits, program.run(*inputs, method=method)[0], token)
        wanted, got = compared.perplexities
        # Noise may lower a perplexity, and one that is worse than guessing says nothing. The divergence is the
        # rise that is to be expected on the model's own texts.
        rise = got / wanted - 1 if wanted < self.model.config.vocab_size else 0.0
        loss = 100 * max(rise, math.expm1(compared.divergence))
        return Score("perplexity", wanted, got, compared.count, loss, compared.agreement, compared.sqnr.decibels)


def evenly(items: Sequence[Any], count: int) -> list[Any]:
    return [items[at * len(items) // count] for at in range(count)] if len(items) > count else list(items)


def _up_to(texts: Sequence[list[int]], tokens: int, most_each: int) -> list[list[int]]:
    """Texts from all over the data, with about so many tokens in all."""
    texts = [text[: most_each + 1] for text in texts]
    return evenly(texts, max(1, tokens * len(texts) // max(1, sum(len(text) - 1 for text in texts))))
