"""arm-aot and arm.compile, as their users call them."""

import errno
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.runtime import Runtime, Verification
from PIL import Image

import arm
from arm.api import compile as api
from arm.base.installed import find_program
from arm.base.target import TARGETS
from arm.formats.bundle import read_bundle
from arm.frontend.files import MAX_MODEL_BYTES
from arm.testing.programs import kernels_of
from tests.commands.net import DATA, FORMULA, NET, sqnr

CASES = Path(__file__).parent.parent / "models/cases"


def python(*args, env=(), **options):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | dict(env)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.run([sys.executable, *args], env=env, text=True, **(pipes | options))


def test_with_no_arguments_it_compiles_the_digits_quietly():
    done = python("-m", "arm.aot_compiler")
    assert (done.returncode, done.stderr) == (0, "")
    rows = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert list(rows) == [
        "File",
        "Target",
        "Operators",
        "Precision",
        "Accuracy",
        "Strictly",
        "Top-1",
        "Delegates",
        "Cycles",
        "RAM",
        "Flash",
    ]
    assert Path(rows["File"]) in list(Path().glob("digits_arm_delegate_ethos-u55-128.pte"))
    assert rows["Operators"].endswith("on the NPU in 1 delegate, 0 on the CPU")
    _, float_top1, precision, top1, *_ = rows["Top-1"].split()
    assert precision == "int8"
    assert min(float(float_top1[:-2]), float(top1[:-2])) > 97


def test_another_folder_hash_seed_and_terminal_give_the_same_bytes(aot):
    flags = "-m net.py -qd --calibration_data data.pt -o net.pte"
    expected = aot(flags).pte
    other = Path("other place").absolute()
    other.mkdir()
    for name in ("net.py", "data.pt"):
        Path(name).rename(other / name)
    screen, terminal = pty.openpty()
    env = {"PYTHONHASHSEED": "123", "BUILD_WORKING_DIRECTORY": str(other), "TERM": "xterm"}
    done = python("-m", "arm.aot_compiler", *flags.split(), env=env, stderr=terminal)
    shown = os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert done.returncode == 0
    assert (other / "net.pte").read_bytes() == expected
    assert b"Exporting" in shown and b"Checking 3/8" in shown
    assert "on 8 calibration samples" in done.stdout and "\033" not in done.stdout


def test_flags_are_checked_without_torch():
    mistakes = ["--help", "--quantise", "-m net.py -t ethos-u55", "-m gone.py", "-m net.py --memory_mode Big"]
    script = (
        "import sys\nfrom arm import aot_compiler, run\n"
        f"print([command.main(flags.split()) for command in (aot_compiler, run) for flags in {mistakes}],"
        " {'torch', 'numpy'} & set(sys.modules))"
    )
    assert python("-c", script).stdout.splitlines()[-1] == f"{[0, 2, 2, 2, 2] * 2} set()"


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_gives_upstreams_file_name_and_a_loadable_program(aot, target):
    report = aot(f"-m qlinear -t {target} -d {'-q' * TARGETS[target].integers} -o out").report
    assert report["pte"] == f"out/qlinear_arm_{'delegate_' * (not target.startswith('cortex'))}{target}.pte"
    assert (report["target"], report["delegates"], report["cpu_ops"]) == (target, 1, [])
    assert report["sqnr_db"] > (60 if "int16" in target or "FP" in target else 30) * 0.75
    assert report["flash_bytes"] == Path(report["pte"]).stat().st_size
    assert (report["cycles"] is not None) == target.startswith("ethos")
    program = Runtime.get().load_program(report["pte"], verification=Verification.InternalConsistency)
    assert program.method_names == {"forward"}


@pytest.mark.parametrize("name", ["add", "mul", "add_mul", "softmax", "linear", "conv1d", "qadd", "qadd2", "qops"])
def test_built_in_models(aot, name):
    report = aot(f"-m {name} -qd").report
    assert (report["delegates"], report["cpu_ops"]) == (1, [])
    assert report["sqnr_db"] > 20


