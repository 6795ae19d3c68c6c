"""Bundles, headers and ETRecords, and the stored files that every later version must read."""

import io
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from executorch.devtools.etrecord import parse_etrecord
from executorch.extension.pybindings import portable_lib

from arm.api.etrecord import write_etrecord
from arm.base.errors import CheckError, InputError
from arm.base.installed import find_program
from arm.base.options import Options
from arm.base.target import TARGETS
from arm.formats.bundle import Case, is_bundle, read_bundle, write_bundle
from arm.formats.header import write_header
from arm.formats.pte_reader import read_pte
from arm.formats.pte_writer import write_pte
from arm.frontend.torch_source import TorchSource
from arm.ir.attributes import Limits
from arm.ir.graph import Graph, Node, Quant, Value
from arm.ir.interpreter import Executor
from arm.ir.program import Delegate, DelegateCall, Program
from arm.testing.programs import add_quantized, executor, graph_of, traced

DATA = Path(__file__).parents[1] / "testing/testdata"
U55 = Options(TARGETS["ethos-u55-128"])


def test_stored_files_of_ours():
    """Both hold `testing.accumulator`."""
    pte, bundle = (DATA / "accumulator_ET12.pte").read_bytes(), (DATA / "accumulator_BP08.bpte").read_bytes()
    assert is_bundle(bundle) and not is_bundle(pte) and read_bundle(bundle).pte == pte
    cases, machine = read_bundle(bundle).suites["forward"], executor(read_pte(pte), add_quantized)
    assert [case.outputs[1][0, 0].item() for case in cases] == [3, 4]
    for case in cases:
        torch.testing.assert_close(machine.run(case.inputs), case.outputs)


def test_stored_file_of_upstreams():
    """`total += x; return total - y` for TOSA-1.0+FP. Its delegate does not say which arguments are inputs."""
    program = read_pte((DATA / "upstream_1.5.1.pte").read_bytes())
    machine = Executor(program)
    x, y = torch.arange(8.0).view(2, 4), torch.ones(2, 4)
    for calls in (1, 2):
        torch.testing.assert_close(machine.run([x, y])[-1], calls * x - y)


def test_the_stock_runtime_checks_a_bundle():
    x = torch.randn(1, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    pte = write_pte(traced(torch.relu, x), U55)
    data = write_bundle(pte, {"forward": [Case([x.contiguous()], [x.relu()]), Case([x], [x.relu() + 1])]})
    assert data.index(pte) % 32 == 0
    torch.testing.assert_close(read_bundle(data).suites["forward"][0].inputs, [x])
    module = portable_lib._load_bundled_program_from_buffer(data)
    module.verify_result_with_bundled_expected_output("forward", 0)
    with pytest.raises(RuntimeError):
        module.verify_result_with_bundled_expected_output("forward", 1)


def test_bad_bundles():
    data = (DATA / "accumulator_BP08.bpte").read_bytes()
    for size in range(0, len(data) - 40, 11):
        with pytest.raises(InputError, match=r"truncated|Not a \.bpte"):
            read_bundle(data[:size])
    with pytest.raises(CheckError, match="checksum differs"):
        read_bundle(data.replace(b"adds its", b"subs its"))
    assert read_bundle(data[:-8]).pte == read_bundle(data).pte  # Other writers add no checksum.
    with pytest.raises(InputError, match=r"has float32\[3\], where the program has float32\[2, 4\]"):
        write_bundle(read_bundle(data).pte, {"forward": [Case([torch.ones(3)], [])]})


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++17")])
def test_header_compiles_and_holds_the_program(tmp_path, language, standard):
    x = Value((1, 3, 2, 4), torch.int8, Quant(1e-05, -128), dim_order=(0, 2, 3, 1))
    flag = Value((), torch.bool)
    y = Node("dequantize", (x,), (Value(x.shape, torch.float32, dim_order=x.dim_order),), Limits())
    pte = write_pte(Program.of(Graph([x, flag], [y], [y.output])), U55)
    (tmp_path / "model.h").write_text(write_header(pte, "8 bit */ net"))
    (tmp_path / "main.c").write_text(
        """
        #include <stdio.h>
        #include "model.h"
        #define M(name) MODEL_8_BIT_NET_##name
        int main(void) {
          int shape[] = M(INPUT0_SHAPE), order[] = M(INPUT0_DIM_ORDER), scalar[] = M(INPUT1_SHAPE);
          printf("%d %d %d %d %d %g %d %d %d %d %d\\n", M(INPUT_COUNT), shape[1], order[1], scalar[0],
                 (M(INPUT0_TYPE))255, M(INPUT0_SCALE), 0-M(INPUT0_ZERO_POINT), M(OUTPUT0_SIZE), M(PLANNED_SIZE),
                 M(ARENA_SIZE) > M(PLANNED_SIZE), (int)((uintptr_t)model_8_bit_net_pte % 16));
          return !fwrite(model_8_bit_net_pte, M(PTE_SIZE), 1, stdout);
        }
        """
    )
    flags = ["-x", language, f"-std={standard}", "-Wall", "-Werror", "-pedantic", "-static"]
    subprocess.run([find_program("g++"), *flags, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout
    assert printed == b"2 3 2 0 -1 1e-05 128 96 128 1 0\n" + pte


def test_etrecord_ties_instructions_to_operators():
    class Model(torch.nn.Module):
        def forward(self, x):
            y = x.sin().cos()
            return y.exp().tanh()

    exported = torch.export.export(Model(), (torch.ones(2),))
    graph = TorchSource.of(exported).trace(lambda *_: True, print).default.graph
    *inner, last = graph.nodes
    delegate = Delegate("Any", Graph(graph.inputs, inner, list(last.inputs)), b"")
    call = Node("delegate", tuple(graph.inputs), (replace(last.inputs[0]),), DelegateCall(delegate))
    graph = graph_of(graph.inputs, [last.over(call.output).output])
    record = parse_etrecord(io.BytesIO(write_etrecord(exported, Program.of(graph))))
    nodes = record.edge_dialect_program.graph.nodes
    names = {node.meta.get("debug_handle"): node.name.split("_")[1] for node in nodes if node.op == "call_function"}
    steps = {step: [names[handle] for handle in each] for step, each in record._debug_handle_map["forward"].items()}
    assert steps == {"0": ["sin", "cos", "exp"], "1": ["tanh"]}
    assert record._delegate_map["forward"]["0"]["name"] == "Any"
