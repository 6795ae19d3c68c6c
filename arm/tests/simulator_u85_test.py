"""What only a U85 has. simulator_test.py runs random graphs and damaged streams on all the NPUs."""

import pytest
import torch
from torch import int8, int16, int32
from torch._higher_order_ops import while_loop

import arm
from arm.formats.ethos_u_payload import unpack
from arm.ir.interpreter import run_tosa
from arm.simulator import npu, u85_operations
from arm.simulator.errors import SimulationError
from arm.simulator.run import Simulator, run_payload
from arm.testing.sketch import Sketch
from arm.testing.streams import as_bytes, commands_of, compiled, with_command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
U85 = "ethos-u85-256"
FAST, SPARSE = 0x01, 0x10


def assert_exact(sketch, payload):
    assert run_payload(payload, as_bytes(sketch.sample)) == as_bytes(run_tosa(sketch.graph(), sketch.sample))


def parameter(value):
    return lambda words: [words[0] & 0xFFFF | value << 16, *words[1:]]


def linear(levels, is_sparse=False):
    sketch = Sketch()
    sketch.conv(sketch.input((1, 1, 1, 128)), 128, 1)
    weights = sketch.nodes[0].inputs[1].data
    weights.copy_(torch.linspace(-127, 127, levels).round()[torch.randint(levels, weights.shape)])
    weights.view(-1, 4)[:, 1:3] *= not is_sparse
    return sketch


@pytest.mark.parametrize("macs", [128, 1024])
@pytest.mark.parametrize(("levels", "kind"), [(3, 2), (15, 0), (255, 1)], ids=["2 bits", "4 bits", "raw"])
def test_each_kind_of_fast_weights(macs, levels, kind):
    payload = compiled(sketch := linear(levels), f"ethos-u85-{macs}")
    registers = {name: value for _, name, value in commands_of(payload)}
    assert (registers["WEIGHT_FORMAT"], unpack(payload).weights[registers["WEIGHT_BASE"]]) == (FAST, kind)
    assert_exact(sketch, payload)


@pytest.mark.parametrize(("macs", "format"), [(128, SPARSE | FAST), (1024, SPARSE)])
def test_sparse_weights(macs, format):
    payload = compiled(sketch := linear(255, is_sparse=True), f"ethos-u85-{macs}")
    assert ("WEIGHT_FORMAT", format) in {command[1:] for command in commands_of(payload)}
    assert_exact(sketch, payload)


def test_a_loaded_program_decodes_its_weights_once(monkeypatch):
    payload, simulator = compiled(sketch := linear(255), U85), Simulator()
    calls, read = [], u85_operations.read_weights
    monkeypatch.setattr(u85_operations, "read_weights", lambda *arguments: calls.append(1) or read(*arguments))
    for x in (sketch.sample[0], ~sketch.sample[0]):
        assert simulator.run_payload(payload, as_bytes([x])) == as_bytes(run_tosa(sketch.graph(), [x]))
    assert len(calls) == 1


@pytest.fixture(scope="module")
def chain():
    """A convolution and a product in one chain, each with a table, and then a pool."""
    s = Sketch()
    x = s.op("table", s.conv(s.input((1, 6, 5, 8)), 32), table=s.constant((256,)).data)
    x = s.op("table", s.rescale(s.op("mul", x, s.input(x.shape), dtype=int32), int8, 6), table=s.constant((256,)).data)
    s.op("max_pool2d", x, kernel=(2, 2), stride=(1, 1), pad=(0,) * 4)
    assert_exact(s, payload := compiled(s, U85))
    return payload, as_bytes(s.sample)


