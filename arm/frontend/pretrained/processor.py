"""What turns text or sound into a program's inputs, and its tokens into text. It travels in a file beside the .pte."""

import io
import json
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from arm.base.errors import InputError
from arm.base.installed import needing
from arm.frontend.arrays import first_line
from arm.frontend.files import MAX_INPUT_BYTES, check_file
from arm.frontend.pretrained.language import continuation
from arm.frontend.pretrained.speech import Rules, transcript, windows
from arm.frontend.task import Runner

FORMAT = 1
_SETTINGS = "arm_aot.json"


def transformers() -> Any:
    with needing("A Hugging Face model", "arm-aot[hf]", "//arm:aot_compiler_hf or //arm:run_hf"):
        import transformers  # optional

    transformers.logging.disable_progress_bar()
    return transformers


@dataclass(frozen=True)
class Processor:
    tools: Any  # A language model's tokenizer, or a speech model's processor.
    prefix: list[int] = field(default_factory=list)  # The tokens that a fresh program has seen.
    ends: list[int] = field(default_factory=list)  # Those that end a text.
    rules: Rules | None = None  # Of a speech model.

    def packed(self) -> bytes:
        """A zip archive of the tools' own files and our settings. Equal processors give equal bytes."""
        settings = {
            "format": FORMAT,
            "prefix": self.prefix,
            "ends": self.ends,
            "rules": self.rules and asdict(self.rules),
        }
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            self.tools.save_pretrained(folder)
            Path(folder, _SETTINGS).write_text(json.dumps(settings))
            for path in sorted(filter(Path.is_file, Path(folder).iterdir())):
                archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
        return data.getvalue()

    @classmethod
    def read(cls, path: Path) -> "Processor":
        if not path.exists():
            raise InputError(f"{path}: no such file. The compile wrote it beside the program: keep the two together.")
        check_file(path, MAX_INPUT_BYTES)
        library = transformers()
        try:
            with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_INPUT_BYTES:
                    raise ValueError(f"unpacked, it is over the limit of {MAX_INPUT_BYTES >> 30} GiB")
                if (settings := json.loads(archive.read(_SETTINGS)))["format"] != FORMAT:
                    raise ValueError(f"it has format {settings['format']}, and this release reads {FORMAT}")
                archive.extractall(folder)
                rules = settings["rules"] and Rules(**settings["rules"])
                kind = library.WhisperProcessor if rules else library.AutoTokenizer
                return cls(
                    kind.from_pretrained(folder, trust_remote_code=False), settings["prefix"], settings["ends"], rules
                )
        except Exception as error:
            raise InputError(f"{path}: it does not load ({first_line(error)}). Compile the model again.") from error

    def generate(
        self, program: Runner, prompt: str, most: int | None, context: int, chunk: int, warn: Callable[[str], None]
    ) -> str:
        """What follows the prompt. `chunk` is how many tokens `prefill` takes."""
        tokens = self.tools(prompt, add_special_tokens=False).input_ids
        tokens = tokens[len(self.prefix) :] if tokens[: len(self.prefix)] == self.prefix else tokens
        if not tokens:
            raise InputError("--prompt is empty. Give some text to continue.")
        if (room := context - len(self.prefix) - len(tokens) + 1) < (most or 1):
            needed = f"the prompt has {len(tokens)}" + f" and --max_tokens asks for {most} more" * bool(most)
            cause = f"The cache has room for {context - len(self.prefix)} tokens, but {needed}"
            raise InputError(f"{cause}. Ask for less, or compile with a larger --context.")
        new = islice(continuation(program, tokens, chunk), most or room)
        if len(made := list(takewhile(lambda token: token not in self.ends, new))) == room and not most:
            warn(f"The text stops here because the cache of {context} tokens is full. Compile with a larger --context.")
        before, after = (self.tools.decode(each, skip_special_tokens=True) for each in (tokens, tokens + made))
        return str(after.removeprefix(before))  # Alone, the first token might lose its space.

    def transcribe(self, program: Runner, clip: Path, context: int) -> str:
        assert self.rules
        texts = []
        for features in windows(clip, self.tools.feature_extractor):
            tokens, _ = transcript(program, features, self.rules, context)
            if tokens[-1] != self.rules.end:
                cause = f"the cache of {context} tokens is full before the words end"
                raise InputError(f"{clip}: {cause}. Give a shorter clip, or compile with a larger --context.")
            texts.append(self.tools.tokenizer.decode(tokens, skip_special_tokens=True).strip())
        return " ".join(filter(None, texts))
