"""The imports, names and flags that the manual of version 0.1.0 shows."""

import importlib
import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import arm
import arm.runtime.host
import arm.runtime.needs
import arm.simulator.run
import arm.tosa
from arm import aot_compiler, run

MODEL = Path(__file__).parent / "testdata/stream.py"
ETHOS_U = "EthosUCompileSpec EthosUPartitioner VelaExternalBlockPlacements"
VGF = "VgfCompileSpec VgfPartitioner"
CONFIGS = "get_symmetric_quantization_config get_symmetric_a16w8_quantization_config"
ALL_CONFIGS = f"""{CONFIGS} QuantizationConfig get_symmetric_a8w4_quantization_config
    get_vgf_snorm_quantization_config get_uint8_io_quantization_config"""
NAMES = {
    "arm": f"""compile Result ImageFormat ArmError InputError CheckError {ETHOS_U} {VGF} {CONFIGS}
        EthosUQuantizer VgfQuantizer""",
    "arm.ethosu": ETHOS_U,
    "arm.vgf": VGF,
    "arm.tosa": "TosaSpecification TosaCompileSpec TOSAPartitioner",
    "arm.tosa.specification": "TosaSpecification",
    "arm.tosa.compile_spec": "TosaCompileSpec",
    "arm.tosa.partitioner": "TOSAPartitioner",
    "arm.quantizer": f"EthosUQuantizer VgfQuantizer TOSAQuantizer is_annotated {ALL_CONFIGS}",
    "arm.quantizer.arm_quantizer": f"EthosUQuantizer VgfQuantizer TOSAQuantizer {ALL_CONFIGS}",
    "arm.quantizer.quantization_config": ALL_CONFIGS,
    "arm.runtime.host": "register_with_executorch",
    "arm.runtime.needs": "needs",
    "arm.simulator.run": "run_payload run_driver_payload",
    "arm.simulator.errors": "SimulationError",
}


@pytest.mark.parametrize("module", NAMES)
def test_imports(module):
    imported = importlib.import_module(module)
    assert [name for name in NAMES[module].split() if not callable(getattr(imported, name, None))] == []


def test_methods_and_parameters():
    def starts_with(function, names):
        return list(inspect.signature(function).parameters)[: len(names.split())] == names.split()

    assert starts_with(arm.EthosUCompileSpec, "target system_config memory_mode extra_flags config_ini")
    assert starts_with(arm.VgfCompileSpec, "tosa_spec compiler_flags")
    assert starts_with(arm.tosa.TosaCompileSpec, "tosa_spec")
    assert starts_with(arm.ImageFormat, "resize mean std")
    assert starts_with(arm.quantizer.QuantizationConfig, "input_activation output_activation weight bias")
    assert starts_with(arm.runtime.host.register_with_executorch, "npu_config")
    assert issubclass(arm.InputError, arm.ArmError) and issubclass(arm.CheckError, arm.ArmError)
    spec = arm.EthosUCompileSpec("ethos-u55-128")
    assert callable(spec.dump_intermediate_artifacts_to) and callable(spec.dump_debug_info)
    assert spec.DebugMode.JSON != spec.DebugMode.TOSA
    quantizer = arm.EthosUQuantizer(spec, use_composable_quantizer=False)
    for choice in ("global", "module_name", "module_type", "node_name", "node_target", "io"):
        assert callable(getattr(quantizer, f"set_{choice}"))


def test_compile_takes_every_argument_and_saves_every_file(tmp_path):
    torch.manual_seed(0)
    model, samples = torch.nn.Sequential(torch.nn.Linear(8, 4)), [(torch.randn(1, 8),) for _ in range(8)]
    result = arm.compile(
        model=model.eval(),
        example_inputs=samples[0],
        target="ethos-u55-128",
        calibration_data=samples,
        test_data=samples,
        images=arm.ImageFormat(),
        verify=True,
        quantize=True,
        delegate=True,
        precision="a8w8",
        io="int8",
        min_sqnr=20,
        sram_limit=100_000,
        cpu_fallback="error",
        system_config="Ethos_U55_High_End_Embedded",
        memory_mode="Shared_Sram",
        direct_drive=False,
        intermediates=tmp_path / "intermediates",
        module_precision={"0": "a8w8"},
        vela_config="Arm/vela.ini",
        debug_mode="json",
        extra_flags=["--optimise=Size"],
    )
    assert isinstance(result, arm.Result) and "ethos-u55-128" in str(result) and result.report["delegates"] == 1
    for ending in ("pte", "bpte", "h", "json", "html", "bin"):
        result.save(tmp_path / f"model.{ending}")
        assert (tmp_path / f"model.{ending}").stat().st_size
    assert (tmp_path / "model.pte").read_bytes() == result.pte
    (scores,) = result.run(*samples[0], engine="simulator")
    assert torch.allclose(scores, model(*samples[0]), atol=0.1)


