"""The line that a command shows on a terminal."""

import sys
import time

from arm.cli.process import show_progress


def test_a_long_stage_shows_the_time_left_and_starts_anew_when_it_is_repeated(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for seconds, done, shown in [
        (0, 1, ""),
        (2, 2, ""),
        (20, 11, ", 2:58 left"),
        (500, 0, ""),
        (510, 50, ", 0:10 left"),
    ]:
        monkeypatch.setattr(time, "monotonic", lambda seconds=seconds: seconds)
        show_progress("checking", done, 100)
        assert capsys.readouterr().err.endswith(f"Checking {done}/100{shown}")
