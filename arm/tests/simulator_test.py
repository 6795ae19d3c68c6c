import os
import random
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from ethosu import mlw_codec

from arm.base.errors import InputError
from arm.base.target import TARGETS
from arm.formats.ethos_u_payload import pack, unpack
from arm.ir.interpreter import run_tosa
from arm.simulator.errors import SimulationError
from arm.simulator.run import run_driver_payload, run_payload
from arm.simulator.scaling import DOUBLE, NATURAL, TRUNCATE, scale
from arm.simulator.weight_stream import decode_weights
from arm.testing.ethos_u_graphs import FAMILIES, RandomSketch
from arm.testing.sketch import Sketch
from arm.testing.streams import as_bytes, commands_of, compiled, with_command

NPUS = [name for name, target in TARGETS.items() if target.backend == "ethos-u"]
SEEDS = int(os.environ.get("SIMULATOR_SEEDS", len(NPUS)))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", FAMILIES)
def test_command_stream_equals_graph(family, seed):
    sketch = RandomSketch(family, seed)
    payload = compiled(sketch, NPUS[seed % len(NPUS)], direct_drive=sketch.pick(False, False, True))
    assert run_payload(payload, as_bytes(sketch.sample)) == as_bytes(run_tosa(sketch.graph(), sketch.sample))


@pytest.mark.parametrize("npu", ["ethos-u55-64", "ethos-u65-512"])
def test_stripes_through_rolling_buffers(npu):
    sketch = RandomSketch("network", 0)
    payload = compiled(sketch, npu, memory_mode="Shared_Sram", extra_flags=("--optimise=Size",))
    assert any(name == "IFM_BASE2" and value for _, name, value in commands_of(payload))
    assert run_payload(payload, as_bytes(sketch.sample)) == as_bytes(run_tosa(sketch.graph(), sketch.sample))


@pytest.mark.parametrize(
    ("rounding", "expected"), [(NATURAL, [-1, -1, 0, 1, 2]), (DOUBLE, [-2, -1, 0, 2, 2]), (TRUNCATE, [-1, -1, 0, 1, 1])]
)
def test_rounding_modes(rounding, expected):
    nearly_half = (3 << 39) - 1  # 1.4999...
    values = np.array([-3 << 39, -5 << 38, 0, nearly_half, 3 << 39])
    assert scale(values, 1, 40, rounding).tolist() == expected


def test_scaling_is_exact_beyond_64_bits():
    value, multiplier = (1 << 39) - 12345, (1 << 32) - 1
    assert scale(np.array([value]), multiplier, 45, NATURAL).tolist() == [value * multiplier + (1 << 44) >> 45]


def random_weights(seed):
    """Several stretches of different statistics, so that the encoder changes its palette and its codes."""
    generator, stretches = np.random.default_rng(seed), []
    for _ in range(generator.integers(1, 5)):
        size, spread = generator.choice([1, 40, 3000, 40000], p=[0.1, 0.3, 0.5, 0.1]), generator.choice([1, 4, 30, 400])
        values = (
            generator.laplace(0, spread, size) if generator.random() < 0.6 else generator.uniform(-1, 1, size) * spread
        )
        stretches.append(values * (generator.random(size) < generator.choice([0.002, 0.1, 0.5, 1, 1])))
    return np.concatenate(stretches).round().clip(-255, 255).astype(int).tolist()


@pytest.mark.parametrize("seed", range(40))
def test_weights_survive_velas_encoder(seed):
    weights = random_weights(seed)
    assert decode_weights(bytes(mlw_codec.encode(weights)), len(weights)).tolist() == weights


def test_bad_weight_streams_are_errors():
    generator, weights = random.Random(0), (np.random.default_rng(0).laplace(0, 9, 500).astype(int)).tolist()
    stream = bytes(mlw_codec.encode(weights))
    bad = [b"", bytes(64), b"\xff" * 64, stream[:100], stream * 2, *(generator.randbytes(320) for _ in range(300))]
    for data in bad:
        with pytest.raises(SimulationError):
            decode_weights(data, len(weights))


@cache
def small_on(npu):
    """A payload with weights, a table that DMA brings in, and both layouts; its inputs; its outputs."""
    sketch = Sketch()
    x = sketch.conv(sketch.input((1, 6, 5, 8)), 16)
    x = sketch.op("table", x, table=sketch.constant((256,)).data)
    sketch.op("avg_pool2d", x, kernel=(2, 2), stride=(1, 1), pad=(0,) * 4)
    payload, inputs = compiled(sketch, npu), as_bytes(sketch.sample)
    return payload, inputs, run_payload(payload, inputs)


