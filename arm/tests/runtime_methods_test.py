"""Programs with several methods that share state: the C API on the host, and the runner on QEMU."""

import ctypes
import gc
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from executorch.runtime import Runtime

from arm.base.errors import ArmError, CheckError, InputError, cache_full
from arm.engines import firmware, link
from arm.engines import host_library as host
from arm.engines.link import WHOLE_STEP, Runner
from arm.formats import container, ethos_u_payload
from arm.formats.header import write_header
from arm.formats.needs import c_definitions, method_plans, needs
from arm.simulator.run import run_payload
from arm.testing import c_api
from arm.testing.c_api import Status
from arm.testing.method_files import (
    FIRST_A,
    FIRST_B,
    FLOAT32,
    INT32,
    READ_B,
    SUITES,
    SWAP_B,
    bundle,
    constant,
    floats,
    limited,
    method_tables,
    methods,
    npu_in_place,
    tensor,
)

M55 = "cortex-m55"
NAMES = ["forward", SWAP_B, READ_B, "read_both", "a_to_b_if", "half_of_a"]
NPU_FILES = ["upstream_two_inputs_u55.bpte", "upstream_two_inputs_u65_direct.pte"]


class Model(c_api.Model):
    def select(self, name):
        return self.call("select_method", name.encode())

    def names(self):
        self.api.arm_aot_method_name.restype = ctypes.c_char_p
        names = (self.api.arm_aot_method_name(ctypes.byref(self.handle), index) for index in range(10))
        return [name.decode() for name in names if name is not None]

    def run(self, method, inputs):
        assert method is None or self.select(method) == Status.OK
        assert self.handle.inputs == len(inputs)
        for index, data in enumerate(inputs):
            assert self.tensor("input", index).bytes == len(data)
            ctypes.memmove(self.tensor("input", index).data, data, len(data))
        self.library.run(self.handle, self.context)
        self.assert_guards()
        outputs = (self.tensor("output", index) for index in range(self.handle.outputs))
        return [ctypes.string_at(output.data, output.bytes) for output in outputs]


@pytest.fixture(scope="module")
def load():
    library = host.Library()
    return lambda file, **changes: Model(library, file, **changes)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    return on_qemu(bundle(methods(), SUITES), tmp_path_factory.mktemp("firmware"))


def on_qemu(file, folder):
    firmware.build(file, M55, folder / "test.elf")
    return firmware.qemu_command(M55, folder / "test.elf")


def assert_shares_state(run):
    assert run("read_both", []) == [FIRST_A, FIRST_B]
    assert run("forward", [bytes([2, 4, 6, 9])]) == [FIRST_A]
    assert run(SWAP_B, [b"efgh"]) == [FIRST_B]
    assert run("half_of_a", []) == [floats(1, 2, 3, 4.5)]
    assert run("a_to_b_if", [b"\0"]) == [b"efgh"]
    assert run("a_to_b_if", [b"\1"]) == run(READ_B, []) == [bytes([2, 4, 6, 9])]


def assert_stops_at_the_limit(run, reset):
    def count(number):
        return [number.to_bytes(4, "little", signed=True)]

    for empty in (reset, lambda: run("set", count(0))):
        for beyond in (4, -(1 << 31)):
            run("set", count(3))
            assert run("get", []) == count(3)
            for method, inputs in [("set", count(beyond)), ("get", []), ("idle", [])]:
                with pytest.raises(InputError, match=re.escape(str(cache_full(3)))):
                    run(method, inputs)
            empty()
            assert run("get", []) == count(0)


def with_npu(name):
    """The file, inputs for its method `npu`, and the outputs that the simulator gives with no tensor shared."""
    method, payload = npu_in_place(name)
    plans = [table | {"non_const_buffer_sizes": method["non_const_buffer_sizes"]} for table in method_tables()]
    plans.insert(1, method)
    file = container.pack([*plans, constant("method_count", len(plans))], [payload], [], [FIRST_A, FIRST_B])
    random = np.random.default_rng(0)
    inputs = [random.bytes(port.nbytes) for port in ethos_u_payload.unpack(payload).inputs]
    return file, inputs, run_payload(payload, inputs, needs(file).fast_scratch_bytes)


def test_methods_share_state_in_exactly_their_arena_until_reset(load):
    model = load(methods())
    assert (model.status, model.handle.needed, model.names()) == (Status.OK, model.arena_size, NAMES)
    assert model.run(None, [FIRST_A]) == [FIRST_A]
    for _ in range(2):
        assert_shares_state(model.run)
        assert model.call("reset") == Status.OK
        assert model.run(None, []) == [FIRST_B]
    small = load(methods(), arena_change=-1)
    assert (small.status, small.handle.needed) == (Status.ARENA_TOO_SMALL, model.arena_size)


