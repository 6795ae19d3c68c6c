"""Whisper: `encode` hears a clip, and `decode` gives its tokens. It is judged by the word error rate."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from arm.base.errors import InputError
from arm.frontend.pretrained.cache import POSITION, add_position, caching
from arm.frontend.pretrained.language import decode_calls, evenly
from arm.frontend.pretrained.logits import Comparison
from arm.frontend.pretrained.texts import files_of, lines_of
from arm.frontend.sounds import read_mono
from arm.frontend.task import Call, Runner, Score, script
from arm.ir.interpreter import Calls
from arm.ir.passes import Progress

_CALIBRATION_CLIPS, _TRIAL_CLIPS, _TEST_CLIPS = 12, 2, 8


@dataclass(frozen=True)
class Rules:
    """How to choose each token, as the model's generation config has it."""

    start: int
    languages: list[int]  # The model picks one of these after the start, unless there is none.
    forced: list[int]  # These come next.
    end: int  # It is the first of the special tokens.
    suppressed: list[int]
    suppressed_first: list[int]

    @classmethod
    def of(cls, config: Any) -> "Rules":
        is_multilingual = getattr(config, "is_multilingual", False)
        return cls(
            config.decoder_start_token_id,
            sorted(config.lang_to_id.values()) if is_multilingual else [],
            [*([config.task_to_id["transcribe"]] if is_multilingual else []), config.no_timestamps_token_id],
            config.eos_token_id,
            list(config.suppress_tokens or ()),
            list(config.begin_suppress_tokens or ()),
        )

    @property
    def prompt_length(self) -> int:
        return 1 + bool(self.languages) + len(self.forced)

    def choose(self, logits: Tensor, position: int) -> int:
        scores = logits.flatten().clone()
        if self.languages and position == 1:
            return self.languages[int(scores[self.languages].argmax())]
        if position < self.prompt_length:
            return self.forced[position - self.prompt_length]
        scores[self.suppressed + self.suppressed_first * (position == self.prompt_length)] = -torch.inf
        return int(scores[: self.end + 1].argmax())


def methods_of(model: Any, extractor: Any, context: int) -> dict[str, tuple[Any, tuple[Tensor, ...]]]:
    start, unheard = torch.tensor([[model.config.decoder_start_token_id]]), (1, 1, model.config.d_model)

    def step(self: Any, token: Tensor, heard: Tensor | None) -> Tensor:
        with caching(self, context, 1, encodes=heard is not None) as positions:
            states = torch.zeros(unheard) if heard is None else heard
            decoded = self.model.decoder(token, encoder_hidden_states=states, position_ids=positions, use_cache=False)
        return self.proj_out(decoded.last_hidden_state)  # type: ignore[no-any-return]

    def encode(self: Any, features: Tensor) -> tuple[()]:
        step(self, start, self.model.encoder(features).last_hidden_state)  # Only the keys and values of it are kept.
        self.get_buffer(POSITION).zero_()
        return ()

    def decode(self: Any, token: Tensor) -> Tensor:
        logits = step(self, token, None)
        self.get_buffer(POSITION).add_(1)
        return logits

    add_position(model)
    noise = torch.randn(extractor.sampling_rate, generator=torch.Generator().manual_seed(0)) / 100
    example = _features(extractor, noise.numpy())
    with torch.no_grad():
        encode(model, example)
        for layer in (layer for layer in model.modules() if hasattr(layer, "keys")):
            layer.keys.zero_(), layer.values.zero_()  # Equal first values are stored once.
    return {"decode": (MethodType(decode, model), (start,)), "encode": (MethodType(encode, model), (example,))}


def windows(path: Path, extractor: Any) -> Iterator[Tensor]:
    """The features of each 30 seconds of a recording."""
    sound = read_mono(path, extractor.sampling_rate)
    for start in range(0, len(sound), extractor.n_samples):
        yield _features(extractor, sound[start : start + extractor.n_samples])


def _features(extractor: Any, sound: Any) -> Tensor:
    features: Tensor = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
    return features


def transcript(program: Runner, features: Tensor, rules: Rules, context: int) -> tuple[list[int], list[Tensor]]:
    """The tokens, of which the last is the end unless the cache filled up, and the logits of all but the first."""
    program.run(features, method="encode")
    tokens, logits = [rules.start], list[Tensor]()
    while tokens[-1] != rules.end and len(tokens) <= context:
        logits += program.run(torch.tensor([tokens[-1:]]), method="decode")
        tokens.append(rules.choose(logits[-1], len(tokens)))
    return tokens, logits


