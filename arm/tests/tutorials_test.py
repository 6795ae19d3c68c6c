"""The flows that ExecuTorch's Arm tutorials teach, with our imports, down to the numbers that the file gives."""

import copy
import math

import pytest
import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from executorch.extension.export_util.utils import save_pte_program
from executorch.runtime import Runtime, Verification
from torch import nn
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import arm
from arm.base.errors import CheckError, InputError
from arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from arm.formats.pte_reader import read_pte
from arm.formats.tosa_file import deserialize
from arm.ir.interpreter import Executor
from arm.quantizer import (
    EthosUQuantizer,
    TOSAQuantizer,
    VgfQuantizer,
    get_symmetric_a8w4_quantization_config,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
    get_uint8_io_quantization_config,
)
from arm.testing.programs import kernels_of
from arm.tosa import TosaCompileSpec, TOSAPartitioner
from arm.vgf import VgfCompileSpec, VgfPartitioner

EDGE_KERNELS = {f"quantized_decomposed::{name}_per_tensor.out" for name in ("quantize", "dequantize")}


class Add(nn.Module):
    def forward(self, x, y):
        return x + y


def convnet():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 10)]
    return nn.Sequential(*layers)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def quantize(model, inputs, quantizer):
    prepared = prepare_pt2e(torch.export.export(model.eval(), inputs).module(check_guards=False), quantizer)
    prepared(*inputs)
    return convert_pt2e(prepared)


def lower(module, inputs, partitioner, folder, passes=lambda edge: edge):
    """The bytes of the saved file."""
    partitioner.compile_spec.dump_intermediate_artifacts_to(str(folder))
    edge = to_edge_transform_and_lower(
        torch.export.export(module, inputs),
        partitioner=[partitioner],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    manager = passes(edge).to_executorch(config=ExecutorchBackendConfig(extract_delegate_segments=False))
    if not manager.exported_program().graph_signature.buffers_to_mutate:  # exir cannot make a module of those.
        assert "executorch_call_delegate" in manager.exported_program().module(check_guards=False).print_readable(False)
    save_pte_program(manager, str(folder / "model.pte"))
    data = (folder / "model.pte").read_bytes()
    Runtime.get().load_program(data, verification=Verification.InternalConsistency)
    return data


def executor(data, folder):
    """Runs the file, and a delegate that holds no TOSA graph by the only one that was dumped."""
    program = read_pte(data)
    for delegate in (node.attrs.delegate for node in program.default.graph.nodes if node.op == "delegate"):
        if not delegate.graph:
            (dumped,) = folder.glob("*.tosa")
            delegate.graph = deserialize(dumped.read_bytes())
    return Executor(program)


def backends(data):
    return [node.attrs.delegate.backend for node in read_pte(data).default.graph.nodes if node.op == "delegate"]


def sqnr(expected, actual):
    pairs = zip(tree_leaves(expected), actual, strict=True)
    return min(10 * math.log10(a.square().sum() / (a - b).square().sum().clamp(1e-20)) for a, b in pairs)


def test_ethos_u_tutorial(tmp_path):
    inputs = (torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, 1))
    spec = EthosUCompileSpec(
        target="ethos-u55-128",
        system_config="Ethos_U55_High_End_Embedded",
        memory_mode="Shared_Sram",
        extra_flags=["--output-format=raw", "--debug-force-regor"],
    )
    module = quantize(Add(), inputs, EthosUQuantizer(spec).set_global(get_symmetric_quantization_config()))
    data = lower(module, inputs, EthosUPartitioner(spec), tmp_path)
    assert backends(data) == ["EthosUBackend"] and set(kernels_of(data)) == EDGE_KERNELS
    assert executor(data, tmp_path).run(inputs)[0].item() == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("profile", ["TOSA-1.0+INT", "TOSA-1.0+FP", None])
def test_vgf_tutorial(tmp_path, profile):
    inputs, spec = (torch.randn(1, 2, 3, 4), torch.randn(1, 2, 3, 4)), VgfCompileSpec(profile)
    module = torch.export.export(Add(), inputs).graph_module
    if profile != "TOSA-1.0+FP":
        config = get_symmetric_quantization_config(is_per_channel=False)
        module = quantize(module, inputs, VgfQuantizer(spec).set_global(config))
    data = lower(module, inputs, VgfPartitioner(spec), tmp_path)
    assert backends(data) == ["VgfBackend"]
    assert set(kernels_of(data)) == (set() if profile == "TOSA-1.0+FP" else EDGE_KERNELS)
    assert sqnr(sum(inputs), executor(data, tmp_path).run(inputs)) > 35


@pytest.mark.parametrize(
    ("config", "floor"),
    [
        (get_symmetric_quantization_config(is_per_channel=False), 38),
        (get_symmetric_a16w8_quantization_config(), 60),
        (get_symmetric_a8w4_quantization_config(is_qat=False), 38),
    ],
)
def test_the_file_keeps_the_quantizers_scales(tmp_path, config, floor):
    inputs, spec = (torch.randn(1, 3, 8, 8),), EthosUCompileSpec("ethos-u85-256")
    module = quantize(convnet(), inputs, EthosUQuantizer(spec).set_global(config))
    data = lower(module, inputs, EthosUPartitioner(spec), tmp_path)
    assert backends(data) == ["EthosUBackend"] and set(kernels_of(data)) == EDGE_KERNELS
    assert sqnr(module(*inputs), executor(data, tmp_path).run(inputs)) > floor