def test_an_unknown_name_leaves_the_selection(load):
    model = load(methods([table for table in method_tables() if table["name"] != READ_B]))
    assert model.select("read_both") == Status.OK
    for name in (READ_B, "", "forwar", "forward2", "method_count", "input0_scale"):
        assert model.select(name) == Status.BAD_ARGUMENT
    assert model.call("select_method", None) == Status.BAD_ARGUMENT
    assert model.run(None, []) == [FIRST_A, FIRST_B]


def test_each_method_has_its_own_scales(load):
    model, found = load(methods()), []
    for name, side in [("forward", "input"), (SWAP_B, "input"), (SWAP_B, "output"), (READ_B, "output")]:
        model.select(name)
        found.append((model.tensor(side, 0).scale, model.tensor(side, 0).zero))
    assert found == [(0.5, -1), (0, 0), (0.25, 2), (0.125, 0)]


def test_the_only_method_may_have_any_name(load):
    file = methods(method_tables()[1:2])
    assert list(needs(file).steps) == load(file).names() == [SWAP_B]
    assert load(file).run(None, [b"abcd"]) == [FIRST_B]


def test_without_method_count_only_forward_loads(load):
    first, *others = method_tables()
    file, alone = (container.pack(plans, [], [], [FIRST_A, FIRST_B]) for plans in ([*others, first], [first]))
    model = load(file)
    assert needs(file) == needs(alone) and model.handle.needed == load(alone).handle.needed
    assert (model.names(), model.select(READ_B)) == (["forward"], Status.BAD_ARGUMENT)
    assert model.run("forward", [b"abcd"]) == [FIRST_A]
    with pytest.raises(InputError, match=f"no method named forward, only: {SWAP_B}, {READ_B}"):
        method_plans(container.unpack(container.pack(others, [], [], [])))


@pytest.mark.parametrize("count", [0, -1, 12, 2.0])
def test_a_wrong_method_count_is_corrupt(load, count):
    assert load(methods(count=count), like=methods()).status == Status.CORRUPT
    with pytest.raises(InputError, match="method_count"):
        needs(methods(count=count))


def test_a_fault_in_any_method_fails_the_load(load):
    assert load(methods(), symbols=[]).handle.missing == b"cortex_m::dequantize_per_tensor"
    for index in range(len(NAMES)):
        plans = method_tables()
        plans[index]["values"][0] = {"val": tensor(61)}
        model = load(methods(plans))
        assert (model.status, model.select("forward"), model.names()) == (Status.CORRUPT, Status.BAD_ARGUMENT, [])


def test_a_state_above_its_limit_fails_every_call_until_it_is_set_back(load):
    model = load(limited())
    assert (model.status, model.handle.needed) == (Status.OK, model.arena_size)
    assert_stops_at_the_limit(model.run, lambda: model.call("reset"))
    model.select("set")
    ctypes.c_int32.from_address(model.tensor("input", 0).data).value = 4
    assert model.call("run") == Status.CACHE_FULL
    assert model.api.arm_aot_status_text(Status.CACHE_FULL) == b"the cache is full"


def test_a_runner_outlives_a_full_cache(tmp_path):
    with Runner(on_qemu(limited(), tmp_path)) as runner:
        assert_stops_at_the_limit(lambda method, inputs: runner.run(method, inputs).outputs, runner.reset)


def test_only_a_program_with_a_limit_needs_its_kernel(load):
    assert (needs(limited()).symbols, needs(limited()).context) == (["arm_aot_limit"], 3)
    assert "#define LM_CONTEXT 3 " in write_header(limited(), "lm")
    assert not re.search("_CONTEXT|arm_aot_limit", c_definitions(methods(), "LM"))
    model = load(limited(), symbols=[])
    assert (model.status, model.handle.missing) == (Status.MISSING_KERNEL, b"position.limit")
    with pytest.raises(ArmError, match="error 12: bad argument"):
        model.library.run(model.handle, model.context)


@pytest.mark.parametrize(
    ("file", "status"),
    [
        (limited({"absent": 3}), Status.CORRUPT),
        (limited(read=tensor(48, INT32, 1)), Status.CORRUPT),
        (limited(read=tensor(64, INT32, 1)), Status.CORRUPT),
        (limited(read=tensor(16, FLOAT32, 1)), Status.UNSUPPORTED),
        (limited(read=tensor(16, INT32, 0)), Status.UNSUPPORTED),
        (limited(read=tensor(16, INT32, 2)), Status.UNSUPPORTED),
        (limited({"position": 3, "other": 3}), Status.UNSUPPORTED),
    ],
    ids=["no such state", "two places", "outside the buffer", "a float", "empty", "two elements", "two limits"],
)
def test_a_limit_that_cannot_be_checked_fails_the_load(load, file, status):
    assert load(file).status == status


