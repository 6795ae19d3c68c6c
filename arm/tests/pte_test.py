import itertools
import random
import re
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import schema, to_edge
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime, Verification
from torch.utils._pytree import tree_leaves

from arm.api import compile as api
from arm.base.errors import InputError
from arm.base.options import Options
from arm.base.target import TARGETS
from arm.formats import kernels
from arm.formats.memory_plan import Block, plan_memory
from arm.formats.needs import needs
from arm.formats.pte_reader import read_pte
from arm.formats.pte_writer import write_pte
from arm.ir.attributes import Limits
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Quant, Value
from arm.ir.interpreter import Executor
from arm.ir.program import CONVERTS_UNITS, Program
from arm.testing.programs import accumulator, add_quantized, call, executor, graph_of, kernels_of, stateful, traced

aten = torch.ops.aten
TOSA = Options(TARGETS["TOSA-1.0+INT"])
U55 = Options(TARGETS["ethos-u55-128"])
CHANNELS_LAST = (0, 2, 3, 1)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def stock(data, method="forward"):
    program = Runtime.get().load_program(data, verification=Verification.InternalConsistency)
    loaded = program.load_method(method)
    return lambda inputs, keep_alive=(data, program): loaded.execute(list(inputs))


def runners(program):
    """Every way to run a program of CPU operators: as it is, read back, written twice, and on the stock runtime."""
    data = write_pte(program, TOSA)
    again = write_pte(read_pte(data), TOSA)
    return [Executor(program).run, Executor(read_pte(data)).run, stock(data), stock(again)]


@pytest.mark.parametrize("order", [None, CHANNELS_LAST])
def test_units_are_converted_in_place_in_any_dim_order(order):
    b, operands = Builder(TOSA.target), randn(3, 1, 3, 1, 1)
    y = x = Value((1, 3, 4, 5), torch.float32, dim_order=order)
    for target, operand in zip((aten.add.Tensor, aten.mul.Tensor, aten.add.Tensor), operands):
        y = b.call(target, (y, Value.constant(operand)), replace(y), CONVERTS_UNITS)
    program, image = Program.of(b.graph([x], [y])), channels_last(randn(*x.shape)) if order else randn(*x.shape)
    for run in runners(program):
        torch.testing.assert_close(run([image])[0], (image + operands[0]) * operands[1] + operands[2])
    assert needs(write_pte(program, TOSA)).planned_bytes == 2 * x.nbytes


@pytest.mark.parametrize("shape", [(1, 3, 1, 5), (1, 1, 4, 5), (1, 3, 1, 1)])
def test_channels_last_operands_broadcast(shape):
    inputs = [channels_last(randn(1, 3, 4, 5)), channels_last(randn(*shape))]
    values = [Value(tuple(x.shape), x.dtype, dim_order=CHANNELS_LAST) for x in inputs]
    for run in runners(Program.of(graph_of(values, [call(aten.mul.Tensor, *values, dim_order=CHANNELS_LAST)]))):
        torch.testing.assert_close(run(inputs)[0], inputs[0] * inputs[1])


