"""Follows the manual's worked examples: saves their files, runs their commands and checks what those print."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from arm import aot_compiler, run
from arm.base.installed import find_program

DOCS = Path(__file__).parent.parent / "docs"
DECIBELS = r"\d+\.\d"  # Calibration is in floats, so these may differ a little from machine to machine.


def blocks(page):
    """The file name that comes before each block of code, if any, its language and its text."""
    return re.findall(r"(?:`(\S+\.\w+)`:\n\n)?```(\w+)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def shell(script, folder):
    commands = {
        "python": [sys.executable],
        "arm-aot": [sys.executable, "-m", aot_compiler.__name__],
        "arm-run": [sys.executable, "-m", run.__name__],
        **{tool: [find_program(tool)] for tool in ("arm-none-eabi-g++", "qemu-system-arm")},
    }
    functions = "".join(f'{name}() {{ {shlex.join(words)} "$@"; }}\n' for name, words in commands.items())
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(["bash", "-ec", functions + script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def assert_shows(printed, line):
    found = re.search(f"({DECIBELS})".join(map(re.escape, re.split(DECIBELS, line))), printed)
    assert found, f"{line!r} is not in:\n{printed}"
    shown = list(map(float, re.findall(DECIBELS, line)))
    assert list(map(float, found.groups())) == pytest.approx(shown, abs=0.25), printed


def follow(page, folder):
    """Gives what each block of commands printed."""
    printed = []
    for name, language, text in blocks(page):
        if name:
            (folder / name).write_text(text)
        elif language == "sh":
            printed.append(shell(text, folder))
        else:
            for line in text.splitlines():
                assert_shows(printed[-1], line)
    return printed


def test_the_tutorial(tmp_path):
    _, on_npu, for_firmware, on_board = follow("tutorial.md", tmp_path)
    assert "in 1 delegate, 0 on the CPU" in on_npu and "warning" not in on_npu + for_firmware
    assert float(re.search(r"int8 ([\d.]+)%", on_npu)[1]) >= 90
    assert "It is a square." in on_board


def test_state_and_several_methods(tmp_path):
    in_python, by_command = follow("state.md", tmp_path)
    assert "Warning" not in in_python and "in one inference" in by_command
    *_, build_and_run = (text for _, language, text in blocks("tutorial.md") if language == "sh")
    assert "It is the older frame." in shell(build_and_run, tmp_path)


def test_low_accuracy(tmp_path):
    in_int8, mixed = follow("accuracy.md", tmp_path)
    assert "error: Accuracy is low" in in_int8 and re.search(r"Moved to int16, .* dB: first \(\S+\)\.", mixed)
