"""Turns labels, as people keep them, into the numbers of classes."""

import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

LABEL_NAMES = ("labels", "label", "targets", "target", "class", "category", "y")
CLASS_LIST_NAMES = ("classes", "class_names", "label_names", "target_names")


def numbered(names: NDArray[Any], classes: int | None, where: str, warn: Callable[[str], None]) -> torch.Tensor | None:
    """By alphabetical rank, as ImageFolder and scikit-learn do it. That needs every class to be there."""
    distinct, ranks, counts = np.unique(names, return_inverse=True, return_counts=True)
    if classes and len(distinct) > classes:  # Some may be typed in several ways, of which the usual one counts.
        plain = [unicodedata.normalize("NFKC", name).casefold().strip(" .") for name in distinct]
        usual = {plain[at]: distinct[at] for at in counts.argsort(kind="stable")}
        distinct, ranks = np.unique(np.array([usual[name] for name in plain])[ranks], return_inverse=True)
    if classes in (None, len(distinct)):
        return torch.from_numpy(ranks.reshape(names.shape))
    if classes != 1:
        cause = f"{where} names {len(distinct)} classes, but the model has {classes}"
        warn(f"{cause}, so there is no top-1 accuracy. Give the classes as numbers.")
    return None


def by_folder(
    files: Sequence[Path], classes: Callable[[], int | None], warn: Callable[[str], None]
) -> dict[Path, torch.Tensor]:
    """Files in several folders side by side are labelled: by the folder's number, or else by its rank."""
    folders = sorted({file.parent for file in files})
    if len(folders) < 2 or len({folder.parent for folder in folders}) > 1:
        return {}
    names, where = [folder.name for folder in folders], f"The folder {folders[0].parent}"
    if not all(map(str.isdecimal, names)):
        ranks = numbered(np.array(names), classes(), where, warn)
        return {} if ranks is None else dict(zip(folders, ranks[:, None]))
    numbers = list(map(int, names))
    if moved := [(rank, number) for rank, number in enumerate(numbers) if number > min(numbers[rank:])]:
        warn(
            f"{where} is labelled by number, so {moved[0][1]} is class {moved[0][1]}. ImageFolder sorts names as text, "
            f"and makes it class {moved[0][0]}: if training did, name each folder by its number there."
        )
    return dict(zip(folders, torch.tensor(numbers)[:, None]))
