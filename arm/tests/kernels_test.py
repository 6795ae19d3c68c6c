"""The runtime's ATen kernels against PyTorch, on the host and on each kind of core."""

import ctypes
import math
import subprocess
from functools import cache

import pytest
import torch
from executorch.runtime import Runtime

from arm.base.target import TARGETS
from arm.engines import firmware
from arm.engines import host_library as host
from arm.engines.job import Job
from arm.engines.qemu import Board
from arm.formats.needs import needs
from arm.formats.operators import operators
from arm.formats.pte_reader import read_pte
from arm.formats.tensors import from_bytes, to_bytes
from arm.testing.c_api import Model, Status
from arm.testing.cases.harness import assert_like_eager, build
from arm.testing.cases.tables import CASES
from arm.testing.kernel_calls import Example, aten, examples, program_of
from arm.testing.runtime_programs import written

HOST = "host"
MACHINES = [HOST, "cortex-m55", "cortex-m4", "cortex-m0"]
library = cache(host.Library)


def run(machine, pte, inputs, status=Status.OK):
    program = read_pte(pte)
    if machine != HOST:
        return Board(Job(pte, program, TARGETS[machine])).run(inputs, "forward")
    model = Model(library(), pte)
    assert model.status == Status.OK
    for index, pair in enumerate(zip(inputs, program.default.inputs, strict=True)):
        ctypes.memmove(model.tensor("input", index).data, to_bytes(*pair), pair[1].nbytes)
    assert model.call("run") == status
    tensors = (model.tensor("output", index) for index in range(model.handle.outputs))
    return [from_bytes(ctypes.string_at(t.data, t.bytes), v) for t, v in zip(tensors, program.default.outputs)]


def results(machine, calls, status=Status.OK):
    return run(machine, written(program_of(calls)), [x for call in calls for x in call.inputs], status)


@pytest.mark.parametrize("machine", MACHINES)
def test_each_kernel_gives_what_pytorch_does(machine):
    got, wrong = iter(results(machine, examples())), []
    for example in examples():
        limits = {"rtol": 0, "atol": 0} if example.op is aten._to_copy.default else {"rtol": 3e-6, "atol": 3e-6}
        for wanted in example.expected():
            actual = next(got)
            is_real = wanted.is_floating_point()
            if not (torch.allclose(actual, wanted, equal_nan=True, **limits) if is_real else actual.equal(wanted)):
                wrong.append((example, actual, wanted))
    assert not wrong, "\n".join(map(str, wrong[:5]))


def test_the_examples_reach_every_kernel():
    listed = {each.symbol for each in operators() if ">" in each.arguments}
    assert set(needs(written(program_of(examples()))).symbols) == {*listed, "arm_aot_cast"}


@pytest.mark.parametrize("machine", MACHINES)
def test_functions_are_close_over_all_of_their_range(machine):
    """Helium takes numbers under 1e-38 for zeros."""
    torch.manual_seed(0)
    sizes = torch.cat([10 ** torch.linspace(-44, 38, 1500), torch.rand(1500) * 4, torch.rand(1000) * 110])
    x, names = torch.cat([sizes, -sizes]), ["sqrt", "exp", "log", "sigmoid", "tanh", "erf", "sin", "cos"]
    for name, got in zip(names, results(machine, [Example(getattr(aten, name).default, (x,), {}) for name in names])):
        wanted, limit = getattr(x.double(), name)().float(), 0 if name == "sqrt" else 5e-7
        torch.testing.assert_close(got, wanted, rtol=limit, atol=2e-38, equal_nan=True, msg=f"{name}: {{}}".format)


def test_of_equal_scores_the_first_is_chosen_first():
    torch.manual_seed(0)
    scores = torch.randint(-4, 4, (3, 500)).float()
    for count in (1, 70, 500):
        values, places = scores.sort(stable=True, descending=True)
        got = results(HOST, [Example(aten.topk.default, (scores, count), {})])
        torch.testing.assert_close(got, [values[:, :count], places[:, :count]], rtol=0, atol=0)


def test_a_long_sum_stays_accurate():
    (total,) = results(HOST, [Example(aten.sum.dim_IntList, (torch.full((100_000,), 0.1), [0]), {})])
    assert math.isclose(total, 10_000, rel_tol=2e-5)


@pytest.mark.parametrize(
    ("op", "bad"),
    [(op, bad) for op in (aten.gather.default, aten.index_select.default, aten.scatter.src) for bad in (-1, 4, 1 << 32)]
    + [(aten.floor_divide.default, 0)],
)
def test_an_index_outside_its_axis_or_a_division_by_zero_is_bad_input(op, bad):
    x, ones = torch.arange(4), torch.ones(2, dtype=torch.int64)
    args = {aten.scatter.src: (x, 0, ones, x), aten.floor_divide.default: (x[:2], ones)}.get(op, (x, 0, ones))
    calls = [Example(op, args, {})]
    run(HOST, written(program_of(calls)), [y * bad if y is ones else y for y in calls[0].inputs], Status.BAD_INPUT)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.refused])
def test_both_runtimes_run_each_case_in_float(name):
    import executorch.kernels.quantized  # noqa: F401  Registers its kernels, once the runtime is loaded.

    built = build(CASES[name], "ethos-u55-128", quantize=False)
    assert needs(built.pte).missing_operators == []
    if not built.program.delegates():  # Integers alone go to the NPU.
        assert_like_eager(built, run(HOST, built.pte, built.case.inputs))
        host.register_with_executorch()
        method = Runtime.get().load_program(built.pte).load_method("forward")
        assert_like_eager(built, [torch.as_tensor(y) for y in method.execute([x.clone() for x in built.case.inputs])])


def test_mutated_calls_stay_in_bounds(tmp_path):
    """Each file has one call, so that a stray access leaves the arena."""
    compiler = host.compiler("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    compiled = firmware.objects(compiler, [*host.SOURCES, "fuzz/*.cc"])
    firmware.run_tool([*compiler, *compiled, "-static-libasan", "-static-libubsan", "-o", tmp_path / "fuzz"])
    for op, example in {example.op: example for example in reversed(examples())}.items():
        (tmp_path / f"{op}.pte").write_bytes(written(program_of([example])))
    seeds = sorted(tmp_path.glob("*.pte"))
    done = subprocess.run([tmp_path / "fuzz", "1000", *seeds], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = [int(count) for count in done.stdout.split()]
    assert min(counts[Status.OK], counts[Status.CORRUPT]) > 50 * len(seeds)
