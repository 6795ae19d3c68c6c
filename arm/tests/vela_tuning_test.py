import random

import pytest
from torch import int8, int16, int32

from arm.base.options import Options
from arm.base.target import TARGETS
from arm.compiler.backends.ethos_u.backend import compile_as_it_is
from arm.compiler.backends.ethos_u.tuning import tune
from arm.compiler.backends.ethos_u.vela_faults import avoid_vela_faults
from arm.ir.interpreter import run_tosa
from arm.simulator.run import run_payload
from arm.testing.sketch import Sketch, assert_same, estimate, random_tensor

U55, U85 = Options(TARGETS["ethos-u55-128"]), Options(TARGETS["ethos-u85-256"])
IMAGE = (1, 16, 16, 32)


def compiled_untuned(graph, options):
    return compile_as_it_is(avoid_vela_faults(graph, options.target), options)


def assert_exact(graph, sample):
    wanted = run_tosa(graph, sample)
    for options in (U55, U85):
        form = tune(graph, options.target)
        assert_same(run_tosa(form, sample), wanted)
        outputs = run_payload(compiled_untuned(form, options).payload, [x.numpy().tobytes() for x in sample])
        assert outputs == [x.numpy().tobytes() for x in wanted]


def looked_up(s, x):
    if x.dtype == int8:
        return s.op("table", x, table=random_tensor((256,), int8))
    wide = s.op("table", x, dtype=int32, table=random_tensor((513,), int16, -9999, 9999))
    return s.op("rescale", wide, dtype=int16, multiplier=(1 << 30,), shift=(37,))


def product(s, x, y):
    return s.rescale(s.op("mul", x, y, dtype=int32), x.dtype, 8 * x.dtype.itemsize - 2)


def heads(s):
    return s.op(
        "reshape", s.op("slice", s.input((1, 64, 3, 64)), start=(0, 0, 1, 0), shape=(1, 64, 1, 64)), shape=(64, 4, 16)
    )


def keys(s):
    return s.op("transpose", s.conv(s.input((1, 4, 8, 128)), 128, kernel=1), perms=(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("targets", "build"),
    [
        pytest.param([U85], lambda s: s.op("transpose", s.input((3, 1024)), perms=(1, 0)), id="planes to pixels"),
        pytest.param([U85], lambda s: s.op("transpose", s.input((1, 16, 12, 12)), perms=(0, 2, 3, 1)), id="rotation"),
        pytest.param([U55, U85], lambda s: s.op("reduce_max", s.input((2, 32, 64)), axis=2), id="maximum of rows"),
        pytest.param([U85], lambda s: s.rescale(s.input(IMAGE), int8, 1, input_zp=9, output_zp=-5), id="rescale"),
        pytest.param([U55, U85], lambda s: looked_up(s, s.input(IMAGE, int16)), id="table"),
        pytest.param([U85], lambda s: s.op("concat", s.input(IMAGE), s.input(IMAGE), axis=3), id="concat"),
        pytest.param([U85], keys, id="transposed keys"),
        pytest.param([U55, U85], heads, id="slice and reshape"),
        pytest.param([U55], lambda s: product(s, s.input(IMAGE), s.constant((1, 1, 1, 32))), id="constant"),
    ],
)
def test_each_form_is_exact_and_faster(targets, build):
    sketch = Sketch()
    graph = sketch.graph(build(sketch))
    assert_exact(graph, sketch.sample)
    for options in targets:
        assert estimate(graph, options).cycles < 0.7 * compiled_untuned(graph, options).cycles


def test_what_is_already_fused_is_left_alone():
    sketch = Sketch()
    parts = [looked_up(sketch, sketch.conv(sketch.input(IMAGE), 16)) for _ in "ab"]
    sketch.op("transpose", sketch.conv(sketch.op("concat", *parts, axis=3), 16), perms=(0, 3, 1, 2))
    assert [layer.op for layer in estimate(sketch.graph(), U85).layers] == ["Conv2D"] * 3


def random_step(s, pick, x):
    axis, order = pick.randrange(x.rank), tuple(pick.sample(range(x.rank), x.rank))
    start = tuple(size // 2 * (i == axis) for i, size in enumerate(x.shape))
    steps = [
        lambda: s.op("transpose", x, perms=order),
        lambda: s.op("reshape", x, shape=tuple(x.shape[i] for i in order)),
        lambda: s.op("slice", x, start=start, shape=tuple(size - at for size, at in zip(x.shape, start, strict=True))),
        lambda: s.op("concat", x, looked_up(s, x), axis=axis),
        lambda: s.op(pick.choice(("reduce_max", "reduce_min")), x, axis=x.rank - 1),
        lambda: s.rescale(x, x.dtype, 0, input_zp=7 * (x.dtype == int8)),
        lambda: s.op("clamp", x, min=-100, max=100),
        lambda: product(s, x, s.constant((1,) * (x.rank - 1) + x.shape[-1:], x.dtype)),
        lambda: s.conv(x, 8, kernel=1) if x.rank == 4 and x.shape[0] == 1 else looked_up(s, x),
    ]
    return pick.choice(steps)()


def random_graph(seed):
    """Moves and cheap operators, whose results often have several readers."""
    pick, s = random.Random(seed), Sketch()
    shape = (1,) * pick.randint(0, 1) + tuple(pick.choice((1, 4, 5, 16, 24)) for _ in range(pick.randint(2, 3)))
    values = [s.input(shape, pick.choice((int8, int8, int16)))]
    for _ in range(6):
        values.append(random_step(s, pick, pick.choice(values[-2:])))
    return s.graph(*values[-2:]).pruned(), s.sample


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_stay_exact(seed):
    assert_exact(*random_graph(seed))