@pytest.mark.parametrize(
    ("name", "which", "change", "message"),
    [
        ("NPU_OP_CONV", 0, lambda _: [], "chain buffer 0, which nothing in this chain wrote"),
        ("NPU_OP_ELEMENTWISE", 0, lambda _: [], "NPU_OP_POOL at .*: a chain has not ended"),
        ("NPU_OP_ELEMENTWISE", 0, parameter(12), "no elementwise mode 12"),
        ("NPU_OP_DMA_WAIT", 0, lambda _: [], "NPU_OP_CONV at .*NPU_OP_DMA_WAIT is missing"),
        ("NPU_OP_DMA_WAIT", 1, lambda _: [], "NPU_OP_ELEMENTWISE at .*NPU_OP_DMA_WAIT is missing"),
        ("DMA0_DST", 1, lambda words: [words[0], 0], "overwrites a table that no operation has used yet"),
        ("ACTIVATION", 0, parameter(4 | 3 << 5), "the table takes in byte 768 .* which nothing wrote"),
        ("ACTIVATION", 0, parameter(16), "activation function 16 is not simulated"),
        ("ACC_FORMAT", 0, lambda _: [], "it needs ACC_FORMAT, which no command has set"),
        ("ACC_FORMAT", 0, parameter(0x302), "NPU_SET_ACC_FORMAT at .* reserved bits"),
        ("ACC_FORMAT", 0, parameter(0x310), "accumulators"),
        ("ACC_FORMAT", 0, parameter(0x500), "this NPU has no micro block 5"),
        ("IFM_PRECISION", 0, parameter(0x4001), "three rows of tiles, which is not simulated"),
        ("IFM2_BASE0", 0, lambda words: [words[0], 1 << 20], "the IFM2 spans .* outside"),
        ("WEIGHT_LENGTH", 0, lambda words: [words[0], words[1] - 32], "weight stream"),
    ],
)
def test_an_error_names_its_cause(chain, name, which, change, message):
    payload, inputs = chain
    with pytest.raises(SimulationError, match=message):
        run_payload(with_command(payload, name, change, which), inputs)


def test_an_accumulator_that_overflows():
    s = Sketch()
    s.op("reduce_sum", s.input((1, 2, 2, 8), int32), axis=3)
    assert_exact(s, payload := compiled(s, U85))
    with pytest.raises(SimulationError, match="overflows the 32-bit accumulator"):
        run_payload(payload, as_bytes([torch.full_like(s.sample[0], 1 << 29)]))


def test_a_block_must_not_end_inside_a_brick():
    """Vela 5.1 gave this maximum of an unscaled product blocks of 8 channels."""
    s = Sketch()
    x, y = (s.input((1, 14, 14, 96), int16) for _ in range(2))
    s.op("reduce_max", s.op("mul", x, y, dtype=int32), axis=1)
    assert_exact(s, payload := compiled(s, "ethos-u85-128"))
    with pytest.raises(SimulationError, match="blocks of 8 cut the OFM's 96 channels inside a brick of 16"):
        run_payload(with_command(payload, "OFM_BLK_DEPTH_M1", parameter(7), -1), as_bytes(s.sample))


class Doubling(torch.nn.Module):
    def forward(self, x, steps):
        return while_loop(lambda i, x: i < steps, lambda i, x: (i + 1, x * 2 + 1), (torch.zeros((), dtype=int32), x))[1]


def doubling_inputs(steps):
    return torch.arange(4, dtype=int32), torch.tensor(steps, dtype=int32)


@pytest.fixture(scope="module")
def loop():
    return arm.compile(Doubling(), doubling_inputs(3), U85).job.program.delegates()[0].payload


@pytest.mark.parametrize("steps", [0, 1, 9])
def test_a_loop_takes_as_many_steps_as_its_input_says(loop, steps):
    inputs = doubling_inputs(steps)
    assert run_payload(loop, as_bytes(inputs)) == as_bytes([(inputs[0] + 1 << steps) - 1])


def test_wrong_branches_are_errors(loop, monkeypatch):
    inputs = as_bytes(doubling_inputs(9))
    with pytest.raises(SimulationError, match="no command starts at 0x6"):
        run_payload(with_command(loop, "NPU_OP_BRANCH", lambda words: [words[0], 6]), inputs)
    with pytest.raises(SimulationError, match="may still be setting the result flag"):
        run_payload(with_command(loop, "NPU_OP_KERNEL_WAIT", parameter(1), 1), inputs)
    monkeypatch.setattr(npu, "_MAX_BRANCHES", 10)
    with pytest.raises(SimulationError, match="has not stopped after 10 branches"):
        run_payload(loop, inputs)


def test_a_gather_checks_its_indices():
    s = Sketch()
    s.op("gather", s.input((2, 9, 16)), s.input((2, 5), int32, 0, 8))
    assert_exact(s, payload := compiled(s, U85))
    with pytest.raises(SimulationError, match="an index is not in 0 to 8"):
        run_payload(payload, as_bytes([s.sample[0], s.sample[1] + 9]))
