"""The files that version 0.1.0 wrote give the outputs that they gave then."""

import ctypes
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import arm
from arm import aot_compiler, run
from arm.base.installed import find_program
from arm.runtime.needs import needs
from arm.simulator.run import run_driver_payload

HERE = Path(__file__).parent
DATA, RUNTIME = HERE / "testdata", HERE.parent.parent / "arm/runtime"
CALLS = np.load(DATA / "calls.npz")
FOR_FIRMWARE = ["u55.pte", "u55_int8.bpte", "u65_direct.pte", "m55_int8.pte", "m4.bpte"]
BUNDLES = [name for name in FOR_FIRMWARE if name.endswith(".bpte")]
NPU_CONFIGS = {"u55": 0x1807, "u65": 0x1000_3008}  # The CONFIG register: product, SHRAM in KiB, log2 of the MACs.
ENGINES = [
    *((name, "qemu") for name in FOR_FIRMWARE),
    *((name, "simulator") for name in FOR_FIRMWARE),
    *((name, "builtin") for name in ("tosa_int.pte", "tosa_float.pte")),
]


def calls_of(name):
    return CALLS[f"{Path(name).stem}.inputs"], CALLS[f"{Path(name).stem}.outputs"]


def arm_run(name, folder, *flags):
    return run.main([str(word) for word in (DATA / name, "--firmware", folder / "firmware.elf", *flags)])


@pytest.mark.parametrize(("name", "engine"), ENGINES)
def test_arm_run_gives_the_first_output(name, engine, tmp_path):
    inputs, expected = calls_of(name)
    np.save(given := tmp_path / "in.npy", inputs[0])
    assert arm_run(name, tmp_path, "--engine", engine, "--model_input", given, "--outputs", tmp_path / "out.npz") == 0
    # A float program runs on PyTorch's kernels, whose order of sums depends on the host's vector unit.
    tolerance = 1e-6 if name == "tosa_float.pte" else 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["output_0"], expected[0], rtol=tolerance, strict=True)


@pytest.mark.parametrize(("name", "engine"), ENGINES)
def test_a_session_gives_every_output(name, engine):
    session, (inputs, expected) = arm.Session(DATA / name, engine), calls_of(name)
    outputs = np.stack([session.run(given)[0].numpy() for given in inputs])
    np.testing.assert_allclose(outputs, expected, rtol=1e-6 if name == "tosa_float.pte" else 0, strict=True)


@pytest.mark.parametrize("name", BUNDLES)
def test_arm_run_passes_a_bundle(name, tmp_path):
    assert arm_run(name, tmp_path, "--report", tmp_path / "run.json") == 0
    assert json.loads((tmp_path / "run.json").read_text())["checked_on"] == "bundled"


def test_needs_gives_the_npu_and_no_more_than_the_released_arena():
    assert needs((DATA / "m55_int8.pte").read_bytes()).arena_bytes <= 1472
    for name in ("u55.pte", "u65_direct.pte"):
        assert needs((DATA / name).read_bytes()).npu_config == NPU_CONFIGS[name[:3]]


Config = ctypes.CFUNCTYPE(ctypes.c_uint32)
Words = ctypes.POINTER(ctypes.c_uint64)
Invoke = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, Words, Words, ctypes.c_int)


class Npu(ctypes.Structure):
    _fields_ = (("config", Config), ("invoke", Invoke))


def simulate(commands, size, addresses, sizes, count):
    regions = [memoryview((ctypes.c_ubyte * sizes[i]).from_address(addresses[i] or 1)).cast("B") for i in range(count)]
    run_driver_payload(ctypes.string_at(commands, size), [bytes(regions[0]), *regions[1:]])
    return 0


@pytest.fixture(scope="module")
def application(tmp_path_factory):
    """application.c and the runtime, built for the host as the manual's Make rules do."""
    folder, compiler = tmp_path_factory.mktemp("application"), [find_program("g++"), "-fPIC", f"-I{RUNTIME}/../.."]
    c99 = ["-x", "c", "-std=c99", "-pedantic", "-Wall", "-Werror"]
    subprocess.run([*compiler, *c99, "-c", HERE / "application.c", "-o", folder / "application.o"], check=True)
    patterns = ["*.cc", "cortex_m/*.cc", "ethos_u/delegate.cc", "runner/all_kernels.cc"]
    patterns += ["ethos_u/simulated/driver.cc", "ethos_u/simulated/settable_npu.cc"]
    sources = [folder / "application.o", *(path for pattern in patterns for path in RUNTIME.glob(pattern))]
    flags = ["-std=c++17", "-fno-exceptions", "-fno-rtti", "-ffp-contract=off", f"-I{RUNTIME}/ethos_u/simulated"]
    subprocess.run([*compiler, *flags, "-shared", *sources, "-o", folder / "application.so"], check=True)
    library = ctypes.CDLL(str(folder / "application.so"))
    library.npu = Npu.in_dll(library, "arm_aot_npu")  # It keeps the callbacks alive.
    library.npu.invoke = Invoke(simulate)
    return library


def load(application, name):
    application.npu.config = Config(lambda: NPU_CONFIGS.get(name[:3], 0))
    file = (DATA / name).read_bytes()
    assert application.load_file(file, len(file)) == 0


def check_calls(application, name):
    inputs, expected = calls_of(name)
    for _ in range(2):  # The second time is after a reset.
        outputs = ctypes.create_string_buffer(expected.nbytes)
        assert application.run(len(inputs), inputs.tobytes(), outputs) == 0
        assert outputs.raw == expected.tobytes()


@pytest.mark.parametrize("name", FOR_FIRMWARE)
def test_the_runtime_gives_the_outputs_of_three_calls(application, name):
    load(application, name)
    check_calls(application, name)


def test_the_released_header_has_enough_arena_and_every_kernel(application):
    assert application.load_from_header() == 0
    check_calls(application, "m55_int8.pte")


@pytest.mark.parametrize("name", BUNDLES)
def test_the_runtime_passes_a_self_test(application, name):
    load(application, name)
    assert application.self_test() == 0


def keys(value, path=""):
    """The path of every key, with [] for any item of a list."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in {f"{path}.{key}", *keys(item, f"{path}.{key}")}}
    return {found for item in value for found in keys(item, f"{path}[]")} if isinstance(value, list) else set()


def test_the_report_has_every_released_key(tmp_path):
    flags = ["-t", "cortex-m55", "-q", "-d", "--io", "int8", "-o", str(tmp_path), "--report", f"{tmp_path}/new.json"]
    assert aot_compiler.main(["-m", str(DATA / "stream.py"), *flags]) == 0
    released, new = (json.loads(path.read_text()) for path in (DATA / "report.json", tmp_path / "new.json"))
    assert ".memory.peak_tensors[].shape" in keys(released)
    assert keys(released) - keys(new) == set()
    assert new["version"] == released["version"]
