"""Each case is wrong on the simulator without its fence, and right with it."""

import pytest
import torch
from torch import int8, int16, int32

from arm.base.options import Options
from arm.base.target import TARGETS
from arm.compiler.backends.ethos_u import backend as ethos_u
from arm.compiler.backends.ethos_u.vela_fences import with_fences
from arm.compiler.dispatch import compile_partition
from arm.formats.tosa_file import serialize_with_nodes
from arm.ir import builtin
from arm.simulator.errors import SimulationError
from arm.simulator.run import run_payload
from arm.testing.sketch import Sketch

OPTIONS = Options(TARGETS["ethos-u55-128"])


def sliced(s, whole, start, shape, dtype=int8):
    return s.op("slice", s.input(whole, dtype), start=start, shape=shape)


def widened(s, x):
    return s.op("rescale", x, dtype=int32, multiplier=(1 << 30,), shift=(30,))


def clamped(s, x):
    return s.op("clamp", x, min=-100, max=100)


def pooled(s, x, kernel, pad=(0, 0, 0, 0)):
    return s.op("max_pool2d", x, kernel=kernel, stride=(1, 1), pad=pad)


def gram_matrix_of_a_slice(s):
    x = sliced(s, (1, 20, 8, 6), (0, 5, 0, 0), (1, 3, 8, 6))
    columns = s.op("transpose", s.op("reshape", x, shape=(3, 8, 6)), perms=(0, 2, 1))
    return s.op("matmul", s.op("reshape", clamped(s, x), shape=(3, 8, 6)), columns, dtype=int32)


def outer_difference_of_a_shared_input(s):
    x = s.input((2, 5, 6))
    again = s.op("reshape", s.op("reshape", x, shape=(1, 2, 5, 6)), shape=(2, 5, 6))
    columns = s.op("transpose", again, perms=(0, 2, 1))
    outer = s.op("sub", widened(s, s.op("reshape", x, shape=(10, 6, 1))), widened(s, s.input((10, 1, 6))))
    other = widened(s, s.op("reshape", columns, shape=(1, 60)))
    return s.op("concat", other, s.op("reshape", outer, shape=(1, 360)), axis=1)


CASES = {
    "scalar_first_in_five_axes": lambda s: s.op("sub", s.constant((1,) * 5, int32), s.input((3,) * 5, int32)),
    "reshape_then_broadcast_of_both": outer_difference_of_a_shared_input,
    "slice_then_transpose_then_matmul": gram_matrix_of_a_slice,
    "slice_then_reduce_max": lambda s: s.op("reduce_max", sliced(s, (1, 4, 2, 8), (0, 0, 0, 3), (1, 4, 2, 4)), axis=3),
    "slice_then_reduce_sum": lambda s: s.op(
        "reduce_sum", widened(s, sliced(s, (1, 6, 4, 12), (0, 0, 0, 0), (1, 6, 2, 3), int16)), axis=3
    ),
    "slice_then_matmul": lambda s: s.op(
        "matmul", sliced(s, (1, 9, 33), (0, 0, 9), (1, 9, 5)), s.input((1, 5, 3)), dtype=int32
    ),
    "slice_then_batched_pool": lambda s: pooled(
        s, sliced(s, (2, 4, 12, 4), (0, 2, 0, 2), (2, 1, 12, 2)), (2, 2), pad=(1, 0, 1, 0)
    ),
    "reduce_max_then_pad": lambda s: s.op("pad", s.op("reduce_max", s.input((6, 4)), axis=1), padding=((2, 0), (0, 0))),
    "reduce_max_then_concat": lambda s: s.op(
        "concat", s.op("reduce_max", s.input((1, 4, 1, 1)), axis=1), s.input((1, 1, 2, 1)), axis=2
    ),
    "reshape_then_reduce_max": lambda s: s.op(
        "reduce_max", s.op("reshape", pooled(s, s.input((1, 2, 256, 1)), (2, 1)), shape=(1, 1, 1, 1, 256)), axis=4
    ),
    "resize_then_rescale": lambda s: widened(
        s, s.op("resize", s.input((1, 3, 6, 12)), mode="nearest", scale=(4, 2, 4, 2), offset=(-1, -1), border=(1, 1))
    ),
}


def run_unmended(sketch):
    graph = sketch.graph()
    payload = ethos_u.compile_tosa(graph, *serialize_with_nodes(graph), OPTIONS).payload
    return run_payload(payload, [tensor.numpy().tobytes() for tensor in sketch.sample])


@pytest.mark.parametrize("name", CASES)
def test_fence_is_needed_and_enough(name):
    sketch = Sketch()
    CASES[name](sketch)
    graph, inputs = sketch.graph(), [tensor.numpy().tobytes() for tensor in sketch.sample]
    (expected,) = builtin.run(graph, sketch.sample)
    assert builtin.run(with_fences(graph), sketch.sample)[0].equal(expected)
    assert run_payload(compile_partition(graph, OPTIONS, name).payload, inputs) == [expected.numpy().tobytes()]

    try:
        outputs = run_unmended(sketch)
    except SimulationError:
        return
    assert outputs != [expected.numpy().tobytes()], "Vela now gets this right: the fence can go"


def test_a_plain_graph_gets_no_fence():
    sketch = Sketch()
    x = sketch.conv(sliced(sketch, (1, 8, 8, 8), (0, 1, 1, 0), (1, 4, 4, 8)), 8)
    sketch.op("concat", clamped(sketch, x), sketch.input(x.shape), axis=3)
    graph = sketch.graph()
    assert [node.outputs for node in with_fences(graph).nodes] == [node.outputs for node in graph.nodes]


def test_a_product_with_a_long_shift_is_at_most_one_step_off():
    sketch = Sketch()
    sketch.op("mul", sketch.input((40, 8), int32), sketch.input((40, 8), int32), shift=33)
    (data,), (expected,) = run_unmended(sketch), builtin.run(sketch.graph(), sketch.sample)
    assert (torch.frombuffer(bytearray(data), dtype=int32) - expected.flatten()).abs().max() == 1


def test_the_wait_that_vela_leaves_out_after_a_batch_of_two_is_reported():
    sketch = Sketch()
    x = pooled(sketch, sketch.input((2, 4, 6, 16)), (3, 1))
    x = sketch.op("rescale", x, dtype=int32, multiplier=(1 << 30,), shift=(30,), input_zp=67)
    sketch.rescale(sketch.op("reduce_sum", x, axis=0), int8, 1)
    with pytest.raises(SimulationError, match="NPU_OP_KERNEL_WAIT is missing"):
        run_unmended(sketch)