IMAGE, MATRIX, INDICES = randn(1, 3, 4, 6), randn(3, 4), torch.tensor([2, 0])
FUNCTIONS = {
    "numbers_for_tensors": (lambda x, i: (x * 2 + 0.1, i / 2, i * 3, i + 0.5, x > 0, i & 1), MATRIX, INDICES),
    "mixed_types": (lambda x, i: (x[:2, 0] + i, torch.where(i > 0, x[0, :2], -torch.inf)), MATRIX, INDICES),
    "narrow_types": (lambda x, i: (x.half() / 1e3 * 1e5, torch.where(x > 0, x.char(), i[0])), MATRIX, INDICES),
    "lists_and_optionals": (lambda x: F.conv2d(x, x.permute(1, 0, 2, 3)[:, :, :2, :2], None, 2, groups=3), IMAGE),
    "one_number_for_a_pair": (lambda x: aten.avg_pool2d.default(x, 2, 2), IMAGE),
    "float_list": (lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), IMAGE),
    "strings": (lambda x: (F.gelu(x, approximate="tanh"), torch.div(x, x + 3, rounding_mode="floor")), MATRIX),
    "dtypes": (lambda x: (x.sum(1, dtype=torch.float64), (x * 9).to(torch.int16), x.half(), x.bool()), MATRIX),
    "several_outputs": (lambda x: (*x.max(1), *x.topk(2), F.layer_norm(x, [4])), MATRIX),
    "list_of_outputs": (lambda x: (*x.split([1, 3], 1), *x.split([3])), MATRIX),
    "tensor_lists": (lambda x, i: (torch.cat([x, x * x]), x[:, i], x.index_put([i], x[1])), MATRIX, INDICES),
    "factories": (lambda x: (torch.arange(4) + x, torch.full((2,), 7, dtype=torch.int8), torch.ones_like(x)), MATRIX),
    "views": (lambda x: (x.view(-1).unsqueeze(0).exp(), x.t(), x[1], x[:1].squeeze(0), x.expand(2, 3, 4)), MATRIX),
    "channels_last": (lambda x: (x.relu(), x.flatten(1), x.mean(1), x[:, :1] * x), channels_last(IMAGE)),
    "to_channels_last": (lambda x: (channels_last(x), channels_last(x[:, :1]), x.clone()), IMAGE),
    "repeated_passthrough_unused": (lambda x, y, z: (x.neg(),) * 2 + (z, z), MATRIX, MATRIX + 1, MATRIX + 2),
    "scalar_and_empty": (lambda x: (x.sum(), torch.cat([x, x[:0]])), MATRIX),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_calls_equal_eager(name):
    function, *inputs = FUNCTIONS[name]
    program = traced(function, *inputs)
    assert all(kernels.has_cpu_kernel(node.attrs.target) for node in program.default.graph.nodes)
    for run in runners(program):
        torch.testing.assert_close(list(run(inputs)), tree_leaves(function(*inputs)))


def test_reads_nested_branches():
    class Model(torch.nn.Module):
        def inner(self, x):
            return torch.cond(x.max() > 5, lambda x: x * 3, lambda x: x.t().exp().t().contiguous(), (x,)), x + 1

        def forward(self, x):
            a, b = torch.cond(x.sum() > 0, self.inner, lambda x: (x.clone(), x.neg()), (x.sin() + x,))
            return a - x, b

    run = Executor(read_pte(to_edge(torch.export.export(Model(), (MATRIX,))).to_executorch().buffer)).run
    for x in (MATRIX + 9, MATRIX.abs(), MATRIX - 9):
        torch.testing.assert_close(run([x]), list(Model()(x)))


def random_program(rng):
    """Differences and views over a few inputs, states and constants; any may be an output or a next state."""

    def fresh(count):
        return [Value((1, 2, 2, 3), torch.float32, dim_order=rng.choice([None, CHANNELS_LAST])) for _ in range(count)]

    def grow(inputs, steps, outputs):
        values = [*inputs, Value.constant(randn(1, 2, 2, 3) + rng.random())]
        for _ in range(steps):
            a, b, kind = rng.choice(values), rng.choice(values), rng.random()
            if kind < 0.6:
                values.append(call(aten.sub.Tensor, a, b, dim_order=rng.choice([None, CHANNELS_LAST])))
            else:
                values.append(call(aten.view.default, call(aten.view.default, a, [12]), [1, 2, 2, 3]))
        return graph_of(inputs, rng.choices(values, k=outputs))

    states = [randn(1, 2, 2, 3) * i for i in range(rng.randint(0, 3))]
    return stateful(grow(fresh(2 + len(states)), rng.randint(0, 7), 2 + len(states)), states)


def test_random_programs_keep_their_states():
    for seed in range(150):
        program = random_program(random.Random(seed))
        expected, *others = runners(program)
        for step in range(3):
            inputs = [randn(1, 2, 2, 3) + step - i for i in range(2)]
            inputs = [
                channels_last(x) if value.dim_order else x for x, value in zip(inputs, program.default.graph.inputs)
            ]
            wanted = expected(inputs)
            for run in others:
                torch.testing.assert_close(list(run(inputs)), wanted, msg=f"seed {seed}")