def test_without_delegation_the_stock_runtime_gives_the_models_result(aot, net):
    model, image = net
    done = aot("-m net.py")
    assert done.report["pte"] == "net_arm_ethos-u55-128.pte"
    assert "Without --quantize" in done.err and "Without --delegate" in done.err
    (result,) = Runtime.get().load_program(done.pte).load_method("forward").execute([image])
    assert torch.allclose(result, model(image), atol=1e-5)


@pytest.mark.parametrize("name", ["_to_dim_order_copy", "_clone_dim_order"])
def test_the_stock_runtime_gives_a_channels_last_output(aot, name):
    formula = FORMULA.format(f"torch.ops.dim_order_ops.{name}(x.view(1, 2, 4, 4), dim_order=[0, 2, 3, 1])")
    Path("last.py").write_text(f"import executorch.exir.passes.dim_order_ops_registry\n{formula}")
    done, x = aot("-m last.py"), torch.randn(1, 32)
    (result,) = Runtime.get().load_program(done.pte).load_method("forward").execute([x])
    assert done.report["outputs"][0]["dim_order"] == [0, 2, 3, 1] and torch.equal(result, x.view(1, 2, 4, 4))


@pytest.mark.parametrize(
    ("flags", "namespace"),
    [
        ("-d", "cortex_m"),
        ("-d --direct-drive", "quantized_decomposed"),
        ("-d -t vgf", "quantized_decomposed"),
    ],
)
def test_cortex_m_operators_are_for_cortex_m_hosts_only(aot, flags, namespace):
    pte = aot(f"-m net.py -q {flags}").pte
    assert {name.split("::")[0] for name in kernels_of(pte) if "quantize_per_t" in name} == {namespace}
    assert (b"COP2" in pte) == (flags == "-d --direct-drive")
    if namespace != "cortex_m":
        assert b"cortex_m::" not in aot(f"-m net.py -q {flags.removeprefix('-d')}").pte


def test_cortex_m_reads_images_channels_last_unless_told_otherwise(aot):
    done = aot("-m net.py -t cortex-m4 -q")
    assert done.report["inputs"][0]["dim_order"] == [0, 2, 3, 1]
    assert "needs arm-aot's runtime" in done.out
    assert aot("-m net.py -t cortex-m4 -q --cortex-m-explicit-layout").report["inputs"][0]["dim_order"] == [0, 1, 2, 3]


def test_a_vendors_configuration_is_used(aot):
    Path("board").mkdir()
    Path("board/slow.ini").write_text(
        "[System_Config.Slow]\ncore_clock=1e8\naxi0_port=Sram\naxi1_port=OffChipFlash\n"
        "Sram_clock_scale=1\nOffChipFlash_clock_scale=0.01\n"
        "[Memory_Mode.Tight]\nconst_mem_area=Axi1\narena_mem_area=Axi0\ncache_mem_area=Axi0\narena_cache_size=256\n"
    )
    done = aot("-m net.py -qd --config board/slow.ini --system_config Slow --memory_mode Tight")
    assert "the memory mode Tight suggests 256 bytes of SRAM" in done.err
    assert done.report["cycles"] > 2 * aot("-m net.py -qd").report["cycles"]


def test_bundle_etrecord_header_and_intermediates(aot, net):
    Path("dump").mkdir()
    for earlier in ("delegate_1.tosa", "mine.tosa"):
        Path("dump", earlier).touch()
    report = aot("-m net.py -qd --io int8 --bundleio --header net.h -i dump --enable_debug_mode json").report
    assert report["pte"] == "net_arm_delegate_ethos-u55-128.bpte"
    assert Path("net_arm_delegate_ethos-u55-128_etrecord.bin").stat().st_size
    (given,), (answer,) = report["inputs"], report["outputs"]
    (case,) = read_bundle(Path(report["pte"]).read_bytes()).suites["forward"]
    assert (given["dtype"], case.inputs[0].dtype) == ("int8", torch.int8)
    assert sqnr(net[0](net[1]), (case.outputs[0].float() - answer["zero_point"]) * answer["scale"]) > 25
    assert f"#define NET_INPUT0_SCALE {given['scale']!r}f" in Path("net.h").read_text()
    assert torch.equal(torch.load("dump/output_ref_0.pt"), case.outputs[0])
    assert torch.equal(torch.export.load("dump/net_exported_program.pt2").module()(net[1])[0], net[0](net[1]))
    assert sorted(path.name for path in Path("dump").glob("*.tosa")) == ["delegate_0.tosa", "mine.tosa"]
    assert "0 on the CPU" in Path("dump/delegation_info.txt").read_text()
    assert "net.py:10" in next(Path("dump").glob("*_debug.json")).read_text()