def word_errors(got: Sequence[str], wanted: Sequence[str]) -> int:
    """The fewest words to change, add and remove."""
    row = list(range(len(got) + 1))
    for count, word in enumerate(wanted, 1):
        above, row = row, [count]
        for at, other in enumerate(got):
            row.append(min(row[at] + 1, above[at + 1] + 1, above[at] + (word != other)))
    return row[-1]


def words_of(text: str) -> list[str]:
    """Chinese, Japanese and Thai have no spaces, and count by the character."""
    return re.findall(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|[\w']+", text.casefold().replace("\u2019", "'"))


class _Original:
    """The model as it came."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @torch.no_grad()
    def run(self, *inputs: Any, method: str) -> tuple[Tensor, ...]:
        if method == "encode":
            self.heard, self.tokens = self.model.model.encoder(*inputs), list[Tensor]()
            return ()
        self.tokens += inputs
        tokens = torch.cat(self.tokens, 1)
        decoded = self.model.model(encoder_outputs=self.heard, decoder_input_ids=tokens, use_cache=False)
        return (self.model.proj_out(decoded.last_hidden_state[:, -1:]),)

    def reset(self) -> None:
        """`encode` starts anew."""


class SpeechTask:
    data = "recordings of speech, as .wav or .flac files"
    default_max_loss = 5.0
    prefix_tokens: list[int] | None = None

    def __init__(self, model: Any, processor: Any, context: int, calibration: Any, test: Any, progress: Progress):
        self.original, self.processor, self.context, self.progress = _Original(model), processor, context, progress
        self.rules, self.notes = Rules.of(model.generation_config), list[str]()
        clips = [] if calibration is None else files_of(calibration, "sound", "calibration_data")
        self.calibration = evenly(clips, _CALIBRATION_CLIPS)
        unused = [clip for clip in clips if clip not in self.calibration] or clips
        self.test = evenly(unused if test is None else files_of(test, "sound", "test_data"), _TEST_CLIPS)
        self._runs: list[list[Call]] = []

    def calibration_calls(self) -> Calls:
        extractor = self.processor.feature_extractor
        for done, clip in enumerate(self.calibration):
            self.progress("transcribing", done, len(self.calibration))
            for features in evenly(list(windows(clip, extractor)), _CALIBRATION_CLIPS // len(self.calibration)):
                tokens, _ = transcript(self.original, features, self.rules, self.context)
                self._runs.append([("encode", (features,)), *decode_calls(tokens[:-1])])
        return script(self._runs)

    def trial_calls(self) -> Calls:
        return script(sorted(self._runs, key=len)[-_TRIAL_CLIPS:])

    def score(self, program: Runner) -> Score:
        """A .txt file beside a clip has what is said in it. Without one, the float model's words count as right."""
        compared, errors, words = Comparison(), [0, 0], 0
        for done, clip in enumerate(self.test):
            self.progress("checking", done, len(self.test))
            heard = self._heard(program, clip, compared)
            said = clip.with_suffix(".txt")
            right = words_of(" ".join(lines_of(said))) if said.exists() else heard[0]
            errors, words = [count + word_errors(each, right) for count, each in zip(errors, heard)], words + len(right)
        if not words:
            raise InputError(f"{self.test[0]}: there are no words in the clips that are checked. Give speech.")
        wanted, got = (count / words for count in errors)
        loss = 100 * (errors[1] - errors[0]) / words
        return Score("word error rate", wanted, got, words, loss, compared.agreement, compared.sqnr.decibels)

    def _heard(self, program: Runner, clip: Path, compared: Comparison) -> tuple[list[str], list[str]]:
        """By the model and by the program. Their logits are compared until their tokens part."""
        texts = ["", ""]
        for features in windows(clip, self.processor.feature_extractor):
            both = [transcript(each, features, self.rules, self.context) for each in (self.original, program)]
            (wanted, expected), (got, actual) = both
            if wanted[-1] != self.rules.end:
                cause = f"{clip}: the cache of {self.context} tokens is full before the words end"
                self.notes.append(f"{cause}, so only their start is checked. Give a larger --context.")
            for logits, other, token, chosen in zip(expected, actual, wanted[1:], got[1:]):
                compared.add(logits, other, token)
                if token != chosen:
                    break
            for side, (tokens, _) in enumerate(both):
                texts[side] += self.processor.tokenizer.decode(tokens, skip_special_tokens=True) + " "
        return words_of(texts[0]), words_of(texts[1])