def test_a_state_is_written_in_place_unless_its_producer_reads_it():
    assert kernels.COPY not in kernels_of(write_pte(accumulator(), TOSA))
    total = Value((4,), torch.float32)
    counter = stateful(graph_of([total], [call(aten.add.Tensor, total, 1)]), [torch.zeros(4)])
    assert kernels.COPY in kernels_of(write_pte(counter, TOSA))


def test_a_delegate_and_its_state_survive_the_file():
    pte = write_pte(accumulator(), U55)
    program = read_pte(pte)
    (delegate,) = (node.attrs.delegate for node in program.default.graph.nodes if node.op == "delegate")
    assert (delegate.backend, delegate.payload) == ("Adder", b"adds its inputs")
    assert (delegate.compile_specs, delegate.fast_scratch_bytes) == ({"target": b"any"}, 64)
    assert pte.index(delegate.payload) % 16 == 0
    assert [value.quant for value in program.default.graph.outputs] == [Quant(0.25, -3), None, None]
    machine = executor(program, add_quantized)
    assert [machine.run([torch.full((2, 4), 0.5)])[1][0, 0].item() for _ in range(3)] == [3, 4, 5]
    assert (stock(pte, "output0_scale")([]), stock(pte, "output0_zp")([])) == ([0.25], [-3])

    file = deserialize_pte_binary(pte)
    steps = [step.instr_args for step in file.program.execution_plan[0].chains[0].instructions]
    assert [len(step.args) for step in steps if isinstance(step, schema.DelegateCall)] == [3]
    assert file.mutable_data[1].storage == torch.ones(8).numpy().tobytes()


def round_trip(dtype, dim_order=None):
    x = Value(tuple(IMAGE.shape), torch.float32, dim_order=dim_order)
    integer = Node("quantize", (x,), (Value(x.shape, dtype, Quant(0.01, 5), dim_order=dim_order),), Limits()).output
    back = Node("dequantize", (integer,), (Value(x.shape, torch.float32, dim_order=dim_order),), Limits()).output
    return Program.of(graph_of([x], [integer, back]))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_quantize_equals_the_stock_kernels(dtype):
    torch.ops.load_library(str(files("executorch.kernels.quantized") / "libquantized_ops_aot_lib.so"))
    expected = (IMAGE * 100 + 5).round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for run in runners(round_trip(dtype, CHANNELS_LAST)):
        torch.testing.assert_close(list(run([channels_last(IMAGE)])), [expected.to(dtype), (expected - 5) * 0.01])


@pytest.mark.parametrize(
    ("target", "direct_drive", "dtype", "namespace"),
    [
        ("ethos-u55-128", False, torch.int8, "cortex_m"),
        ("ethos-u85-256", False, torch.int16, "cortex_m"),
        ("cortex-m4", False, torch.int8, "cortex_m"),
        ("ethos-u55-128", False, torch.uint8, "quantized_decomposed"),
        ("ethos-u85-256", True, torch.int8, "quantized_decomposed"),
        ("vgf", False, torch.int8, "quantized_decomposed"),
    ],
)
def test_quantize_namespace(target, direct_drive, dtype, namespace):
    pte = write_pte(round_trip(dtype), Options(TARGETS[target], direct_drive=direct_drive))
    assert kernels_of(pte) == (f"{namespace}::quantize_per_tensor.out", f"{namespace}::dequantize_per_tensor.out")


def test_views_and_equal_constants_take_no_room():
    x, weights = Value((256,), torch.float32), randn(256)
    added = call(aten.add.Tensor, call(aten.clone.default, x), Value.constant(weights))
    pte = write_pte(
        Program.of(graph_of([x], [call(aten.view.default, added, [16, 16]), Value.constant(weights)])), TOSA
    )
    assert (kernels_of(pte), needs(pte).planned_bytes) == (("aten::add.out",), 2048)
    assert pte.count(weights.numpy().tobytes()) == 1


