"""arm-run, as its users call it."""

from pathlib import Path

import numpy as np
import pytest
import torch

import arm
from arm.cli import run_command
from arm.engines import reference
from arm.engines.table import ENGINES
from arm.formats.bundle import Case, read_bundle, write_bundle
from tests.commands.net import DATA, FORMULA, sqnr


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_runs_the_given_input(arm_run, net, engine):
    assert tuple(ENGINES) == run_command.ENGINES
    if engine == "reference" and not reference.available():
        pytest.skip("the TOSA reference model is not installed")
    target = "vgf" if engine == "vulkan" else "ethos-u55-128"
    np.save("x.npy", DATA[:1].numpy() * 5)
    report = arm_run(f"-m net.py -t {target} --model_input x.npy --engine {engine} --outputs y.npz").report
    assert (report["engine"], report["delegates"]) == (engine, 1)
    assert sqnr(net[0](DATA[:1] * 5), np.load("y.npz")["output_0"]) == pytest.approx(report["sqnr_db"], abs=0.01)
    assert report["sqnr_db"] > 30
    if engine == "qemu":
        assert report["instructions"] > 0 and Path(report["firmware"]).read_bytes()[:4] == b"\x7fELF"


def test_a_bare_program_takes_real_or_quantized_input(aot, arm_run, net):
    (given,), (answer,) = map(aot("-m net.py -qd --io int8 -o net.pte").report.get, ("inputs", "outputs"))
    torch.save(net[1], "real.pt")
    (net[1] / given["scale"] + given["zero_point"]).round().clamp(-128, 127).to(torch.int8).numpy().tofile("int8.bin")
    for name in ("real.pt", "int8.bin"):
        report = arm_run(f"net.pte --engine simulator --model_input {name} --outputs y.npz").report
        assert (report["sqnr_db"], report["inputs"], report["target"]) == (None, [given], "ethos-u55-128")
        result = (np.load("y.npz")["output_0"].astype(np.float32) - answer["zero_point"]) * answer["scale"]
        assert sqnr(net[0](net[1]), result) > 30
    assert "filled with ones" in arm_run("net.pte --engine qemu --report run.html").err
    assert "Instructions by step" in Path("run.html").read_text()


@pytest.mark.parametrize(("flags", "engine"), [("-t cortex-m4 -q", "simulator"), ("-t cortex-m55", "builtin")])
def test_a_cortex_m_file_is_checked_without_qemu_or_a_compiler(aot, arm_run, monkeypatch, flags, engine):
    assert aot(f"-m net.py -d {flags} --bundleio -o net.bpte").status == 0
    monkeypatch.setattr("arm.base.installed.shutil.which", lambda *_, **__: None)
    report = arm_run("net.bpte --min_sqnr 90").report
    assert (report["engine"], report["checked_on"]) == (engine, "bundled")


def test_a_bundle_is_compared_with_its_outputs(arm_run, net):
    with pytest.warns(UserWarning):
        arm.compile(*net, "TOSA-1.0+INT").save("net.bpte")
    report = arm_run("net.bpte").report
    assert (report["engine"], report["sqnr_db"]) == ("builtin", 99)
    bundle = read_bundle(Path("net.bpte").read_bytes())
    (case,) = bundle.suites["forward"]
    Path("net.bpte").write_bytes(write_bundle(bundle.pte, {"forward": [Case(case.inputs, [case.outputs[0] * 1.1])]}))
    assert arm_run("net.bpte").status == 1


def test_a_run_fails_unless_it_ran_and_matched(aot, arm_run):
    Path("cut.pte").write_bytes(aot("-m net.py -qd -t ethos-u85-256 -o u85.pte").pte[:300])
    torch.save(DATA[:1] * 50, "glare.pt")
    for flags, status, message in (
        ("u85.pte --engine builtin", 2, "a file does not keep"),
        ("u85.pte --io int8", 2, "--io is for compiling"),
        ("u85.pte --model_input data.pt", 2, "data.pt: it has several samples"),
        ("cut.pte", 2, "cut.pte: "),
        ("net.py", 2, "A model is given with --model_name"),
        ("-m net.py --calibration_data data.pt --model_input glare.pt --engine builtin", 1, "Accuracy is low"),
    ):
        done = arm_run(flags)
        assert done.status == status and message in done.err, flags
    assert arm_run("-m net.py --no_quantize --no_delegate").report["sqnr_db"] == 99


@pytest.mark.parametrize(
    "formula",
    [
        "x.view(1, -1) * 2",
        "x.view(6, 20).topk(3)[0]",
        "x.topk(2, 1)[0].view(-1), x",
        "x.double().sin().float().view(-1)",
        "(x * 2).as_strided((4, 9), (7, 2))",
    ],
)
def test_the_model_never_sees_that_cortex_m_reads_channels_last(arm_run, formula):
    Path("view.py").write_text(FORMULA.format(formula).replace("1, 32", "2, 3, 4, 5"))
    report = arm_run("-m view.py -t cortex-m4 --engine qemu").report
    assert report["inputs"][0]["dim_order"] == [0, 2, 3, 1]
    assert report["sqnr_db"] > 30
