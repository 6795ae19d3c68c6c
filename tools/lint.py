#!/usr/bin/env python3
"""Runs the pinned ruff, buildifier and mypy on the checkout."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools import store

ROOT = Path(__file__).resolve().parent.parent
TYPED_PACKAGES = ("mypy", "typing_extensions", "jinja2", "numpy", "pillow", "pytest", "torch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="format and fix what can be, and leave mypy out")
    fix = parser.parse_args().fix
    ruff, buildifier = store.package("ruff") / "bin/ruff", store.package("buildifier") / "bin/buildifier"
    commands: list[list[str | Path]] = [
        [ruff, "check", "--fix" if fix else "--no-fix"],
        [ruff, "format", *([] if fix else ["--check"])],
        [buildifier, *(["-lint=fix"] if fix else ["-mode=check", "-lint=warn"]), "-r", "."],
    ]
    if not fix:
        os.environ["PYTHONPATH"] = os.pathsep.join(str(store.package(name)) for name in TYPED_PACKAGES)
        commands.append([store.package("python") / "bin/python3.11", "-sB", "-m", "mypy"])
    failed = [" ".join(map(str, command)) for command in commands if subprocess.run(command, cwd=ROOT).returncode]
    if failed:
        raise store.ToolError("these failed:\n  " + "\n  ".join(failed))


if __name__ == "__main__":
    store.run_main(main)
