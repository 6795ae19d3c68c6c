"""The samples in data files of any kind, read again for each pass."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from arm.base.errors import InputError
from arm.frontend.arrays import read_tensors
from arm.frontend.files import ImageFormat, data_files, kind_of
from arm.frontend.images import read_images
from arm.frontend.labels import CLASS_LIST_NAMES, LABEL_NAMES, by_folder
from arm.frontend.raw import read_raw
from arm.frontend.signature import INPUT_NAMES, Sample, Signature
from arm.frontend.sounds import rate_for, read_sound
from arm.frontend.tables import Table, read_label_table, read_table

_SPLITS = (
    "calib",
    "calibration",
    "train",
    "training",
    "val",
    "valid",
    "validation",
    "test",
)  # Best to calibrate first.


class DataFiles:
    """Only test data has labels. `notes` says what was assumed or passed over, once the samples have been read."""

    def __init__(self, paths: Iterable[Path], signature: Signature, images: ImageFormat, is_test: bool = False) -> None:
        self.signature, self.images, self.is_test = signature, images, is_test
        self._notes: dict[str, dict[str, None]] = defaultdict(dict)  # By their words without names and numbers.
        self._files, others = data_files(paths := list(paths))
        if others:
            more = f" and {len(others) - 3} more" * (len(others) > 3)
            self._warn(f"These are not data files, so they are not used: {', '.join(map(str, others[:3]))}{more}.")
        tables = self._of_kind("table")
        self._perhaps_lists = set(tables) - set(paths) if 2 * len(tables) < len(self._files) else set()
        self._columns: dict[frozenset[str], tuple[Path, list[str]]] = {}
        self._table = lru_cache(1)(self._read_table)  # Parsing text is slow.
        self.has_images = bool(self._of_kind("image"))
        media = self._of_kind("image") + self._of_kind("sound") or tables
        self._classes = by_folder(media, signature.class_count, self._warn) if is_test else {}

    def __iter__(self) -> Iterator[Sample]:
        warn = self._warn if self.is_test else lambda _: None  # Those notes are about labels.
        for group in self._groups:
            path = next(iter(group.values()))
            where = " and ".join(map(str, group.values()))
            for data in self._contents(path) if len(group) == 1 else [self._joined(group, where)]:
                for sample in self.signature.samples(data, where, warn):
                    yield sample._replace(labels=self._classes.get(path.parent)) if sample.labels is None else sample

    @property
    def notes(self) -> list[str]:
        alike = ([*notes] for notes in self._notes.values())
        return [first + f" So it is with {len(rest)} more files." * bool(rest) for first, *rest in alike]

    def _of_kind(self, kind: str) -> list[Path]:
        return [file for file in self._files if kind_of(file) == kind]

    def _warn(self, note: str) -> None:
        self._notes[re.sub(r"\S*[/\d.]\S*", "", note)][note] = None

    @cached_property
    def _rate(self) -> int:
        return rate_for(self._of_kind("sound"), self.signature, self._warn)

    def _contents(self, path: Path) -> Iterable[Any]:
        kind = kind_of(path)
        if kind == "tensors":
            return [self._one_split(read_tensors(path), str(path))]
        if not self.signature.examples:
            raise InputError(f"{path}: the model has no input to read it as. Give a .pt or .npz file.")
        if kind == "raw":
            return read_raw(path, self.signature.examples)
        if kind == "image":
            signature = self.signature if self.images.is_default else self.signature.in_floats
            return read_images(path, signature.examples[0], self.images)
        if kind == "sound":
            return [read_sound(path, self.signature.in_floats, self._rate)]
        try:
            inputs, labels, _ = self._table(path)
        except InputError as error:
            if path not in self._perhaps_lists:
                raise
            self._warn(f"A table among the other files is not used. {error}")
            return []
        return [{f"input_{i}": batch for i, batch in enumerate(inputs)} | {"labels": labels}]

    def _read_table(self, path: Path) -> Table:
        table = read_table(path, self.signature.in_floats, self.is_test, self._warn)
        first, names = self._columns.setdefault(frozenset(table.names), (path, table.names))
        if names != table.names:
            raise InputError(f"{path}: its columns are in another order than those of {first}. Give both the model's.")
        return table

    @cached_property
    def _groups(self) -> list[dict[str, Path]]:
        """Files such as x_train.npy and y_train.npy belong together, as the arrays of an .npz do. Others are alone."""
        own = {name.lower() for name in self.signature.names}
        roles = {*own, *INPUT_NAMES, *LABEL_NAMES, *CLASS_LIST_NAMES}
        role = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, sorted(roles, key=len, reverse=True)))})(?![a-z])")
        families: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
        for file in self._files:
            split, stem = _split_of(file.stem)
            if file.suffix.lower() in (".npy", ".pt", ".pth", ".csv", ".tsv") and (found := role.search(stem)):
                families[file.parent, role.sub("", stem, 1)].setdefault(f"{found[0]}_{split}".rstrip("_"), file)
        groups = {file: {"": file} for file in self._files}
        for family in families.values():
            found_roles = {_split_of(key)[1] for key in family}
            is_whole = len(own) > 1 and own <= found_roles
            if is_whole or (found_roles & set(LABEL_NAMES) and found_roles & {*own, *INPUT_NAMES}):
                first, *rest = family.values()
                groups = {file: each for file, each in groups.items() if file not in rest} | {first: family}
        return list(groups.values())

    def _joined(self, group: Mapping[str, Path], where: str) -> dict[str, Any]:
        def read(key: str, path: Path) -> Any:
            if kind_of(path) != "table":
                return read_tensors(path)
            if key not in LABEL_NAMES:
                return self._table(path).inputs
            return read_label_table(path) if self.is_test else None

        return {key: read(key, path) for key, path in self._one_split(group, where).items()}

    def _one_split(self, data: Any, where: str) -> Any:
        """Of arrays such as Keras's x_train and x_test, those that are meant for this purpose."""
        if not isinstance(data, Mapping) or set(self.signature.names) <= set(data):
            return data
        parts = {key: _split_of(str(key)) for key in data}
        splits = [split for split in _SPLITS if any(split == each for each, _ in parts.values())]
        if not splits:
            return data
        chosen = splits[-1 if self.is_test else 0]
        if len(splits) > 1:
            self._warn(f"Of {where}, the {chosen} arrays are the {'test' if self.is_test else 'calibration'} data.")
        return {name or "x": data[key] for key, (split, name) in parts.items() if split in (chosen, "")}


def _split_of(name: str) -> tuple[str, str]:
    """("train", "x") for X_train."""
    words = re.split(r"[_\- ]", name.lower())
    split = next((word for word in words if word in _SPLITS), "")
    return split, "_".join(word for word in words if word != split)
