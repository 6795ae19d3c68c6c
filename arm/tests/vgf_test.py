from dataclasses import replace

import pytest
import torch

from arm.base.errors import CheckError, InputError, Unsupported
from arm.base.options import Options
from arm.base.target import TARGETS
from arm.engines import reference, vulkan
from arm.ir.graph import Graph, Node, Value
from arm.ir.interpreter import run_tosa
from arm.testing.sketch import Sketch, assert_same, compile_graph

pytest.importorskip("model_converter", reason="Arm's model converter is not installed")
needs_vulkan = pytest.mark.skipif(not vulkan.available(), reason="the scenario runner or lavapipe is not installed")
needs_reference = pytest.mark.skipif(not reference.available(), reason="the TOSA reference model is not installed")
VGF = Options(TARGETS["vgf"])


def integers(sketch):
    x, _, flags = sketch.input((1, 8, 8, 4)), sketch.input((3,)), sketch.input((5,), torch.bool)
    y = sketch.op("max_pool2d", sketch.conv(x, 8), kernel=(2, 2), stride=(2, 2), pad=(0, 0, 0, 0))
    wide = sketch.conv(sketch.input((1, 4, 4, 2), torch.int16), 3)
    return sketch.graph(y, x, sketch.op("logical_not", flags), y, wide)


def floats(sketch):
    x, w, bias = (
        sketch.input((1, 6, 6, 3), torch.float32),
        *(sketch.constant(s, torch.float32) for s in ((4, 3, 3, 3), (4,))),
    )
    y = sketch.op("tanh", sketch.op("conv2d", x, w, bias, pad=(1, 1, 1, 1), stride=(1, 1), dilation=(1, 1)))
    return sketch.graph(y, scalar := sketch.op("abs", sketch.input((), torch.float32)), sketch.op("identity", scalar))


@needs_vulkan
@pytest.mark.parametrize("build", [integers, floats])
@pytest.mark.parametrize(
    "run", [run_tosa, pytest.param(reference.run, marks=needs_reference)], ids=["builtin", "reference"]
)
def test_vulkan_matches_tosa(build, run):
    sketch = Sketch()
    graph = build(sketch)
    delegate = replace(compile_graph(graph, VGF), graph=None)
    assert (delegate.backend, delegate.payload[:4]) == ("VgfBackend", b"VGF1")
    flat = [tensor.flatten() for tensor in sketch.sample]
    assert_same(vulkan.run_delegate(delegate, flat, graph.outputs), run(graph, sketch.sample))


def test_the_same_graph_gives_the_same_file():
    assert len({compile_graph(integers(Sketch()), VGF).payload for _ in "ab"}) == 1


def test_the_converter_says_why_it_refuses():
    x, y = Value((4,), torch.int8), Value((4,), torch.int8)
    with pytest.raises(Unsupported, match=r"Tosa\.Abs"):
        compile_graph(Graph([x], [Node("abs", (x,), (y,))], [y]), VGF)
    with pytest.raises(InputError, match="Unknown argument: --no-such-flag"):
        compile_graph(floats(Sketch()), replace(VGF, extra_flags=("--no-such-flag",)))


@needs_vulkan
def test_a_damaged_file_fails_the_run():
    sketch = Sketch()
    graph = floats(sketch)
    delegate = compile_graph(graph, VGF)
    with pytest.raises(CheckError, match="failed"):
        vulkan.run_delegate(replace(delegate, payload=delegate.payload[:99]), sketch.sample, graph.outputs)