def test_a_custom_operator_stays_on_the_cpu_with_its_line(aot):
    Path("twice.cc").write_text(
        "#include <cstddef>\n"
        'extern "C" int aoti_torch_library_init_def(const char*, const char*, unsigned, void**);\n'
        'extern "C" int aoti_torch_library_def(void*, const char*);\n'
        "static void* library;\n"
        'static int done = aoti_torch_library_init_def("vendor", "twice.cc", 1, &library) +\n'
        '    aoti_torch_library_def(library, "twice(Tensor x) -> Tensor") +\n'
        '    aoti_torch_library_def(library, "twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)");\n'
    )
    torch_library = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
    subprocess.run([find_program("g++"), "-shared", "-fPIC", "twice.cc", torch_library, "-o", "twice.so"], check=True)
    body = 'torch.library.impl("vendor::twice", "CompositeExplicitAutograd", lambda x: 2 * x)\n'
    Path("custom.py").write_text(FORMULA.format("torch.ops.vendor.twice(x.relu()) + x") + body)
    done = aot("-m custom.py -qd --so_library twice.so")
    assert [(op["op"], op["source"]) for op in done.report["cpu_ops"]] == [("vendor.twice.default", "custom.py:4")]
    assert f"vendor.twice.default at custom.py:4: {done.report['cpu_ops'][0]['reason']}" in done.out
    assert "runtime lacks vendor::twice.out" in done.err
    assert done.report["sqnr_db"] > 30


def test_a_layer_of_a_bare_sequential_is_tied_to_the_line_that_adds_it(aot):
    Path("chain.py").write_text(
        "import torch\nModelUnderTest = torch.nn.Sequential(torch.nn.Linear(2, 2))\n"
        "ModelUnderTest.append(torch.nn.Tanh())\nModelInputs = torch.randn(1, 2)"
    )
    assert [layer["source"] for layer in aot("-m chain.py -qd").report["layers"]] == ["chain.py:2", "chain.py:3"]


def test_each_form_of_a_model_gives_the_same_bytes(aot, net):
    Path("my models").mkdir()
    Path("my models/parts.py").write_text(NET)
    Path("my models/main.py").write_text("from parts import ModelInputs, ModelUnderTest as net\nmake = lambda: net")
    Path("my models/save.py").write_text(
        "import torch\nfrom parts import *\ntorch.save(ModelUnderTest, 'my models/whole.pth')\n"
        "torch.export.save(torch.export.export(ModelUnderTest, ModelInputs), 'net.pt2')"
    )
    torch.save(net[1], "image.pt")
    expected = aot("-m net.py -qd").pte
    for model in (
        "'my models/save.py' --non_strict_export",
        "'my models/main.py:net'",
        "'my models/main.py:make'",
        "'my models/whole.pth' --model_input image.pt",
        "net.pt2",
    ):
        assert aot(f"-m {model} -qd").pte == expected, model
    with pytest.warns(UserWarning, match="one example"):
        assert arm.compile(*net).pte == arm.compile("net.py", net[1]).pte == expected


def test_each_form_of_an_input_gives_the_same_bytes(aot, net):
    image = net[1] * 3
    for name, data in {"bare": image, "tuple": (image,), "list": [image.double()], "dict": {"image": image}}.items():
        torch.save(data, f"{name}.pt")
    np.save("double.npy", image[0].double().numpy())
    np.savez("named.npz", image=image.numpy())
    image.numpy().tofile("raw.bin")
    expected = aot("-m net.py -qd --model_input Bright").pte
    assert expected != aot("-m net.py -qd").pte
    for name in ("bare.pt", "tuple.pt", "list.pt", "dict.pt", "double.npy", "named.npz", "raw.bin"):
        assert aot(f"-m net.py -qd --model-input {name}").pte == expected, name


