"""Calls arm-aot and arm-run in a folder of their own."""

import json
import runpy
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from arm import aot_compiler, run
from tests.commands.net import DATA, NET


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def report(self):
        assert self.status == 0, self.err
        return json.loads(Path("report.json").read_text())

    @property
    def pte(self):
        return Path(self.report["pte"]).read_bytes()


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    """Each test starts in a folder with net.py and data.pt."""
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)
    torch.save(DATA, "data.pt")
    names = runpy.run_path("net.py")
    return names["ModelUnderTest"].eval().requires_grad_(False), names["ModelInputs"][0]


def _caller(module, capsys, monkeypatch):
    def call(flags):
        monkeypatch.setattr(sys, "argv", ["command", *shlex.split(flags and f"{flags} --report report.json")])
        return Outcome(module.main(), *capsys.readouterr())

    return call


@pytest.fixture
def aot(capsys, monkeypatch):
    return _caller(aot_compiler, capsys, monkeypatch)


@pytest.fixture
def arm_run(capsys, monkeypatch):
    return _caller(run, capsys, monkeypatch)
