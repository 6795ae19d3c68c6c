"""The names, formats and limits of input files. Imports nothing heavy, so that a refusal comes at once."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, filterfalse
from numbers import Integral
from pathlib import Path
from typing import Literal

from arm.base.errors import InputError

_SUFFIXES = {
    "tensors": (".pt", ".pth", ".npy", ".npz"),
    "raw": (".bin",),
    "table": (".csv", ".tsv"),
    "sound": (".wav", ".flac"),
    "text": (".txt",),
}
# Pillow only recognises these, or hands them to another program to run.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
MODEL_SUFFIXES = (".py", ".pt2", ".pt", ".pth", ".jit")
# For each suffix, the name of its folder in arm/frontend and of the extra that it needs.
IMPORTERS = {".onnx": "onnx", ".tflite": "tflite"}
RAW_PIXELS = "image.raw_pixels"  # The constant method of a program whose integer inputs take pixels as they are.
HUB_PREFIX = "hf:"
MAX_MODEL_BYTES = 2 << 30
MAX_DATA_BYTES = 16 << 30
MAX_INPUT_BYTES = 1 << 30
MAX_OPERATORS = 100_000
MAX_UNROLLED_STEPS = 1000
MAX_RECURRENT_STEPS = 10_000


@dataclass(frozen=True)
class ImageFormat:
    """A float input gets (pixel / 255 - mean) / std, and an integer input the pixel itself, less 128 for int8."""

    resize: Literal["crop", "stretch"] = "crop"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    is_stated: bool = False  # That mean and std are meant, even if they are the defaults.

    @property
    def is_default(self) -> bool:
        return not self.is_stated and (self.mean, self.std) == (ImageFormat.mean, ImageFormat.std)

    def __str__(self) -> str:
        resize = "scaled and cropped at the centre" if self.resize == "crop" else "stretched"
        mean, std = (",".join(f"{number:g}" for number in numbers) for numbers in (self.mean, self.std))
        return f"{resize}, then (pixel / 255 - {mean}) / {std}"


def check_file(path: Path, limit: int) -> None:
    """Refuse what is not a readable file of 1 to `limit` bytes."""
    if not path.is_file():
        cause = "this is not a file" if path.exists() else "no such file"
        raise InputError(f"{path}: {cause}. Check the path, which is taken from {Path.cwd()}.")
    if not os.access(path, os.R_OK):
        raise InputError(f"{path}: permission denied. Make the file readable.")
    size = path.stat().st_size
    if size == 0:
        raise InputError(f"{path}: the file is empty. Save it again.")
    if size > limit:
        raise InputError(f"{path}: {size:,} bytes is over the limit of {limit >> 30} GiB. Is it the right file?")
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise InputError(f"{path}: this is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def check_sample_rate(rate: object) -> None:
    if rate is not None and not (isinstance(rate, Integral) and 100 <= int(rate) <= 1_000_000):
        raise InputError(f"The sample rate {rate!r} is not a whole number of Hz from 100 to 1,000,000, such as 16000.")


def check_operator_count(name: str, operators: int) -> None:
    if operators > MAX_OPERATORS:
        fix = "Export unrolls loops: compile one step, and call it in a loop."
        raise InputError(f"{name}: the model has more than {MAX_OPERATORS:,} operators. {fix}")


def is_pretrained(name: str) -> bool:
    """Whether it is a model's name on the Hugging Face hub, or a folder that holds such a model."""
    return name.startswith(HUB_PREFIX) or os.path.isfile(os.path.join(name, "config.json"))


def processor_path(program: Path) -> Path:
    """Of the file with the tokenizer, for a program that has one."""
    return program.with_name(f"{program.stem}_processor.zip")


def split_model_name(name: str) -> tuple[Path | None, str | None]:
    """The file and the variable of `file.py:variable`. A built-in or a pretrained model has no file."""
    if is_pretrained(name):
        return None, None
    if match := re.fullmatch(r"(.+\.py):([\w.]+)", name, re.IGNORECASE):
        return Path(match[1]), match[2]
    if Path(name).suffix.lower() in (*MODEL_SUFFIXES, *IMPORTERS):
        return Path(name), None
    if re.fullmatch(r"\w+", name):
        return None, None
    raise InputError(
        f"{name}: not a kind of model that can be compiled. Give a PyTorch model as file.py, file.py:name, "
        "a .pt2 from torch.export.save, or a .pt from torch.save(model) or torch.jit.save; a Hugging Face model as "
        f"hf:NAME or as a folder with its config.json; or a {' or '.join(IMPORTERS)} file."
    )


def model_stem(name: str) -> str:
    path, _ = split_model_name(name)
    return path.stem if path else os.path.basename(os.path.abspath(name.removeprefix(HUB_PREFIX)))


def is_variable(model_input: str) -> bool:
    return model_input.isidentifier()


@cache
def image_formats() -> dict[str, str]:
    """Pillow's name for the format of each suffix that it reads."""
    from PIL import Image

    known = Image.registered_extensions() | {".mpo": "JPEG"}
    return {suffix: name for suffix, name in known.items() if name in Image.OPEN and name not in _NOT_DECODED}


def kind_of(path: Path) -> str | None:
    """ "tensors", "raw", "table", "sound", "text", "image", or None if it is not a data file."""
    suffix = path.suffix.lower()
    kind = next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)
    return kind or ("image" if suffix in image_formats() else None)


def data_files(paths: Iterable[Path], takes_text: bool = False) -> tuple[list[Path], list[Path]]:
    """The files named and those in the folders named, with numbers ordered by value; and the folders' other files."""

    def is_data(path: Path) -> bool:
        return kind_of(path) not in (None, None if takes_text else "text")

    kinds = f"{', '.join(each for each in chain(*_SUFFIXES.values()) if is_data(Path('a' + each)))} or an image"
    files, others = list[Path](), list[Path]()
    for path in paths:
        if path.is_dir():
            found = sorted(_walk(path), key=_natural_order)
            if not any(map(is_data, found)):
                such = "".join(f", only such as {file.name}" for file in found[:1])
                raise InputError(f"{path}: the folder has no data files{such}. Put samples in it, as {kinds}.")
            files += filter(is_data, found)
            others += filterfalse(is_data, found)
        elif not path.exists():
            raise InputError(f"{path}: no such file or folder. Check the path, which is taken from {Path.cwd()}.")
        elif not is_data(path):
            raise InputError(f"{path}: not a kind of data file that can be read. Save it as {kinds}.")
        else:
            files.append(path)
    return files, others


def _walk(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}. Make the folder readable.")

    seen = set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(folder))
        visible = (name for name in sorted(folders) if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in visible if os.path.realpath(Path(folder, name)) not in seen]
        yield from (Path(folder, n) for n in names if not n.startswith(".") and n.lower() not in _SYSTEM_FILES)


def _natural_order(path: Path) -> tuple[list[str | int], Path]:
    parts = re.split(r"([0-9]+)", str(path).lower())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path
