"""The pip package, installed outside the checkout from a wheel and from a git URL."""

import json
import os
import shutil
import zipfile

import pytest

from tests.integration.testing import ENVIRONMENT, copy_checkout, run
from tools import store


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pip")
    source = copy_checkout(folder / "source")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *command, cwd=source)
    run(store.package("python") / "bin/python3.11", "-m", "venv", "venv", cwd=folder)
    run("venv/bin/pip", "wheel", "--no-deps", "./source", cwd=folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(home, request):
    """Runs a command with that install first on PATH."""
    urls = {"wheel": f"file://localhost{next(home.glob('*.whl'))}", "git": f"git+file://localhost{home}/source"}
    run("venv/bin/pip", "install", "--no-compile", f"arm-aot[vgf] @ {urls[request.param]}", cwd=home)
    tools = [home / "venv", *map(store.package, ("arm_gcc", "qemu", "cmake"))]
    env = ENVIRONMENT | {"PATH": os.pathsep.join([*(f"{folder}/bin" for folder in tools), *os.get_exec_path()])}
    yield lambda *command, cwd: run(*command, cwd=cwd, env=env)
    run("venv/bin/pip", "uninstall", "--yes", "arm-aot", cwd=home)


def test_the_wheel_has_every_file_of_the_product_and_no_test(home):
    names = {name for name in zipfile.ZipFile(next(home.glob("*.whl"))).namelist() if name.startswith("arm/")}
    files = set(run("git", "ls-files", "arm", cwd=home / "source").split())
    for_developers = ("arm/tests/", "arm/testing/", "bazel", ".bzl", "/fuzz/")
    assert {name for name in files if not any(word in name for word in for_developers)} <= names
    assert not [name for name in names if any(word in name for word in for_developers)]


def test_the_example_compiles_and_runs(installed, tmp_path):
    installed("arm-aot", cwd=tmp_path)
    (program,) = tmp_path.glob("*.pte")
    installed("arm-run", program, "--engine", "qemu", "--report", "run.json", cwd=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["instructions"] > 0


def test_the_vgf_extra(installed, tmp_path):
    installed("arm-aot", "-m", "add", "-t", "vgf", "-d", "--report", "add.json", cwd=tmp_path)
    assert json.loads((tmp_path / "add.json").read_text())["delegates"] == 1


def test_the_runtime_is_copied_out_and_built_with_cmake(installed, tmp_path):
    sources = installed("python", "-c", "import arm.runtime; print(arm.runtime.__path__[0])", cwd=tmp_path)
    shutil.copytree(sources.strip(), tmp_path / "arm/runtime")
    installed("arm-aot", "-m", "digits", "-t", "cortex-m4", "-q", "--header", "model.h", cwd=tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(CMAKE)
    settings = [
        "-DCMAKE_SYSTEM_NAME=Generic",
        "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY",
        "-DCMAKE_C_COMPILER=arm-none-eabi-gcc",
        "-DCMAKE_CXX_COMPILER=arm-none-eabi-g++",
        *(f"-DCMAKE_{language}_FLAGS={M4}" for language in ("C", "CXX", "ASM")),
    ]
    installed("cmake", "-B", "out", *settings, cwd=tmp_path)
    installed("make", "-C", "out", cwd=tmp_path)
    qemu = "qemu-system-arm -M mps2-an386 -nodefaults -display none -semihosting -kernel out/firmware"
    installed(*qemu.split(), cwd=tmp_path)  # Its status is that of the inference.


M4 = "-mcpu=cortex-m4 -mfloat-abi=hard -ffreestanding"
CMAKE = """
cmake_minimum_required(VERSION 3.16)
project(firmware C CXX ASM)
add_subdirectory(arm/runtime arm_aot)
set(B ${CMAKE_SOURCE_DIR}/arm/runtime/boards)
add_executable(firmware arm/runtime/example.c ${B}/startup.cc ${B}/memory.cc ${B}/mps.cc ${B}/semihosting.cc)
target_compile_options(firmware PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-exceptions>)
target_link_libraries(firmware arm_aot -nostdlib -T${B}/mps2_an386.ld -T${B}/sections.ld gcc)
"""