def test_planned_blocks_never_overlap_and_chains_are_tight():
    rng = random.Random(0)
    for _ in range(100):
        starts = [rng.randrange(12) for _ in range(15)]
        blocks = [Block(rng.randint(1, 999), start, start + rng.randrange(4)) for start in starts]
        offsets, size = plan_memory(blocks)
        for step in range(16):
            used = [i for b in blocks if b.first <= step <= b.last for i in range(offsets[b], offsets[b] + b.size)]
            assert len(used) == len(set(used)) and max(used, default=0) < size
        assert all(offset % 16 == 0 for offset in offsets.values())

        sizes = [16 * rng.randint(1, 99) for _ in range(8)]
        chain = [Block(size, step, step + 1) for step, size in enumerate(sizes)]
        assert plan_memory(chain)[1] == max(map(sum, itertools.pairwise(sizes)))


def test_kernel_list_is_the_wheels():
    text = (files("executorch.kernels.portable") / "functions.yaml").read_text()
    names = {name if "::" in name else f"aten::{name}" for name in re.findall(r"^- \w+: ([\w.:]+)", text, re.M)}
    left_out = {name for name in names if re.search("backward|et_copy|_empty_dim_order|index_put_$", name)}
    assert names - left_out == {name for name in kernels.STOCK_KERNELS if not name.startswith("quantized")}
    for name in kernels.STOCK_KERNELS - {kernels.COPY, kernels.TO_DIM_ORDER, kernels.CLONE_DIM_ORDER}:
        assert kernels.has_cpu_kernel(kernels.operator_of(name)), name
    assert not kernels.has_cpu_kernel(aten.sort.default)


def test_custom_operator():
    @torch.library.custom_op("pte_test::pick", mutates_args=())
    def pick(x: torch.Tensor, keep: list[bool], gain: float = 2) -> torch.Tensor:
        return x * torch.tensor(keep) * gain

    x = Value((2,), torch.float32)
    pte = write_pte(Program.of(graph_of([x], [call(torch.ops.pte_test.pick.default, x, [True, False])])), TOSA)
    assert kernels_of(pte) == ("pte_test::pick.out",) and not kernels.has_cpu_kernel(torch.ops.pte_test.pick.default)
    assert Executor(read_pte(pte)).run([torch.ones(2)])[0].tolist() == [2, 0]
    with pytest.raises(InputError, match=r"pte_test::pack.*load its library"):
        read_pte(pte.replace(b"pick", b"pack"))


def test_reads_what_exir_writes():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(6, 6)
            self.register_buffer("total", torch.zeros(1, 3, 4, 6))

        def forward(self, x):
            self.total.add_(self.linear(x))
            y = torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x.cos(), (self.total + 1,))
            return y.view(-1).exp(), channels_last(x), *y.max(1)

    model = Model().requires_grad_(False)
    machine = Executor(read_pte(to_edge(torch.export.export(model, (IMAGE,))).to_executorch().buffer))
    for x in (IMAGE.abs(), -2 * IMAGE.abs()):
        torch.testing.assert_close(machine.run([x]), list(model(x)))


def test_bad_files_are_input_errors():
    data = write_pte(accumulator(), U55)
    for size in range(0, len(data), 7):
        with pytest.raises(InputError, match=r"truncated|Not a \.pte"):
            read_pte(data[:size])
    with pytest.raises(InputError, match=r"Not a \.pte"):
        read_pte(b"PK\3\4" + bytes(100))
    rng, refused = random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            read_pte(bytes(damaged))
        except InputError:
            refused += 1
    assert refused > 100


def test_wrong_inputs_are_input_errors():
    x = Value((2,), torch.float32)
    with pytest.raises(InputError, match=r"has int64\[2\], where the program has float32\[2\]"):
        Executor(Program.of(Graph([x], [], [x]))).run([INDICES])


def test_exir_is_not_imported():
    code = f"import sys, {api.__name__}; sys.exit('executorch' in sys.modules)"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}; {code}"], check=True)
