import csv
import json
import os
import struct
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import int8, int32

from arm.api import request
from arm.base.errors import InputError, Unsupported
from arm.base.options import Options
from arm.base.target import TARGETS
from arm.compiler.backends.ethos_u.vela_config import load_config
from arm.compiler.dumps import dumping
from arm.compiler.registry import backend_for
from arm.formats.ethos_u_payload import pack, unpack
from arm.formats.tosa_file import deserialize
from arm.ir.interpreter import run_tosa
from arm.simulator.run import run_payload
from arm.testing.sketch import Sketch, assert_same, compile_graph, estimate

U55, U65, U85 = (Options(TARGETS[name]) for name in ("ethos-u55-128", "ethos-u65-512", "ethos-u85-256"))
IMAGE = (1, 8, 8, 4)
VENDOR_INI = """\
; A board with slow flash.
[System_Config.Base]
core_clock=400e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
OffChipFlash_clock_scale=0.5
[System_Config.Board]
inherit=System_Config.Base
OffChipFlash_clock_scale=0.01
[Memory_Mode.Shared_Sram]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0
"""


def network(shape=IMAGE):
    sketch = Sketch()
    sketch.conv(sketch.conv(sketch.conv(sketch.input(shape), 16), 16), 4, kernel=1)
    return sketch.graph()


def without_weights():
    sketch = Sketch()
    sketch.op("abs", sketch.input(IMAGE, int32))
    return sketch.graph()


def dumped(graph, options):
    with dumping(options) as (_, delegates):
        delegates.append(compile_graph(graph, options))
    return delegates[0]


def assert_simulates(sketch, graph, options=U55):
    delegate = compile_graph(graph, options)
    outputs = run_payload(delegate.payload, [tensor.numpy().tobytes() for tensor in sketch.sample])
    pairs = zip(outputs, graph.outputs, strict=True)
    actual = [torch.frombuffer(bytearray(raw), dtype=value.dtype).view(value.shape) for raw, value in pairs]
    assert_same(actual, run_tosa(graph, sketch.sample))


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        (U55, "--system-config=Ethos_U55_High_End_Embedded --memory-mode=Shared_Sram"),
        (U65, "--system-config=Ethos_U65_High_End --memory-mode=Dedicated_Sram_384KB"),
        (
            replace(U85, direct_drive=True),
            "--system-config=Ethos_U85_SYS_DRAM_Mid --memory-mode=Sram_Only --separate-io-regions --cop-format=COP2",
        ),
    ],
)
@pytest.mark.parametrize("build", [network, without_weights])
def test_the_command_of_vela_gives_the_same_bytes_and_cycles(build, options, flags, tmp_path):
    delegate = dumped(build(), replace(options, intermediates=tmp_path))
    command = [sys.executable, "-m", "ethosu.vela", "--config=Arm/vela.ini", "--output-format=raw", *flags.split()]
    command += [f"--accelerator-config={options.target.name}", f"--output-dir={tmp_path}", tmp_path / "delegate_0.tosa"]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    payload = unpack(delegate.payload)
    with np.load(tmp_path / "delegate_0_vela.npz") as raw, next(tmp_path.glob("*summary*.csv")).open() as summary:
        assert (payload.commands, payload.weights) == (raw["cmd_data"].tobytes(), raw["weight_data"].tobytes())
        assert payload.scratch_bytes == delegate.scratch_bytes == raw["scratch_size"]
        assert delegate.fast_scratch_bytes == raw["scratch_fast_size"]
        for side, (port,) in (("input", payload.inputs), ("output", payload.outputs)):
            assert (port.offset, port.region) == (raw[f"{side}_offset"][0], raw[f"{side}_region"][0])
        assert delegate.cycles == float(next(csv.DictReader(summary))["cycles_total"])
    assert delegate.compile_specs.get("fast_scratch_bytes", bytes(4)) == struct.pack("<I", delegate.fast_scratch_bytes)
    assert estimate(build(), options).payload == delegate.payload


@pytest.mark.parametrize("direct_drive", [False, True])
def test_arguments_keep_their_order_even_if_unused_or_repeated(direct_drive):
    sketch = Sketch()
    a, _, b, c = (sketch.input(IMAGE) for _ in range(4))
    first, second = sketch.conv(c, 4), sketch.conv(a, 4)
    graph = sketch.graph(second, b, first, second, sketch.constant(IMAGE))
    assert_simulates(sketch, graph, replace(U55, direct_drive=direct_drive))


@pytest.mark.parametrize("options", [U55, U85])
def test_each_layer_has_its_source_line_and_its_share(options):
    delegate = estimate(network(), options)
    assert [(layer.op, layer.origin.source) for layer in delegate.layers] == [
        ("Conv2D", f"sketch.py:{i}") for i in (0, 2, 4)
    ]
    assert sum(layer.cycles for layer in delegate.layers) == delegate.cycles
    assert 2 * 8 * 8 * 16 <= delegate.layers[1].ram_bytes <= delegate.scratch_bytes


def test_a_ram_limit_trades_cycles_for_scratch():
    graph = network((1, 64, 64, 4))
    free, roomy, tight, hopeless = (compile_graph(graph, U55, size) for size in (None, 1 << 20, 80000, 0))
    assert roomy.payload == free.payload
    assert 0 < hopeless.scratch_bytes <= tight.scratch_bytes <= 80000 < free.scratch_bytes


def test_a_refusal_has_the_reason_and_leaves_no_trace(tmp_path, capfd):
    sketch = Sketch()
    sketch.op("intdiv", sketch.input((4,), int32), sketch.input((4,), int32))
    with pytest.raises(Unsupported, match=r"Div.* could not run on NPU"):
        compile_graph(sketch.graph(), replace(U55, intermediates=tmp_path))
    assert (list(tmp_path.iterdir()), capfd.readouterr()) == ([], ("", ""))


