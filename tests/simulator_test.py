"""Whole models on the simulator. tools/simulator_sweep.py does the same for all of them."""

import runpy

import numpy as np
import pytest

import arm
from arm import run
from arm.formats.ethos_u_payload import unpack
from arm.ir.interpreter import run_tosa
from tools.simulator_sweep import MODELS, compare


@pytest.mark.parametrize(
    ("model", "target", "options"),
    [
        ("zoo/ds_cnn", "ethos-u55-128", {}),
        ("zoo/ds_cnn", "ethos-u65-256", {"direct_drive": True}),
        ("zoo/mobilenet_v1_025", "ethos-u65-512", {}),
        ("zoo/resnet8", "ethos-u55-32", {"precision": "a16w8"}),
        ("cases/stock_transformer_layer", "ethos-u55-128", {"direct_drive": True}),
        ("cases/lstm_cell_carried_state", "ethos-u65-256", {}),
        ("cases/detector_box_decode", "ethos-u55-256", {}),
        ("zoo/ds_cnn", "ethos-u85-128", {"direct_drive": True}),
        ("zoo/ds_cnn", "ethos-u85-2048", {"memory_mode": "Dedicated_Sram"}),
        ("zoo/resnet8", "ethos-u85-512", {"precision": "a16w8"}),
        ("zoo/resnet8", "ethos-u85-1024", {"precision": "a8w4", "memory_mode": "Shared_Sram"}),
        ("cases/stock_transformer_layer", "ethos-u85-256", {}),
    ],
)
def test_shipped_commands_equal_the_graph(model, target, options):
    found = compare(MODELS / f"{model}.py", target, run_tosa, **options)
    assert (found.delegates, found.different) == (1, 0)


def test_a_file_runs_alone(tmp_path):
    names = runpy.run_path(str(MODELS / "zoo/ds_cnn.py"))
    (example,) = names["ModelInputs"]
    with pytest.warns(UserWarning, match="calibrat"):
        result = arm.compile(names["ModelUnderTest"], (example,))
    result.save(tmp_path / "model.pte")
    np.save(tmp_path / "input.npy", example.numpy())
    flags = [
        "--engine",
        "simulator",
        "--model_input",
        str(tmp_path / "input.npy"),
        "--outputs",
        str(tmp_path / "y.npz"),
    ]
    assert run.main([str(tmp_path / "model.pte"), *flags]) == 0
    assert np.array_equal(np.load(tmp_path / "y.npz")["output_0"], result.run(example)[0].numpy())


@pytest.mark.parametrize("field", ["commands", "weights"])
def test_a_changed_byte_fails_the_self_test(tmp_path, capsys, field):
    with pytest.warns(UserWarning, match="calibrat"):
        result = arm.compile(MODELS / "zoo/ds_cnn.py")
    result.save(path := tmp_path / "model.bpte")
    assert run.main([str(path), "--engine", "simulator"]) == 0
    data, block = bytearray(path.read_bytes()), getattr(unpack(result.job.program.delegates()[0].payload), field)
    data[data.index(block) + len(block) // 8 * 4] ^= 0xFF
    assert data[-8:-4] == b"CRC1"
    for damaged in (data, data[:-8]):  # Without the checksum, as upstream writes it, the run itself must tell.
        path.write_bytes(damaged)
        assert run.main([str(path), "--engine", "simulator"]) == 1
        assert capsys.readouterr().err