@pytest.fixture
def small():
    return small_on("ethos-u55-128")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("NPU_OP_CONV", lambda _: [4], "Unknown command 0x0004 at offset 0x"),
        ("NPU_OP_CONV", lambda _: [], "NPU_OP_POOL at offset 0x.*: the IFM takes in byte .* which nothing wrote"),
        ("NPU_OP_POOL", lambda _: [], "After NPU_OP_STOP: the output 0 .* which nothing wrote"),
        ("NPU_OP_STOP", lambda _: [], "ends without NPU_OP_STOP"),
        ("NPU_OP_DMA_WAIT", lambda _: [], "NPU_OP_CONV at .*NPU_OP_DMA_WAIT is missing"),
        (
            "IFM_BASE0",
            lambda words: [words[0], 1 << 20],
            "NPU_OP_CONV at .*: the IFM spans .* outside the .* of region 1",
        ),
        ("IFM_REGION", lambda words: [words[0] & 0xFFFF | 6 << 16], "NPU_OP_CONV at .*: there is no region 6"),
        (
            "OFM_REGION",
            lambda words: [words[0] & 0xFFFF],
            "NPU_OP_CONV at .*: the OFM is in region 0, which is read-only",
        ),
        ("IFM_PAD_TOP", lambda _: [], "NPU_OP_CONV at .*: it needs IFM_PAD_TOP"),
        ("IFM_PAD_TOP", lambda words: [words[0] | 1 << 30], "NPU_SET_IFM_PAD_TOP at .* reserved bits"),
        ("WEIGHT_LENGTH", lambda words: [words[0], words[1] - 32], "NPU_OP_CONV at .*: the weight stream ends"),
    ],
)
def test_an_error_names_the_command(small, name, change, message):
    payload, inputs, _ = small
    with pytest.raises(SimulationError, match=message):
        run_payload(with_command(payload, name, change), inputs)


def unnoticed(small, field, places):
    """The places where a changed byte gives neither an error nor other outputs."""
    payload, inputs, outputs = small
    program = unpack(payload)
    for at in places:
        data = bytearray(getattr(program, field))
        data[at] ^= 0xFF
        try:
            if run_payload(pack(replace(program, **{field: bytes(data)})), inputs) == outputs:
                yield at
        except SimulationError:
            pass


def test_a_changed_command_is_noticed_unless_it_has_no_effect(small):
    size, commands = len(unpack(small[0]).commands), commands_of(small[0])
    start = size - commands[-1][0] - 4
    names = {
        max(c for c in commands if c[0] <= at - start)[1] for at in unnoticed(small, "commands", range(start, size))
    }
    # Tiles that are not used, a stride that NHWC does not have, a depth that pools ignore, bits below the rounding.
    idle = r".FM_(BASE[123]|HEIGHT[01]_M1|WIDTH0_M1|STRIDE_C)|IFM_DEPTH_M1|OFM_SCALE|NPU_OP_STOP"
    assert {name for name in names if not re.fullmatch(idle, name)} == set()


def test_a_changed_weight_is_noticed(small):
    payload = small[0]
    registers = {name: value for _, name, value in reversed(commands_of(payload))}
    assert registers["WEIGHT_REGION"] == 0
    start = registers["WEIGHT_BASE"]
    stream = unpack(payload).weights[start : start + registers["WEIGHT_LENGTH"]].rstrip(b"\xff")
    assert len(stream) > 1000
    assert list(unnoticed(small, "weights", range(start, start + len(stream), 3))) == []


@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u85-256"])
def test_random_damage_never_raises_anything_else(npu):
    payload, inputs, _ = small_on(npu)
    generator, refused = random.Random(0), 0
    for _ in range(1500):
        damaged = bytearray(payload)
        for _ in range(generator.randint(1, 3)):
            at = generator.choice([generator.randrange(700), len(payload) - 1 - generator.randrange(250)])
            damaged[at] = generator.choice([generator.randrange(256), damaged[at] ^ 1 << generator.randrange(8)])
        try:
            run_payload(bytes(damaged), inputs, fast_scratch_bytes=0)
        except (SimulationError, InputError):
            refused += 1
    assert refused > 750


def test_regions_are_changed_in_place(small):
    payload, (data,), (expected,) = small
    program = unpack(payload)
    (source,), (target,) = program.inputs, program.outputs
    scratch = bytearray(program.scratch_bytes)
    scratch[source.offset : source.offset + source.nbytes] = data
    with pytest.raises(SimulationError, match="nothing wrote"):
        run_driver_payload(program.commands, [program.weights, scratch], {1: [(source.offset + 7, 1)]})
    run_driver_payload(program.commands, [program.weights, memoryview(scratch), None])
    assert scratch[target.offset : target.offset + target.nbytes] == expected


def test_wrong_inputs_are_refused(small):
    with pytest.raises(InputError, match=r"takes inputs of \[240\] bytes, and was given \[3\]"):
        run_payload(small[0], [bytes(3)])