def test_each_form_of_calibration_data_gives_the_same_bytes(aot):
    pixels = (DATA * 255).byte()
    data = (pixels / 255 - 0.5) / 0.25
    np.save("all.npy", data.numpy())
    for folder in ("tensors", "pictures"):
        Path(folder).mkdir()
        Path(folder, ".DS_Store").write_bytes(b"\0\1")
    for i in range(len(data)):
        torch.save((data[i : i + 1],), f"tensors/{i}.PT")
        Image.fromarray(pixels[i].permute(1, 2, 0).numpy()).save(f"pictures/{i}.png")
    done = aot("-m net.py -qd --calibration_data all.npy")
    expected = done.pte
    assert (done.err, done.report["calibration_samples"]) == ("", 8)
    files = " ".join(f"tensors/{i}.PT" for i in range(8))
    for form in ("tensors", files, "pictures --image_mean 0.5 --image_std .25,.25,.25"):
        assert aot(f"-m net.py -qd --calibration_data {form}").pte == expected, form
    assert "give --image_mean" in aot("-m net.py -qd --calibration_data pictures").err


def test_a_quantized_model_keeps_its_scales(aot):
    Path("quantized.py").write_text(
        "import torch, torch.ao.quantization.fx._decomposed\nq = torch.ops.quantized_decomposed\n"
        "def fake(x, *p):\n"
        "    p += (-128, 127, torch.int8)\n"
        "    return q.dequantize_per_tensor(q.quantize_per_tensor(x, *p), *p)\n"
        + FORMULA.format("fake(fake(x, 0.125, 3).tanh(), 0.25, -7)")
    )
    done = aot("-m quantized.py -qd --io int8")
    scales = [(tensor["scale"], tensor["zero_point"]) for tensor in done.report["inputs"] + done.report["outputs"]]
    assert scales == [(0.125, 3), (0.25, -7)]
    assert (done.err, done.report["cpu_ops"], done.report["sqnr_db"]) == ("", [], 99)


def test_a_stateful_model_is_checked_call_by_call(aot):
    torch.save(torch.randn(6, 8, 2, generator=torch.Generator().manual_seed(0)), "stream.pt")
    report = aot(f"-m {CASES}/streaming_conv_state.py -qd --calibration_data stream.pt --test_data stream.pt").report
    assert (report["checked_samples"], len(report["inputs"]), len(report["outputs"])) == (6, 1, 1)
    assert report["sqnr_db"] > 30