@pytest.mark.parametrize(
    ("op", "dtype", "count", "attrs"),
    [
        ("arithmetic_right_shift", int32, 2, {}),
        ("reverse", int32, 1, {"axis": 1}),
        ("max_pool2d", int8, 1, {"kernel": (1, 257), "stride": (1, 1), "pad": (0, 0, 128, 128)}),
    ],
)
def test_what_the_npu_lacks_is_rewritten(op, dtype, count, attrs):
    sketch = Sketch()
    sketch.op(op, *[sketch.input(IMAGE, dtype), sketch.input(IMAGE, dtype, 0, 9)][:count], **attrs)
    legal = backend_for(U55).legalize(sketch.graph())
    assert_same(run_tosa(legal, sketch.sample), run_tosa(sketch.graph(), sketch.sample))
    assert_simulates(sketch, legal)


def test_debug_modes_tie_operators_to_source_lines(tmp_path):
    dumped(network(), replace(U55, intermediates=tmp_path, debug_mode="json"))
    operators = json.loads((tmp_path / "delegate_0_debug.json").read_text())["operators"]
    assert (operators[2]["tosa"], operators[2]["origin"]["source"]) == ("CONV2D", "sketch.py:2")
    sources = ElementTree.parse(tmp_path / "delegate_0_debug.xml").find("table[@name='source']").text
    convolutions = [row for row in csv.DictReader(sources.strip().splitlines()) if row["operator"] == "Conv2D"]
    assert int(convolutions[1]["ext_key"]) == operators[2]["operator"]
    located = dumped(network(), replace(U55, intermediates=tmp_path, debug_mode="tosa"))
    assert b'"source": "sketch.py:2"' in (tmp_path / "delegate_0.tosa").read_bytes()
    assert located.payload == estimate(network(), U55).payload


def test_a_plain_tosa_payload_is_the_file():
    delegate = compile_graph(network(), Options(TARGETS["TOSA-1.0+INT"]))
    assert (delegate.backend, delegate.compile_specs["tosa_spec"]) == ("TOSABackend", b"TOSA-1.0+INT")
    assert [node.op for node in deserialize(delegate.payload).nodes] == ["conv2d", "rescale"] * 3


def test_a_payload_reads_back_unless_truncated():
    data = estimate(network(), U55).payload
    assert pack(unpack(data)) == data
    for size in range(0, len(data), 7):
        with pytest.raises(InputError):
            unpack(data[:size])


@pytest.mark.parametrize(
    "data",
    [
        VENDOR_INI.encode(),
        VENDOR_INI.replace("\n", "\r\n").replace("OffChipFlash_", "offchipflash_").encode("utf-8-sig"),
        VENDOR_INI.replace("=", " = ").replace("0.01", "0.01  ; measured").encode("utf-16"),
    ],
    ids=["plain", "windows", "spaced"],
)
def test_a_vendor_file_is_found_by_a_relative_path(data, tmp_path, monkeypatch):
    (tmp_path / "my board").mkdir()
    (tmp_path / "my board/npu.ini").write_bytes(data)
    monkeypatch.chdir(tmp_path)
    options = replace(U55, vela_config="my board/npu.ini")
    slow, fast = (estimate(network(), replace(options, system_config=name)) for name in ("Board", "Base"))
    assert slow.cycles > 2 * fast.cycles
    assert b"my board" not in slow.compile_specs["compile_flags"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"system_config": "Ethos_U85_SYS_DRAM_Mid"}, "is for an Ethos-U85, but the target is ethos-u55-128"),
        ({"memory_mode": "Shared_SRam"}, r"Did you mean Shared_Sram\?"),
        ({"memory_mode": "Dedicated_Sram"}, "cannot be written"),
        ({"vela_config": "missing.ini"}, "missing.ini: no such"),
        ({"extra_flags": ("--no-such-flag",)}, "unrecognized arguments: --no-such-flag"),
    ],
)
def test_a_wrong_option_is_bad_input(changes, message):
    with pytest.raises(InputError, match=message):
        estimate(network(), replace(U55, **changes))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[System_Config.Base]\n", "", "cannot be read"),
        ("System_Config.Board", "System_Config.Other", "one of: Base, Other"),
        ("inherit=System_Config.Base", "inherit=System_Config.Board", "inherits"),
        ("Sram_clock_scale=1.0", "", "Memory 'Sram' not found"),
        ("400e6", "fast", "could not convert .* 'fast'"),
        ("core_clock", "core_clok", "sets core_clok, .* Did you mean core_clock"),
        ("cache_mem_area=Axi0", "cache_mem_area=Axi0\narena_cash_size=9", "Did you mean arena_cache_size"),
        ("axi0_port=Sram", "axi0_port=SRAM", "Board must set axi0_port to one of: Sram"),
        ("cache_mem_area=Axi0", "cache_mem_area=Axi0\narena_cache_size=2MB", "number of bytes"),
    ],
)
def test_a_wrong_vendor_file_is_bad_input(old, new, message, tmp_path):
    (tmp_path / "npu.ini").write_text(VENDOR_INI.replace(old, new))
    with pytest.raises(InputError, match=message):
        estimate(network(), replace(U55, vela_config=str(tmp_path / "npu.ini"), system_config="Board"))


def test_the_memory_mode_suggests_a_size_of_sram():
    assert [load_config(options).sram_bytes for options in (U55, U65, U85)] == [2 << 20, None, 4 << 20]


def test_options_are_checked_without_torch():
    code = f"import sys; from {request.__name__} import resolve_options"
    code += "; resolve_options('ethos-u85-256'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
