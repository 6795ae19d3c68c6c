"""What //arm:aot_compiler and //arm:aot_compiler_core carry, and that they differ in nothing else."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

ARM = Path(__file__).parent.parent
FULL, CORE = "aot_compiler", "aot_compiler_core"
FILES = {name: (ARM / f"bazel/{name}.runfiles.txt").read_text().splitlines() for name in (FULL, CORE)}
LIMIT_BYTES = {FULL: 880_000_000, CORE: 650_000_000}
OPTIONAL = ["executorch", "torchao", "pandas", "model_converter", "soxr", "_soundfile_data"]


def test_size():
    sizes = {name: sum(os.path.getsize(ARM.parent / file) for file in files) for name, files in FILES.items()}
    for name, size in sizes.items():
        print(f"{name}: {size / 1e6:.0f} MB in {len(FILES[name])} files")
        assert size < LIMIT_BYTES[name]
    assert sizes[CORE] <= 0.75 * sizes[FULL]


@pytest.mark.parametrize("name", ["python3.11", "libtorch_cpu.so", "vela.ini"])
def test_both_have(name):
    assert all(name in map(os.path.basename, files) for files in FILES.values())


@pytest.mark.parametrize("package", OPTIONAL)
def test_only_the_full_compiler_has(package):
    assert [name for name, files in FILES.items() if any(f"/root/{package}/" in file for file in files)] == [FULL]


@pytest.mark.parametrize(
    "part",
    [
        "onnxruntime/capi",
        "ai_edge_litert",
        "/root/transformers/",
        "tosa_reference_model",
        "VkLayer",
        "libvulkan",
        "qemu-system",
        "executorch/backends",
        "arm/test",
    ],
)
def test_both_lack(part):
    assert not [file for files in FILES.values() for file in files if part in file]


@pytest.mark.parametrize("package", ["onnx", "onnxruntime", "ai_edge_litert", "transformers"])
def test_neither_has_the_extra(package):
    test_both_lack(f"/root/{package}/")


@pytest.fixture(scope="module")
def compile_with(tmp_path_factory):
    """Runs a compiler with its own runfiles alone. This test's hold those of both."""
    home = tmp_path_factory.mktemp("compilers")
    for program, files in FILES.items():
        shutil.copy(ARM / program, home)
        for file in files:
            link = Path(os.path.normpath(home / f"{program}.runfiles" / ARM.parent.name / file))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(ARM.parent / file)

    def run(program, folder, *flags):
        folder.mkdir(exist_ok=True)
        return subprocess.run([home / program, *flags], cwd=folder, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("target", ["ethos-u55-128", "cortex-m55"])
def test_both_write_the_same_bytes(target, compile_with, tmp_path):
    written = []
    for program in (FULL, CORE):
        flags = f"-m digits -t {target} -q -d -o a.pte --header a.h --report a.json --report a.html"
        done = compile_with(program, tmp_path / program, *flags.split())
        assert done.returncode == 0, done.stderr
        written.append({file.name: file.read_bytes() for file in (tmp_path / program).iterdir()})
    assert len(written[0]) == 4 and written[0] == written[1]


@pytest.mark.parametrize("flags", ["-m add -q -d --etrecord", "-m add -t vgf -d"])
def test_the_core_names_the_full_compiler_for_what_it_lacks(flags, compile_with, tmp_path):
    refused = compile_with(CORE, tmp_path, *flags.split())
    assert refused.returncode == 2 and "//arm:aot_compiler." in refused.stderr, refused.stderr
    assert not list(tmp_path.glob("*.pte"))
    done = compile_with(FULL, tmp_path, *flags.split())
    assert done.returncode == 0 and list(tmp_path.glob("*.pte")), done.stderr


def test_the_core_writes_a_bundle_without_its_etrecord(compile_with, tmp_path):
    done = compile_with(CORE, tmp_path, "-m", "add", "-q", "-d", "--bundleio", "-o", "add.bpte")
    assert done.returncode == 0 and "add_etrecord.bin is not written" in done.stderr, done.stderr
    assert os.listdir(tmp_path) == ["add.bpte"]


def test_the_core_knows_that_a_name_is_no_model(compile_with, tmp_path):
    assert "no such model" in compile_with(CORE, tmp_path, "-m", "digit").stderr


MODEL = """
import importlib, torch
for name in '''amp ao.nn ao.pruning ao.quantization ao.quantization.quantize_fx autograd distributed.fsdp distributions
    export fft func futures fx hub jit library linalg masked nested nn.attention.flex_attention nn.utils.prune onnx
    optim package profiler quantization signal sparse special testing utils.checkpoint
    distributed.checkpoint utils.data utils.flop_counter'''.split():
    importlib.import_module("torch." + name)
ModelUnderTest, ModelInputs = torch.nn.Conv2d(3, 2, 1), (torch.randn(1, 3, 4, 4),)
"""


def test_the_core_has_torch_s_public_packages_and_reads_images(compile_with, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    for name in ("grey.png", "grey.jpg"):
        Image.linear_gradient("L").convert("RGB").save(tmp_path / name)
    done = compile_with(CORE, tmp_path, "-m", "model.py", "-q", "-d", "--calibration_data", "grey.png", "grey.jpg")
    assert done.returncode == 0, done.stderr
