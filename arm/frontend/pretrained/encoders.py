"""The inputs of an encoder of text, images or sound, as its own processor makes them."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arm.base.errors import InputError
from arm.frontend.files import data_files, kind_of
from arm.frontend.images import read_pictures
from arm.frontend.labels import by_folder
from arm.frontend.pretrained.processor import Kind, Processor
from arm.frontend.pretrained.texts import files_of, lines_of
from arm.frontend.sounds import read_windows

KINDS: dict[str, Kind] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "sound",
    "input_features": "sound",
}
DEFAULT_SECONDS = 2


def inputs_of(processor: Processor, path: Path) -> Iterator[dict[str, Tensor]]:
    """For each line, picture or stretch of sound in a file."""
    if processor.kind == "text":
        items: Any = lines_of(path)
    elif processor.kind == "image":
        items = read_pictures(path)
    else:
        items = read_windows(path, processor.tools.sampling_rate, processor.length)
    return (_processed(processor, item) for item in items)


def only_input(processor: Processor, path: Path) -> dict[str, Tensor]:
    first, *more = islice(inputs_of(processor, path), 2)
    if more and processor.kind == "sound":
        cause = f"it is longer than the {processor.length / processor.tools.sampling_rate:g} s that the program takes"
        raise InputError(f"{path}: {cause}. Cut it, or compile with a longer clip as --model_input.")
    if more:
        raise InputError(f"{path}: it has several samples, and a call takes one. Give a file with one.")
    return first


def stand_in(processor: Processor) -> dict[str, Tensor]:
    """Inputs of the right shapes."""
    noise = np.random.default_rng(0)
    items = {"text": "A text.", "image": noise.integers(0, 256, (224, 224, 3), np.uint8)}
    return _processed(processor, items.get(processor.kind, noise.normal(0, 0.1, processor.length).astype(np.float32)))


def _processed(processor: Processor, item: Any) -> dict[str, Tensor]:
    options: dict[str, Any] = {}
    if processor.kind == "text":
        options = {"padding": "max_length", "truncation": True, "max_length": processor.length}
        options["return_token_type_ids"] = False
    elif processor.kind == "sound":
        options = {"sampling_rate": processor.tools.sampling_rate, "return_attention_mask": False}
    return dict(processor.tools(item, return_tensors="pt", **options))


def is_for(processor: Processor, data: Any) -> bool:
    """Whether `data` is files for the processor, rather than the tensors that it would make."""
    paths = data if isinstance(data, list | tuple) else [data]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return False
    return processor.kind in map(kind_of, data_files(map(Path, paths), processor.kind == "text")[0])


@dataclass
class Items:
    """A folder, or else a file of texts, that has the name of one of the model's classes labels what is in it."""

    processor: Processor
    data: Any
    what: str
    classes: Mapping[str, int]
    notes: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        files, named = files_of(self.data, self.processor.kind, self.what), self.classes
        labels = {path: named.get(path.parent.name.casefold()) for path in files}
        if self.processor.kind == "text" and all(label is None for label in labels.values()):
            labels = {path: named.get(path.stem.casefold()) for path in files}
        if named and all(label is None for label in labels.values()):
            ranks = by_folder(files, lambda: len(set(named.values())), self.notes.append)
            labels = {path: int(ranks[path.parent]) if ranks else None for path in files}
        for path, label in labels.items():
            for inputs in inputs_of(self.processor, path):
                yield inputs if label is None else inputs | {"labels": torch.tensor([label])}
