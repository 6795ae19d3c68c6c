"""The C API on the host, the fuzzer, and the adapter for the stock runtime."""

import ctypes
import itertools
import re
import struct
import subprocess

import pytest
import torch
from executorch.runtime import Runtime

from arm.base.errors import InputError
from arm.engines import embed, firmware
from arm.engines import host_library as host
from arm.formats import container, ethos_u_payload
from arm.formats.bundle import Case, write_bundle
from arm.formats.needs import needs
from arm.formats.pte_reader import read_pte
from arm.formats.tensors import from_bytes, to_bytes
from arm.ir.graph import Quant, Value
from arm.ir.program import Program
from arm.testing import c_api
from arm.testing import runtime_programs as testing
from arm.testing.c_api import Status, Tensor
from arm.testing.programs import accumulator, aten, call, graph_of, stateful
from arm.testing.runtime_programs import (
    TESTDATA,
    calls_for,
    cast,
    chain,
    dequantize,
    edges,
    expected,
    quantize,
    written,
)
from arm.testing.sketch import random_tensor

U55, U65, M55 = "ethos-u55-128", "ethos-u65-256", "cortex-m55"


@pytest.fixture(scope="module")
def load():
    library = host.Library()
    return lambda file, **changes: Model(library, file, **changes)


class Model(c_api.Model):
    def run(self, inputs, status=Status.OK):
        program = read_pte(self.pte)
        for index, (given, value) in enumerate(zip(inputs, program.default.inputs, strict=True)):
            tensor = self.tensor("input", index)
            assert tensor.bytes == value.nbytes
            ctypes.memmove(tensor.data, to_bytes(given, value), tensor.bytes)
        assert self.call("run") == status
        tensors = (self.tensor("output", index) for index in range(self.handle.outputs))
        return [from_bytes(ctypes.string_at(t.data, t.bytes), v) for t, v in zip(tensors, program.default.outputs)]


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


PROGRAMS = {
    "edges": edges,
    "loops": testing.loops,
    "u55": lambda: chain(U55),
    "u65": lambda: chain(U65),
    "u55_direct": lambda: chain(U55, direct_drive=True),
    "u65_direct": lambda: chain(U65, direct_drive=True),
    "cortex_m": lambda: chain(M55),
    "mixed": lambda: chain(U55, M55, U55),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_runs_in_exactly_its_arena_and_keeps_state_until_reset(load, name):
    program = PROGRAMS[name]()
    file, calls = written(program), calls_for(program)
    model = load(file)
    assert (model.status, model.handle.needed) == (Status.OK, model.arena_size)
    for _ in range(2):
        assert_same([model.run(inputs) for inputs in calls], expected(program, calls))
        assert model.call("reset") == Status.OK
    small = load(file, arena_change=-1)
    assert (small.status, small.handle.needed) == (Status.ARENA_TOO_SMALL, model.arena_size)


def test_gives_each_tensor_its_scale(load):
    values = [Value((2,), torch.int8, Quant(0.5 + index, -index)) for index in range(11)]
    model = load(written(Program.of(graph_of(values, [dequantize(values[0]), values[10]]))))
    tensors = [*(model.tensor("input", index) for index in (0, 3, 10)), *(model.tensor("output", i) for i in (0, 1))]
    assert [(t.scale, t.zero) for t in tensors] == [(0.5, 0), (3.5, -3), (10.5, -10), (0, 0), (10.5, -10)]
    assert model.call("input", 11, ctypes.byref(Tensor())) == Status.BAD_ARGUMENT


def test_quantizes_as_pytorch_does(load):
    program, inputs = testing.roundings()
    assert_same(load(written(program)).run(inputs), expected(program, [inputs])[0])


def test_casts_between_all_integers_and_dim_orders(load):
    types = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool)
    orders = (None, (0, 2, 3, 1), (3, 1, 0, 2))
    values = [Value((2, 3, 4, 5), dtype, dim_order=order) for dtype, order in itertools.product(types, orders)]
    pairs = [(value, dtype) for value in values for dtype in (*types, torch.float32)]
    pairs = [(value, dtype) for value, dtype in pairs if (value.dtype, dtype) != (torch.int64, torch.float32)]
    program = Program.of(graph_of(values, [cast(*pair, orders[index % 3]) for index, pair in enumerate(pairs)]))
    torch.manual_seed(0)
    inputs = {value: random_tensor(value.shape, value.dtype) for value in values}
    assert_same(load(written(program)).run(inputs.values()), [inputs[value].to(dtype) for value, dtype in pairs])


