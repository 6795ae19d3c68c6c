import subprocess
from pathlib import Path

import pytest

from arm.base.installed import find_program

HERE = Path(__file__).parent
ARCHITECTURES = {
    "v6S-M": ("m0", "m0plus"),
    "v7": ("m3",),
    "v7E-M": ("m4", "m7"),
    "v8-M.baseline": ("m23",),
    "v8-M.mainline": ("m33", "m35p"),
    "v8.1-M.mainline": ("m55", "m85"),
}


@pytest.mark.parametrize(("name", "core"), [(name, core) for name, cores in ARCHITECTURES.items() for core in cores])
def test_each_core_links_with_its_own_libgcc(name, core):
    command = [find_program("arm-none-eabi-readelf"), "--arch-specific", HERE / f"probe_cortex-{core}.elf"]
    attributes = subprocess.check_output(command, text=True)
    assert f"Tag_CPU_arch: {name}\n" in attributes
    assert ("MVE" in attributes) == (core in ("m55", "m85"))


@pytest.mark.parametrize(("fault", "message"), [("overrun", "heap-buffer-overflow"), ("overflow", "integer overflow")])
def test_sanitizers(fault, message):
    assert subprocess.run([HERE / "sanitized_probe", "none"]).returncode == 0
    assert message in subprocess.run([HERE / "sanitized_probe", fault], capture_output=True, text=True).stderr
