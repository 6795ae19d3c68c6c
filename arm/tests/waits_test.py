"""The waits that are added to Vela's streams. The simulator is the judge of which are missing."""

from dataclasses import replace

import pytest
import torch
from torch import int8, int32
from torch._higher_order_ops import while_loop

import arm
from arm.compiler.backends.ethos_u import backend
from arm.compiler.backends.ethos_u.commands import BRANCH, DMA_WAIT, KERNEL_WAIT, Stream
from arm.compiler.backends.ethos_u.waits import with_missing_waits
from arm.formats.ethos_u_payload import pack, unpack
from arm.ir.interpreter import run_tosa
from arm.simulator.errors import SimulationError
from arm.simulator.run import run_payload
from arm.testing.ethos_u_graphs import FAMILIES, RandomSketch
from arm.testing.sketch import Sketch
from arm.testing.streams import as_bytes, compiled

NO_EFFECT = (0x13, 0)  # NPU_OP_PMU_MASK.


@pytest.fixture
def as_vela_made_it(monkeypatch):
    monkeypatch.setattr(backend, "with_missing_waits", lambda commands: commands)


def edited(payload, edit):
    program = unpack(payload)
    return pack(replace(program, commands=edit(program.commands)))


def sum_over_a_batch():
    s = Sketch()
    x = s.op("max_pool2d", s.input((2, 4, 6, 16)), kernel=(3, 1), stride=(1, 1), pad=(0,) * 4)
    x = s.op("rescale", x, dtype=int32, multiplier=(1 << 30,), shift=(30,), input_zp=67)
    s.rescale(s.op("reduce_sum", x, axis=0), int8, 1)
    return s


BATCHES_OF_TWO = [
    (sum_over_a_batch, "ethos-u55-128", {}),
    (lambda: RandomSketch("batch_of_two", 63), "ethos-u85-512", {"memory_mode": "Shared_Sram", "direct_drive": True}),
    (lambda: RandomSketch("batch_of_two", 119), "ethos-u85-1024", {"memory_mode": "Shared_Sram"}),
]


@pytest.mark.parametrize(("build", "npu", "options"), BATCHES_OF_TWO)
def test_a_batch_of_two_is_right(build, npu, options):
    s = build()
    assert run_payload(compiled(s, npu, **options), as_bytes(s.sample)) == as_bytes(run_tosa(s.graph(), s.sample))


@pytest.mark.parametrize(("build", "npu", "options"), BATCHES_OF_TWO)
def test_vela_alone_leaves_out_a_wait(build, npu, options, as_vela_made_it):
    s = build()
    with pytest.raises(SimulationError, match="NPU_OP_KERNEL_WAIT is missing"):
        run_payload(compiled(s, npu, **options), as_bytes(s.sample))


@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_stream_that_lacks_none_stays_as_it_is(family, npu, as_vela_made_it):
    payload = compiled(s := RandomSketch(family, 0), npu, memory_mode="Shared_Sram")
    run_payload(payload, as_bytes(s.sample))
    assert edited(payload, with_missing_waits) == payload


class Shuffling(torch.nn.Module):
    def forward(self, x, order, steps):
        def step(i, x):
            return i + 1, (x * 2).index_select(0, order) + 1

        return while_loop(lambda i, x: i < steps, step, (torch.zeros((), dtype=int32), x))[1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("wait", [DMA_WAIT, KERNEL_WAIT])
def test_the_waits_around_a_gather_in_a_loop_are_put_back(wait):
    def without_waits(data):
        stream = Stream(data)
        codes = [code for code, _ in stream.commands]
        is_lost = (code == wait and BRANCH not in codes[at : at + 3] for at, code in enumerate(codes))
        return stream.encoded(NO_EFFECT if lost else each for each, lost in zip(stream.commands, is_lost))

    inputs = torch.arange(16).view(4, 4).int(), torch.tensor([2, 0, 3, 1]).int(), torch.tensor(3).int()
    (delegate,) = arm.compile(Shuffling(), inputs, "ethos-u85-256").job.program.delegates()
    data = [next(x for x in inputs if x.numel() == value.numel) for value in delegate.graph.inputs]
    damaged = edited(delegate.payload, without_waits)
    with pytest.raises(SimulationError, match="WAIT is missing"):
        run_payload(damaged, as_bytes(data))
    assert run_payload(edited(damaged, with_missing_waits), as_bytes(data)) == as_bytes([Shuffling()(*inputs)])