def test_quantization_aware_training(tmp_path):
    x, labels, spec = torch.randn(4, 3, 8, 8), torch.tensor([0, 3, 5, 9]), EthosUCompileSpec("ethos-u55-128")
    quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config(is_qat=True))
    prepared = prepare_qat_pt2e(torch.export.export(convnet().train(), (x,)).module(), quantizer)
    optimizer = torch.optim.SGD(prepared.parameters(), lr=0.02)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(prepared(x), labels).backward()
        optimizer.step()
    module = convert_pt2e(prepared)
    move_exported_model_to_eval(module)
    data = lower(module, (x,), EthosUPartitioner(spec), tmp_path)
    assert set(kernels_of(data)) == EDGE_KERNELS
    outputs = executor(data, tmp_path).run([x])
    assert outputs[0].argmax(1).tolist() == labels.tolist() and sqnr(module(x), outputs) > 35


def test_a_layer_left_in_float_stays_on_the_cpu(tmp_path):
    inputs, spec = (torch.randn(2, 4),), TosaCompileSpec("TOSA-1.0+INT")
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    quantizer = TOSAQuantizer(spec).set_global(get_symmetric_quantization_config()).set_module_name("1", None)
    data = lower(quantize(model, inputs, quantizer), inputs, TOSAPartitioner(spec), tmp_path)
    assert backends(data) == ["TOSABackend"] * 2
    assert set(kernels_of(data)) == {*EDGE_KERNELS, "aten::tanh.out"}
    assert sqnr(model(*inputs), executor(data, tmp_path).run(inputs)) > 30


def test_exir_makes_inputs_and_outputs_uint8(tmp_path):
    inputs, spec = (torch.rand(1, 3, 8, 8),), TosaCompileSpec("TOSA-1.0+INT")
    quantizer = TOSAQuantizer(spec).set_global(get_symmetric_quantization_config())
    module = quantize(convnet(), inputs, quantizer.set_io(get_uint8_io_quantization_config()))

    def passes(edge):
        return edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])

    data = lower(module, inputs, TOSAPartitioner(spec), tmp_path, passes)
    run = executor(data, tmp_path)
    (given,), (made,) = run.program.default.graph.inputs, run.program.default.graph.outputs
    assert (given.dtype, made.dtype, kernels_of(data)) == (torch.uint8, torch.uint8, ())
    (result,) = run.run([(inputs[0] / given.quant.scale + given.quant.zero_point).round().clamp(0, 255).byte()])
    assert sqnr(module(*inputs), [(result.float() - made.quant.zero_point) * made.quant.scale]) > 35


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
def test_state_layout_and_structure_are_kept(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 2, 1)
            self.register_buffer("total", torch.randn(1, 2, 3, 4))

        def forward(self, images, gain):
            self.total.add_(images["x"])
            return {"features": self.conv(images["x"]) * gain, "sorted": self.total.topk(2).values}

    model, x = Model().requires_grad_(False), torch.randn(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    partitioner = TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP"))
    run = executor(lower(copy.deepcopy(model), ({"x": x}, 3), partitioner, tmp_path), tmp_path)
    assert run.program.default.graph.inputs[0].dim_order == (0, 2, 3, 1)
    for _ in range(2):
        torch.testing.assert_close(run.run([x]), tree_leaves(model({"x": x}, 3)))


def test_an_example_of_zeros_does_not_set_the_ranges_inside_a_norm(tmp_path):
    x, spec = torch.randn(8, 16), TosaCompileSpec("TOSA-1.0+INT+int16")
    model = nn.Sequential(nn.LayerNorm(16), nn.Softmax(1))
    module = quantize(model, (x,), TOSAQuantizer(spec).set_global(get_symmetric_quantization_config()))
    data = lower(module, (torch.zeros(8, 16),), TOSAPartitioner(spec), tmp_path)
    assert sqnr(model(x), executor(data, tmp_path).run([x])) > 25


def test_a_program_that_differs_from_its_model_is_refused():
    exported = torch.export.export(
        type("Noise", (Add,), {"forward": lambda _, x: torch.randn(8) + x})(), (torch.ones(8),)
    )
    with pytest.raises(CheckError, match="far from the model"):
        TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP")).transform_for_pre_decomposition(exported)
    assert TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP"), min_sqnr=-20).transform_for_pre_decomposition(exported)


def test_the_lowered_program_runs_in_python():
    inputs = (torch.randn(3), torch.randn(3))
    partitioner = TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP"))
    edge = to_edge_transform_and_lower(torch.export.export(Add(), inputs), partitioner=[partitioner])
    torch.testing.assert_close(edge.exported_program().module()(*inputs), sum(inputs))


def test_misuse_is_named():
    exported = torch.export.export(Add(), (torch.ones(2), torch.ones(2)))
    with pytest.raises(InputError, match="to_edge_transform_and_lower"):
        to_edge(exported).to_backend(arm.EthosUPartitioner(arm.EthosUCompileSpec("ethos-u55-128")))
    with pytest.raises(InputError, match="takes the compile spec EthosUCompileSpec, not VgfCompileSpec"):
        arm.EthosUPartitioner(arm.VgfCompileSpec())
    with pytest.warns(UserWarning, match="not quantized"):
        to_edge_transform_and_lower(exported, partitioner=[EthosUPartitioner(EthosUCompileSpec("ethos-u55-128"))])