def test_labels_add_top1_accuracy(aot, net):
    labels = net[0](DATA).argmax(1)
    labels[:2] = (labels[:2] + 1) % 5
    np.savez("test.npz", x=DATA.numpy(), y=labels.numpy())
    done = aot("-m net.py -qd --calibration_data data.pt --test_data test.npz --min_sqnr 25")
    assert [done.report[key] for key in ("float_top1_accuracy", "top1_accuracy", "top1_agreement")] == [0.75, 0.75, 1]
    assert "8 test samples" in done.out
    assert aot("-m net.py -qd --test_data data.pt").report["top1_accuracy"] is None
    assert aot("-m net.py -qd --no_verify").report["sqnr_db"] is None


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("-m net.py -qd", "Calibrated on one example"),
        ("-m net.py -qd --calibration_data copies.pt", "All 3 calibration samples are the same"),
        ("-m net.py -q", "Without --delegate"),
        ("-m net.py -d", "Without --quantize"),
        ("-m net.py -qd -e --enable_qdq_fusion_pass", "--evaluate has no effect"),
    ],
)
def test_warnings(aot, flags, warning):
    torch.save([DATA[:1]] * 3, "copies.pt")
    done = aot(flags)
    assert done.status == 0 and warning in done.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-m net.py -qd --calibration_data zeros.pt", "calibration data of image is constant"),
        ("-m lossy.py -qd --precision a8w8", "Most is lost at aten.log.default (lossy.py:4)"),
    ],
)
def test_a_wrong_program_is_not_written(aot, flags, cause):
    torch.save(0 * DATA, "zeros.pt")
    Path("lossy.py").write_text(FORMULA.format("((x.exp() ** 4).flip(1) + 1e-3).log()"))
    done = aot(flags)
    assert done.status == 1 and cause in done.err and not list(Path().glob("*.pte"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-m gone.py", "gone.py: no such file"),
        ("-m net.keras", "net.keras: not a kind of model"),
        ("-m resnett", "resnett: no such model"),
        ("-qd", "give a model with --model_name"),
        ("-m net.py --quantise", "Did you mean --quantize?"),
        ("-m net.py -t TOSA-0.80+MI", "Use TOSA-1.0+FP"),
        ("-m net.py -t TOSA-1.0+FP -q", "has no integer operators"),
        ("-m net.py -q -t TOSA-1.0+INT --io int16", "Use TOSA-1.0+INT+int16"),
        ("-m net.py --io int8", "need --quantize"),
        ("-m net.py --calibration_data data.pt", "needs --quantize"),
        ("-m net.py --no_verify --min_sqnr 20", "Leave one out"),
        ("-m net.py --min_sqnr nan", "not a number of decibels"),
        ("-m net.py --sram_limit lots", "not a size"),
        ("-m net.py --report r.txt", "must end in .json or .html"),
        ("-m net.py -q --module_precision haed=a16w8", "no module haed. Did you mean head?"),
        ("-m net.py --system_config Ethos_U85_SYS_DRAM_Mid", "is for an Ethos-U85"),
        ("-m net.py --bundleio", "out.pte: with --bundleio it must end in .bpte"),
        ("-m net.py --header data.pt/net.h", "data.pt is not a folder"),
        ("-m net.py --header pipe", "pipe is not a regular file"),
        ("-m net.py --header net.py", "net.py: this output would overwrite"),
        ("-m net.py -s data.pt", "data.pt: it does not load"),
        ("-m net.py -q --calibration_data empty", "empty: the folder has no data files"),
        ("-m net.py -q --calibration_data nan.pt", "nan.pt: image holds NaN"),
        ("-m net.py --test_data small.pt", "small.pt: image has shape [1, 3, 5, 5]"),
        ("-m net.py --test_data classes.pt", "has the label 5, but the model has 5 classes"),
        ("-m net.py --model_input small.pt", "net.py:11: return self.head"),
        ("-m net.py --model_input nan.pt", "nan.pt: image holds NaN"),
        ("-m net.py --model_input Brigth", "Did you mean Bright?"),
        ("-m net.py:model", "does not define model"),
        ("-m weights.pt --model_input data.pt", "weights.pt: this is a state_dict"),
        ("-m script.pt", "script.pt: TorchScript does not record the shapes"),
        ("-m relu.pt", "Give --model_input"),
        ("-m cut.pt2", "cut.pt2: it does not load"),
        ("-m huge.pt2", "over the limit of 2 GiB"),
        ("-m broken.py", "broken.py:4: return x +"),
        ("-m diverged.py -q", "the weight conv.bias holds NaN"),
        ("-m quits.py", "quits.py:1: raise SystemExit"),
        ("-m branches.py", "branches.py:4: return x if x.sum() > 0 else -x"),
    ],
)
def test_bad_input_gets_a_few_lines_and_status_2(aot, net, flags, message):
    makers = {
        "out.pte": lambda path: path.write_bytes(b"previous"),
        "empty": Path.mkdir,
        "pipe": os.mkfifo,
        "nan.pt": lambda path: torch.save(DATA[:1] * torch.nan, path),
        "small.pt": lambda path: torch.save(DATA[:1, :, :5, :5], path),
        "classes.pt": lambda path: torch.save((DATA, torch.arange(8)), path),
        "weights.pt": lambda path: torch.save(net[0].state_dict(), path),
        "script.pt": lambda path: torch.jit.trace(net[0].head, torch.ones(64)).save(path),
        "relu.pt": lambda path: torch.save(torch.nn.ReLU(), path),
        "cut.pt2": lambda path: path.write_bytes(Path("data.pt").read_bytes()[:500]),
        "huge.pt2": lambda path: (path.touch(), os.truncate(path, MAX_MODEL_BYTES + 1)),
        "broken.py": lambda path: path.write_text(FORMULA.format("x +")),
        "diverged.py": lambda path: path.write_text(NET + "ModelUnderTest.conv.bias.data[0] = torch.nan"),
        "quits.py": lambda path: path.write_text("raise SystemExit(0)"),
        "branches.py": lambda path: path.write_text(FORMULA.format("x if x.sum() > 0 else -x")),
    }
    for name in makers.keys() & {"out.pte", *flags.split()}:
        makers[name](Path(name))
    done = aot(f"{flags} -o out.pte")
    assert (done.status, done.out) == (2, ""), done.err
    assert message in done.err and len(done.err.splitlines()) <= 4
    assert Path("out.pte").read_bytes() == b"previous"