@pytest.mark.parametrize("token", [8, -1, 1 << 32])
def test_an_index_outside_the_table_is_an_error(load, token):
    image, flag, tokens = calls_for(edges())[1]
    load(written(edges())).run([image, flag, torch.full_like(tokens, token)], Status.BAD_INPUT)


def test_runs_a_branch_and_a_state_as_exir_writes_them(load):
    model, table = load((TESTDATA / "exir_branch.pte").read_bytes()), torch.arange(12.0).reshape(4, 3)
    for flag, given, rows in [(True, [0, 2], [3, 1]), (False, [1, 1], [1, 1]), (True, [2, 3], [1, 1])]:
        assert_same(model.run([torch.tensor([flag]), torch.tensor(given, dtype=torch.int32)]), [table[rows]])


def test_a_loop_hands_out_and_collects_its_parts_in_order(load):
    (x,), held = calls_for(testing.loops())[0], testing.loops().states["state0"].initial
    delayed, restored, first = load(written(testing.loops())).run([x])
    assert_same([delayed, restored, first], [torch.cat([held, x[:-1]]), x, held])


@pytest.mark.parametrize("fault", ["no step", "no test", "no jump", "more trips", "into a loop", "on another flag"])
def test_a_loop_that_might_not_end_is_refused(load, fault):
    file = written(testing.loops())
    tables = container.unpack(file)
    (plan,) = tables["execution_plan"]
    steps = plan["chains"][0]["instructions"]
    end = max(at for at, step in enumerate(steps) if step["instr_args"][0] == "JumpFalseCall")
    count, compare, jump = (step["instr_args"][1] for step in steps[end - 2 : end + 1])

    def packed():
        return container.pack([plan], {}, [], [bytes(6)])

    assert load(packed()).status == Status.OK
    if fault.startswith("no "):
        del steps[end - ("no jump", "no test", "no step").index(fault)]
    elif fault == "more trips":
        compare["args"] = [compare["args"][0], len(plan["values"]), compare["args"][2]]
        plan["values"].append({"val": ("Int", {"value": -(1 << 30)})})
    else:
        jump |= {"destination_instruction": 2} if fault == "into a loop" else {"cond_value_index": count["args"][0]}
    assert load(packed(), like=file).status == Status.UNSUPPORTED


def test_each_fault_has_its_own_error(load):
    file = written(chain(U55))
    faults = {
        Status.FOREIGN_FILE: load(b"\x1c\0\0\0TFL3" + file[8:], like=file),
        Status.TRUNCATED: load(file[:-1], like=file),
        Status.CORRUPT: load(file.replace(b"scratch_size", b"scratch_sizf"), like=file),
        Status.WRONG_VERSION: load(file.replace(b"ET12", b"ET13"), like=file),
        Status.WRONG_TARGET: load(file, npu_config=needs(file).npu_config + 1),
        Status.MISSING_KERNEL: load(file, symbols=set(needs(file).symbols) - {"arm_aot_dequantize_m"}),
        Status.UNSUPPORTED: load(file.replace(b"forward", b"encoder"), like=file),
        Status.FILE_MISALIGNED: load(file, file_shift=8),
        Status.ARENA_MISALIGNED: load(file, arena_shift=16),
        Status.ARENA_TOO_SMALL: load(file, arena_change=1 - load(file).arena_size),
        Status.FAST_SCRATCH_TOO_SMALL: load(
            (TESTDATA / "upstream_two_inputs_u65_direct.pte").read_bytes(), fast_scratch_bytes=384 * 1024 - 1
        ),
    }
    assert {status: model.status for status, model in faults.items()} == {status: status for status in faults}
    assert {model.call(name) for model in faults.values() for name in ("run", "reset")} == {Status.BAD_ARGUMENT}
    assert faults[Status.MISSING_KERNEL].handle.missing == b"cortex_m::dequantize_per_tensor"
    assert (
        load(written(chain(U65)), npu_config=needs(written(chain("ethos-u55-256"))).npu_config).status
        == Status.WRONG_TARGET
    )