TARGETS = """ethos-u55-32 ethos-u55-64 ethos-u55-128 ethos-u55-256 ethos-u65-256 ethos-u65-512 ethos-u85-128
    ethos-u85-256 ethos-u85-512 ethos-u85-1024 ethos-u85-2048 vgf TOSA-1.0+INT TOSA-1.0+FP TOSA-1.0+FP+bf16
    TOSA-1.0+INT+int16 cortex-m0 cortex-m0plus cortex-m3 cortex-m4 cortex-m7 cortex-m23 cortex-m33 cortex-m35p
    cortex-m55 cortex-m85"""
# Each flag's spellings, and the values that it takes.
FLAGS = {
    "-m --model_name": "digits model.py:name",
    "--model_input": "name in.npy",
    "--calibration_data --test_data": "samples",
    "--image_resize": "crop stretch",
    "--image_mean --image_std": "0.5 0.5,0.5,0.5",
    "-s --so_library": "ops.so",
    "-t --target": TARGETS,
    "--cpu_fallback": "portable cortex-m error",
    "--sram_limit": "512KiB 2M 400000",
    "--config --system_config --memory_mode": "name",
    "--precision": "a8w8 a16w8 a8w4 auto",
    "--module_precision": "head=a16w8",
    "--io": "float int8 uint8 int16",
    "--min_sqnr": "25",
    "-o --output --header -i --intermediates": "path",
    "--report": "report.json report.html",
    "--enable_debug_mode": "json tosa",
    "-e --evaluate -c --evaluate_config": "name",
    "--non_strict_export -d --delegate --direct_drive --cortex_m_explicit_layout -q --quantize --no_verify": "",
    "--bundleio --etrecord --debug -e --evaluate --enable_qdq_fusion_pass": "",
}
RUN_FLAGS = {
    "--engine": "qemu simulator vulkan builtin reference",
    "--outputs --firmware": "path",
    "--no_quantize --no_delegate": "",
}


@pytest.mark.parametrize(("command", "table"), [(aot_compiler, FLAGS), (run, FLAGS | RUN_FLAGS)], ids=["aot", "run"])
def test_every_flag_and_value_is_taken(command, table, capsys):
    """The parser names the first word that it does not know, and refuses a bad value before that."""
    for flags, values in table.items():
        for flag in {*flags.split(), *flags.replace("_", "-").split()}:
            for value in [[value] for value in values.split()] or [[]]:
                assert command.main([flag, *value, "--zzz"]) == 2
                assert "unknown argument --zzz" in capsys.readouterr().err, [flag, *value]
    assert command.main(["--help"]) == 0
    assert set(TARGETS.split()) <= set(capsys.readouterr().out.replace("-\n" + " " * 24, "-").replace(",", " ").split())


def test_the_flags_work_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("samples.npy", np.random.default_rng(0).standard_normal((8, 4, 6), np.float32))
    flags = """--model_input ModelInputs --calibration_data samples.npy --test_data samples.npy --non_strict_export
        -t ethos-u65-256 -d --cpu_fallback error --sram_limit 2M --config Arm/vela.ini --memory_mode Shared_Sram
        --system_config Ethos_U65_High_End -q --precision a8w8 --module_precision head=a8w8 --io int8 --min_sqnr 15
        -o out.bpte --report out.json --report out.html --header out.h --bundleio --etrecord -i kept
        --enable_debug_mode json -e -c none --enable_qdq_fusion_pass --engine simulator --outputs out.npz"""
    assert run.main(["-m", str(MODEL), *flags.split()]) == 0
    written = {"out.bpte", "out.json", "out.html", "out.h", "out_etrecord.bin", "out.npz", "kept"}
    assert written <= {path.name for path in tmp_path.iterdir()}
    report = json.loads(Path("out.json").read_text())
    assert (report["target"], report["engine"], report["checked_on"]) == ("ethos-u65-256", "simulator", "example")
