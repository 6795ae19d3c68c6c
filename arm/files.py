"""Writes outputs so that a failure or Ctrl-C leaves the previous files whole."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from arm.errors import InputError


def check_writable(path: Path, folder: bool = False) -> None:
    """Refuse, before any work is done and without making anything, a path that could not be written."""
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    wanted_folder = folder or nearest != path
    if nearest.is_dir() != wanted_folder:
        raise InputError(
            f"{path}: cannot write it: {nearest} is {'not ' * wanted_folder}a folder. Choose another path."
        )
    if not os.access(nearest, os.W_OK) or not os.access(nearest if wanted_folder else path.parent, os.W_OK):
        raise InputError(f"{path}: cannot write it: permission denied. Choose another path.")


def write_files(files: Mapping[Path, bytes | str]) -> None:
    """Each file is replaced in one step, and only after all have been written out."""
    drafts: dict[Path, Path] = {}
    try:
        for path, contents in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.with_name(f".arm-aot-{secrets.token_hex(8)}")
            drafts[path].write_bytes(contents.encode(errors="replace") if isinstance(contents, str) else contents)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror}. Choose another path.") from error
    finally:
        for draft in drafts.values():
            if os.path.exists(draft):
                draft.unlink()
