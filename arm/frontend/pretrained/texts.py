"""Reads texts, one on each line of a .txt file."""

import os
from pathlib import Path
from typing import Any

from arm.base.errors import InputError
from arm.frontend.files import check_file, data_files, kind_of

MAX_TEXT_BYTES = 1 << 30
_MAX_CHARACTERS = 1 << 16  # Of a text, which is far more than any cache holds.


def files_of(data: Any, kind: str, what: str) -> list[Path]:
    """`data` is a path or a list of paths, to files of one kind or to folders with such files."""
    paths = [data] if isinstance(data, str | os.PathLike) else data
    names = {"text": ".txt files", "sound": ".wav or .flac files", "image": "images"}
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(f"{what}: give the paths of {names[kind]}, or of folders with them.")
    files = data_files(map(Path, paths), takes_text=kind == "text")[0]
    for path in (path for path in files if kind_of(path) != kind):
        raise InputError(f"{path}: this model takes {names[kind]}. Leave that file out.")
    return files


def lines_of(path: Path) -> list[str]:
    check_file(path, MAX_TEXT_BYTES)
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it has NUL bytes")
    except ValueError as error:
        raise InputError(f"{path}: it is not UTF-8 text ({error}). Save it as UTF-8.") from error
    if not text.strip():
        raise InputError(f"{path}: there is no text in it. Write one text on each line.")
    return [line.strip()[:_MAX_CHARACTERS] for line in text.split("\n") if line.strip()]


def read_texts(data: Any, what: str) -> list[str]:
    return [line for path in files_of(data, "text", what) for line in lines_of(path)]
