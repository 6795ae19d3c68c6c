"""Text from a compiled language or speech model."""

from collections.abc import Callable
from itertools import islice, takewhile
from pathlib import Path

from arm.base.errors import InputError
from arm.frontend.pretrained.language import continuation
from arm.frontend.pretrained.processor import Processor
from arm.frontend.pretrained.speech import Rules, transcript, windows
from arm.frontend.task import Runner
from arm.ir.program import Program


def generate(
    runner: Runner, program: Program, processor: Processor, prompt: str, most: int | None, warn: Callable[[str], None]
) -> str:
    """What follows the prompt."""
    tokenizer, prefix, context = processor.tools, processor.prefix, program.context or 0
    tokens = tokenizer(prompt, add_special_tokens=False).input_ids
    if not (tokens := tokens[len(prefix) :] if tokens[: len(prefix)] == prefix else tokens):
        raise InputError("--prompt is empty. Give some text to continue.")
    if (room := context - len(prefix) - len(tokens) + 1) < 1:
        cause = f"The prompt has {len(tokens)} tokens, and the cache has room for {context - len(prefix)}"
        raise InputError(f"{cause}. Shorten it, or compile with a larger --context.")
    new = continuation(runner, tokens, program.methods["prefill"].inputs[0].numel)
    made = list(takewhile(lambda token: token not in processor.ends, islice(new, min(most or room, room))))
    if len(made) == room < (most or 0):
        cause = f"The cache of {context} tokens is full after {room} new ones"
        raise InputError(f"{cause}. Lower --max_tokens, or compile with a larger --context.")
    if len(made) == room and not most:
        warn(f"The text stops here because the cache of {context} tokens is full. Compile with a larger --context.")
    before, after = (tokenizer.decode(each, skip_special_tokens=True) for each in (tokens, tokens + made))
    return str(after.removeprefix(before))  # Alone, the first token might lose its space.


def transcribe(runner: Runner, program: Program, processor: Processor, clip: Path) -> str:
    rules, texts = Rules(**processor.rules), []
    for features in windows(clip, processor.tools.feature_extractor):
        tokens, _ = transcript(runner, features, rules, program.context or 0)
        if tokens[-1] != rules.end:
            cause = f"the cache of {program.context} tokens is full before the words end"
            raise InputError(f"{clip}: {cause}. Give a shorter clip, or compile with a larger --context.")
        texts.append(processor.tools.tokenizer.decode(tokens, skip_special_tokens=True).strip())
    return " ".join(filter(None, texts))