@pytest.mark.parametrize("limit", [-1, 3.0])
def test_a_limit_that_is_no_count_is_corrupt(load, limit):
    assert load(limited({"position": limit}), like=limited()).status == Status.CORRUPT
    with pytest.raises(InputError, match=r"position\.limit is not a count"):
        needs(limited({"position": limit}))


def test_needs_covers_all_methods():
    found = needs(with_npu(NPU_FILES[0])[0])
    counts = [("forward", 2), ("npu", 1), *zip(NAMES[1:], (2, 0, 0, 4, 1))]
    assert [(name, len(steps)) for name, steps in found.steps.items()] == counts
    assert found.symbols == ["arm_aot_dequantize_m", "arm_aot_ethos_u"]
    assert found.scratch_bytes and found.arena_bytes == 1056 + 4096 + found.scratch_bytes  # 9 * 112 + 16 + 4 * 8


def test_the_self_test_runs_each_suite_from_the_first_state_and_keeps_the_selection(load):
    model = load(bundle(methods(), SUITES))
    model.run(SWAP_B, [b"used"])
    assert (model.handle.tests, model.self_test()) == (4, Status.OK)
    assert model.run(None, [b"abcd"]) + model.run(READ_B, []) == [FIRST_B, b"abcd"]
    for index in range(len(SUITES) + 1):
        model = load(bundle(methods(), [*SUITES[:index], (READ_B, [([], [FIRST_A])]), *SUITES[index:]]))
        model.select("read_both")
        assert (model.self_test(), model.run(None, [])) == (Status.SELF_TEST_FAILED, [FIRST_A, FIRST_B])


@pytest.mark.parametrize("name", NPU_FILES)
def test_the_npu_may_write_over_its_inputs(load, name):
    file, inputs, outputs = with_npu(name)
    model = load(file)
    assert (model.handle.needed, model.run("npu", inputs)) == (model.arena_size, outputs)
    assert_shares_state(model.run)


@pytest.mark.parametrize("name", NPU_FILES)
def test_the_npu_may_write_over_its_inputs_in_the_stock_runtime(name):
    file, inputs, outputs = with_npu(name)
    host.register_with_executorch(needs(file).npu_config)
    values = method_plans(container.unpack(file))[1]["values"]
    shapes = (value["val"][1]["sizes"] for value in values)
    tensors = [torch.frombuffer(bytearray(data), dtype=torch.int8).view(shape) for data, shape in zip(inputs, shapes)]
    method = Runtime.get().load_program(file).load_method("npu")
    assert [output.numpy().tobytes() for output in method.execute(tensors)] == outputs


def test_a_runner_keeps_state_between_calls(command):
    with Runner(command) as runner:
        assert runner.console() == f"Arena: {needs(methods()).arena_bytes} bytes\nSelf-test: 4 passed"
        for _ in range(2):
            with pytest.raises(InputError, match="no method named absent, only: forward, "):
                runner.run("absent", [])
            assert_shares_state(lambda method, inputs: runner.run(method, inputs).outputs)
            runner.reset()
        plain, profiled = (runner.run(SWAP_B, [b"abcd"], profile) for profile in (False, True))
    assert plain.ticks and not plain.layers
    assert [layer[:2] for layer in profiled.layers] == [(0, WHOLE_STEP), (1, WHOLE_STEP)]


def test_a_runner_plays_the_npu_for_any_method(tmp_path):
    file, inputs, outputs = with_npu(NPU_FILES[0])
    with Runner(on_qemu(file, tmp_path), needs(file).npu_config) as runner:
        assert runner.run("npu", inputs).outputs == outputs


def test_a_failed_self_test_is_a_check_error(tmp_path):
    with pytest.raises(CheckError, match="the self-test failed"):
        Runner(on_qemu(bundle(methods(), [(READ_B, [([], [FIRST_A])])]), tmp_path))


@pytest.mark.parametrize("inputs", [[], [b"abc"], [bytes(1 << 20)], [b"abcd", b"abcd"]], ids=len)
def test_wrong_inputs_stop_the_runner(command, inputs):
    runner = Runner(command)
    with pytest.raises(ArmError, match="link to the host broke"):
        runner.run("forward", inputs)
    with pytest.raises(ArmError, match="has stopped"):
        runner.reset()


def test_a_runner_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(link, "_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(ArmError, match="status -9"):
        Runner(["sleep", "60"])


def test_a_runner_leaves_no_process_behind(command):
    closed, dropped = Runner(command), Runner(command)
    pids = [closed._process.pid, dropped._process.pid]
    closed.close()
    closed.close()
    del dropped
    gc.collect()
    script = f"from arm.engines.link import Runner; kept = Runner({command}); print(kept._process.pid)"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pids.append(int(subprocess.check_output([sys.executable, "-c", script], env=env)))
    assert not [pid for pid in pids if os.path.exists(f"/proc/{pid}")]