def test_every_truncation_is_refused(load):
    file = written(edges())
    assert {load(file[:size], like=file).status for size in range(0, len(file), 37)} == {Status.TRUNCATED}


def test_a_kernel_of_a_delegate_that_is_not_linked_is_named(load):
    file = written(chain(M55), M55)
    for symbol in needs(file).symbols:
        model = load(file, symbols=set(needs(file).symbols) - {symbol})
        assert model.status == Status.MISSING_KERNEL
        assert model.handle.missing


def test_the_compiler_learns_what_the_runtime_lacks(load):
    real, wide = Value((2, 4), torch.float32), Value((2, 4), torch.float64)
    for name, output in {
        "aten::tan.out": call(aten.tan.default, real),
        "aten::sin.out": call(aten.sin.default, wide),
    }.items():
        file = written(Program.of(graph_of([real, wide], [quantize(real), output])))
        assert needs(file).missing_operators == [name]
        assert load(file).status == Status.MISSING_KERNEL
        with pytest.raises(InputError, match=f"lacks {name}: use the stock ExecuTorch runtime"):
            embed.embedded(file)
    assert load(file, symbols=["arm_aot_quantize_m", "arm_aot_aten_sin"]).status == Status.UNSUPPORTED
    assert needs(written(edges())).missing_operators == []
    assert embed.refusal(written(accumulator())) == "our runtime has no Adder"


def test_only_a_cast_of_floats_needs_the_larger_kernel(load):
    real, wide = Value((2, 4), torch.float32), Value((2, 4), torch.int64)
    casts = [cast(wide, torch.int32), cast(real, torch.int32)]
    small, large = (written(Program.of(graph_of([real, wide], casts[:count]))) for count in (1, 2))
    assert (needs(small).symbols, needs(large).symbols) == (["arm_aot_to_dim_order_copy"], ["arm_aot_cast"])
    assert [load(large, symbols=needs(file).symbols).status for file in (small, large)] == [
        Status.UNSUPPORTED,
        Status.OK,
    ]


def test_self_test_passes_and_sees_each_wrong_output(load):
    program = chain(U55)
    assert load(testing.bundled(edges())).self_test() == Status.OK
    assert load((TESTDATA / "upstream_two_inputs_u55.bpte").read_bytes()).self_test() == Status.OK
    assert load(written(program)).self_test() == Status.BAD_ARGUMENT
    calls = calls_for(program)
    for output, change in [(0, 1e-3), (0, float("nan")), (0, float("inf")), (1, 1)]:
        outputs = expected(program, calls)
        outputs[-1][output].view(-1)[-1] += change
        assert (
            load(write_bundle(written(program), {"forward": map(Case, calls, outputs)})).self_test()
            == Status.SELF_TEST_FAILED
        )


@pytest.mark.parametrize(("is_quantized", "allowed", "too_much"), [(False, 0.004, 0.008), (True, 1, 2)])
def test_self_test_gives_leeway_only_where_floats_are_computed(load, is_quantized, allowed, too_much):
    x, given = Value((3,), torch.float32), torch.tensor([0.001, 50, 2])
    for op, arguments, is_exact in [(aten.mul.Scalar, 1.0, False), (aten.flip.default, [0], True)]:
        y = call(op, x, arguments)
        program = Program.of(graph_of([x], [quantize(y, quant=Quant(1.0, -100)) if is_quantized else y]))
        for change in (0, allowed, too_much):
            (wanted,) = expected(program, [[given]])[0]
            wanted[0] += change
            passes = (
                load(write_bundle(written(program), {"forward": [Case([given], [wanted])]})).self_test() == Status.OK
            )
            assert passes == (change <= (0 if is_exact else allowed))


