"""What turns text, sound or images into a program's inputs, and its tokens into text. It travels beside the .pte."""

import io
import json
import tempfile
import zipfile
import zlib
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from arm.base.errors import InputError
from arm.base.installed import needing
from arm.frontend.arrays import first_line
from arm.frontend.files import MAX_INPUT_BYTES, check_file

FORMAT = 1
CHECKSUM = "processor.crc32"  # The constant method that ties a program to its processor.
Kind = Literal["language", "speech", "text", "sound", "image"]  # The last three are what an encoder takes.
_SETTINGS = "arm_aot.json"
_TOOLS = {"speech": "WhisperProcessor", "sound": "AutoFeatureExtractor", "image": "AutoImageProcessor"}


def transformers() -> Any:
    with needing("A Hugging Face model", "arm-aot[hf]", "//arm:aot_compiler_hf or //arm:run_hf"):
        import transformers  # optional

    transformers.logging.disable_progress_bar()
    return transformers


def load_tools(kind: Kind, path: str) -> Any:
    tools = getattr(transformers(), _TOOLS.get(kind, "AutoTokenizer")).from_pretrained(path, trust_remote_code=False)
    tokenizer = getattr(tools, "tokenizer", tools)
    # Where the files are missing, transformers makes up a tokenizer that knows no word.
    if hasattr(tokenizer, "get_vocab") and len({*tokenizer.get_vocab()} - {*tokenizer.all_special_tokens}) < 2:
        raise InputError(f"{path}: it has no tokenizer. Call the tokenizer's save_pretrained with the same folder.")
    return tools


@dataclass(frozen=True)
class Processor:
    tools: Any  # A tokenizer, a feature extractor or both.
    kind: Kind
    length: int = 0  # The tokens of a text or the samples of a sound that an encoder takes.
    prefix: list[int] = field(default_factory=list)  # The tokens that a fresh language model has seen.
    ends: list[int] = field(default_factory=list)  # Those that end its text.
    rules: dict[str, Any] = field(default_factory=dict)  # By which a speech model's tokens are chosen.

    @cached_property
    def packed(self) -> bytes:
        """A zip archive of the tools' own files and our settings. Equal processors give equal bytes."""
        settings = {"format": FORMAT} | {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            self.tools.save_pretrained(folder)
            Path(folder, _SETTINGS).write_text(json.dumps(settings))
            for path in sorted(filter(Path.is_file, Path(folder).iterdir())):
                archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
        return data.getvalue()

    @classmethod
    def read(cls, path: Path, checksum: int | None) -> "Processor":
        if not path.exists():
            raise InputError(f"{path}: no such file. The compile wrote it beside the program: keep the two together.")
        check_file(path, MAX_INPUT_BYTES)
        transformers()
        try:
            with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_INPUT_BYTES:
                    raise ValueError(f"unpacked, it is over the limit of {MAX_INPUT_BYTES >> 30} GiB")
                settings = json.loads(archive.read(_SETTINGS))
                if (version := settings.pop("format")) != FORMAT:
                    raise ValueError(f"it has format {version}, and this release reads {FORMAT}")
                if zlib.crc32(path.read_bytes()) != checksum:
                    raise ValueError("it was written for another program")
                archive.extractall(folder)
                return cls(load_tools(settings["kind"], folder), **settings)
        except Exception as error:
            raise InputError(f"{path}: it does not load ({first_line(error)}). Compile the model again.") from error
