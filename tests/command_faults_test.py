"""The files in faults/commands, whose faults showed in what a command read or said."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from arm import aot_compiler, run

FOLDER = Path(__file__).parent / "faults/commands"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Makes a file's data, and gives a command's exit status with its report, or else its error."""
    monkeypatch.chdir(tmp_path)

    def call(name, flags, module=aot_compiler):
        torch.manual_seed(0)
        runpy.run_path(str(path := FOLDER / f"{name}.py"), run_name="__main__")
        status = module.main(["-m", str(path), *flags.split(), "--report", "report.json"])
        return status, capsys.readouterr().err if status else json.loads(Path("report.json").read_text())

    return call


@pytest.mark.parametrize("flags", ["", "--test_data test.npz"])
def test_bare_float64_is_not_read_as_float32(command, flags):
    status, error = command("bin_wrong_type", f"-qd --calibration_data cal.bin {flags}")
    assert status == 2 and "cal.bin: it seems to hold another type" in error


def test_dropout_that_stays_on_is_told_what_to_pass(command):
    status, error = command("dropout_default", "-qd")
    assert status == 2 and "dropout_default.py:" in error and "Pass training=self.training" in error


def test_images_of_every_kind_count(command):
    status, report = command("image_folders", "-qd --calibration_data colours --test_data colours")
    assert (status, report["checked_samples"], report["float_top1_accuracy"], report["top1_accuracy"]) == (0, 9, 1, 1)


@pytest.mark.parametrize("flags", ["-qt ethos-u55-128", "-qt ethos-u85-256", "-qt cortex-m55", "-t TOSA-1.0+FP"])
def test_integers_that_need_64_bits_keep_them(command, flags):
    status, report = command("int64_overflow", f"-d {flags}")
    assert status == 0 and report["sqnr_db"] > 30
    wide = [layer for layer in report["layers"] if "could overflow" in (layer["reason"] or "")]
    assert {"aten.mul.Tensor", "aten.add.Tensor"} <= {layer["op"] for layer in wide}
    assert all("int64_overflow.py:" in layer["source"] for layer in wide)


def test_a_deep_png_reaches_the_program_whole(command):
    status, _ = command("png_16_bit", "--model_input depth.png --outputs out.npz --engine builtin", run)
    assert status == 0 and np.load("out.npz")["output_0"].flatten().tolist() == list(range(1001, 1632, 10))