def test_any_changed_byte_of_the_commands_or_weights_fails_the_self_test(load):
    file = testing.bundled(chain(U55))
    model = load(file)
    assert model.self_test() == Status.OK
    for at in range(file.index(b"COP1"), file.index(b"scratch_size")):
        byte = ctypes.c_uint8.from_address(model.handle.config[0] + at)
        byte.value ^= 0x15
        assert model.self_test() == Status.SELF_TEST_FAILED
        byte.value ^= 0x15


def test_without_its_checksum_the_self_test_still_sees_what_changes_the_result(load):
    file = testing.bundled(chain(U55))[:-8]
    (delegate,) = (node.attrs.delegate for node in chain(U55).default.graph.nodes if node.op == "delegate")
    blocks = ethos_u_payload.unpack(delegate.payload)
    assert load(file).self_test() == Status.OK
    commands, weights = file.index(blocks.commands), file.index(blocks.weights)
    convolution = commands + blocks.commands.index(struct.pack("<HH", 0x0002, 0), 32)  # NPU_OP_CONV
    width = commands + blocks.commands.index(struct.pack("<HH", 0x0111, 4), 32) + 2  # NPU_SET_OFM_WIDTH_M1
    stop = commands + len(blocks.commands) - 4
    for at in (commands + 4, convolution, width, stop, weights + 1, weights + 8, weights + 36):
        damaged = bytearray(file)
        damaged[at] ^= 0x15
        assert load(bytes(damaged), like=file).self_test() in (Status.SELF_TEST_FAILED, Status.DEVICE_FAILED), at


def test_mutated_files_stay_in_bounds(tmp_path):
    compiler = host.compiler("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    compiled = firmware.objects(compiler, [*host.SOURCES, "fuzz/*.cc"])
    firmware.run_tool([*compiler, *compiled, "-static-libasan", "-static-libubsan", "-o", tmp_path / "fuzz"])
    seeds = testing.write_seeds(tmp_path)
    seeded = {symbol for seed in seeds for symbol in needs(embed.program_of(seed.read_bytes())).symbols}
    assert seeded >= set(re.findall(r"X\((\w+)\)", (firmware.RUNTIME / "cortex_m/all_kernels.h").read_text()))
    done = subprocess.run([tmp_path / "fuzz", "2000", *seeds], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = [int(count) for count in done.stdout.split()]
    assert all(counts[: Status.UNSUPPORTED + 1]), "the mutations no longer reach each kind of check"


@pytest.mark.parametrize("name", ["loops", "u55", "u65_direct", "cortex_m", "mixed", "with_portable_kernels"])
def test_the_stock_runtime_runs_our_files(name):
    program = PROGRAMS.get(name, PROGRAMS["mixed"])()
    if name == "with_portable_kernels":
        first, *others = program.default.graph.outputs
        program = stateful(
            graph_of(program.default.graph.inputs, [call(aten.neg.default, first), *others]),
            [program.states["state0"].initial],
        )
    file, calls = written(program), calls_for(program)
    host.register_with_executorch(needs(file).npu_config)
    method = Runtime.get().load_program(file).load_method("forward")
    assert_same([[t.clone() for t in method.execute(inputs)] for inputs in calls], expected(program, calls))


def test_the_stock_runtime_gets_an_error_for_another_npu():
    host.register_with_executorch(needs(written(chain(U65))).npu_config)
    method = Runtime.get().load_program(written(chain(U55))).load_method("forward")
    with pytest.raises(RuntimeError, match="0x30"):  # DelegateInvalidCompatibility
        method.execute(calls_for(chain(U55))[0])
