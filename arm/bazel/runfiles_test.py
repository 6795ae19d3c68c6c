"""What //arm:aot_compiler carries. This test's runfiles are the compiler's, and pytest."""

import os
from pathlib import Path

import pytest

LIMIT_BYTES = 1_100_000_000


@pytest.fixture(scope="module")
def files():
    tree = os.walk(os.environ["RUNFILES_DIR"], followlinks=True)
    return [os.path.join(folder, name) for folder, _, names in tree for name in names]


def test_size(files):
    total = sum(map(os.path.getsize, files))
    print(f"{total / 1e6:.0f} MB in {len(files)} files")
    assert total < LIMIT_BYTES


@pytest.mark.parametrize("name", ["python3.11", "libtorch_cpu.so", "model-converter"])
def test_has(files, name):
    assert name in {Path(file).name for file in files}


@pytest.mark.parametrize("part", ["tosa_reference_model", "VkLayer", "libvulkan", "qemu-system", "executorch/backends"])
def test_lacks(files, part):
    assert not [file for file in files if part in file]
