"""Follows docs/tutorial.md: saves its files and runs its commands."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from arm import aot_compiler, run
from arm.base.installed import find_program

TUTORIAL = Path(__file__).parent.parent / "docs/tutorial.md"


def test_the_tutorial(tmp_path):
    commands = {
        "python": [sys.executable],
        **{command.NAME: [sys.executable, "-m", command.__name__] for command in (aot_compiler, run)},
        **{tool: [find_program(tool)] for tool in ("arm-none-eabi-g++", "qemu-system-arm")},
    }
    functions = "".join(f'{name}() {{ {shlex.join(words)} "$@"; }}\n' for name, words in commands.items())
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = []
    for name, language, text in re.findall(r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if name:
            (tmp_path / name).write_text(text)
        elif language == "sh":
            done = subprocess.run(
                ["bash", "-ec", functions + text], cwd=tmp_path, env=env, capture_output=True, text=True
            )
            printed.append(done.stdout + done.stderr)
            assert done.returncode == 0, printed[-1]
        else:
            assert text in printed[-1]

    _, on_npu, for_firmware, on_board = printed
    assert "in 1 delegate, 0 on the CPU" in on_npu and "warning" not in on_npu + for_firmware
    assert float(re.search(r"int8 ([\d.]+)%", on_npu)[1]) >= 90
    assert "It is a square." in on_board