def test_a_missed_limit_keeps_the_previous_program_and_writes_the_report(aot):
    Path("out.pte").write_bytes(b"previous")
    done = aot("-m net.py -qd --precision a8w8 --min_sqnr 80 -o out.pte")
    assert done.status == 1 and "below 80 dB" in done.err
    report = json.loads(Path("report.json").read_text())
    assert report["pte"] is None and 20 < report["sqnr_db"] < 80
    assert aot("-m net.py -qd --sram_limit 100 -o out.pte").status == 1
    assert Path("out.pte").read_bytes() == b"previous"


@pytest.mark.parametrize(
    ("fault", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "disk full"), 2), (KeyError("bug"), 3)]
)
def test_a_fault_while_writing_leaves_the_previous_files(aot, monkeypatch, fault, status):
    Path("out.pte").write_bytes(b"previous")
    before, write = set(Path().iterdir()), Path.write_bytes

    def write_or_fail(path, data):
        write(path, data)
        if data.startswith(b"{"):  # The report, which comes after the program.
            raise fault

    monkeypatch.setattr(Path, "write_bytes", write_or_fail)
    done = aot("-m net.py -qd -o out.pte")
    assert done.status == status and "Traceback" not in done.err
    assert (set(Path().iterdir()), Path("out.pte").read_bytes()) == (before, b"previous")


def test_the_check_notices_a_wrong_file(aot, monkeypatch):
    def swap_the_inputs(program, *rest):
        program.default.graph.inputs.reverse()
        return write(program, *rest)

    write = api.write_pte
    monkeypatch.setattr(api, "write_pte", swap_the_inputs)
    done = aot(f"-m {CASES}/same_shape_inputs_order.py -qd --min_sqnr 15")
    assert done.status == 1 and "Accuracy is low" in done.err


def test_the_python_api(aot, net):
    model, image = net
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(DATA, model(DATA).argmax(1)), batch_size=3)
    result = arm.compile(model, (image,), "ethos-u65-256", calibration_data=loader, test_data=loader, io="uint8")
    assert result.pte == aot("-m net.py -qd -t ethos-u65-256 --calibration_data data.pt --io uint8").pte
    assert (result.report["float_top1_accuracy"], result.report["inputs"][0]["dtype"]) == (1, "uint8")
    assert sqnr(model(DATA[:1]), result.run(DATA[:1], engine="simulator")[0]) > 30
    Path("link.pte").symlink_to("linked.pte")
    for name in ("link.pte", "out/net.pte"):
        result.save(name)
    assert Path("out/net.pte").read_bytes() == Path("linked.pte").read_bytes() == result.pte and "out/net.pte" in str(
        result
    )
    with pytest.raises(arm.CheckError, match="below 90 dB"):
        arm.compile(model, image, precision="a8w8", min_sqnr=90)
    with pytest.raises(arm.InputError, match="io='int4' is not one of"):
        arm.compile(model, image, io="int4")
