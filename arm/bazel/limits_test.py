import json

import pytest

from arm.bazel import limits


def layer(module, cycles, sqnr_db):
    costs = {"cycles": cycles, "sqnr_db": sqnr_db, "weight_bytes": cycles and 2000 - cycles}
    return {"op": "conv", "module": module, "source": "net.py:7", **costs}


REPORT = {
    "cpu_ops": [{"op": "sort", "source": "net.py:9", "reason": "it has no rule"}],
    "cycles": 1200,
    "flash_bytes": 5000,
    "ram_bytes": 640,
    "weights_in_ram_bytes": 0,
    "sqnr_db": 20.5,
    "top1_accuracy": None,
    "top1_agreement": 0.75,
    "layers": [layer("stem", 200, 40.0), layer("head", 1000, 20.5), layer("view", None, None)],
    "memory": {"peak_tensors": [layer("stem", 0, 0) | {"bytes": 512, "dtype": "int8", "shape": [1, 512]}]},
}


@pytest.fixture
def check(tmp_path, capsys):
    def run(*flags, second=b"program"):
        for name, content in {"a.json": json.dumps(REPORT).encode(), "a.pte": b"program", "b.pte": second}.items():
            (tmp_path / name).write_bytes(content)
        return limits.main([*flags, *map(str, tmp_path.iterdir())]), capsys.readouterr().out.splitlines()

    return run


def test_a_figure_may_equal_its_limit(check):
    assert check("--max_cycles=1200", "--min_sqnr=20.5", "--max_cpu_ops=1", "--max_flash_bytes=5000")[0] == 0


@pytest.mark.parametrize(
    ("flag", "verdict", "costliest"),
    [
        ("--max_cycles=1000", "1,200: 200 (20.0%) over", "1,000 cycles in head conv at net.py:7"),
        ("--max_ram_bytes=512", "640: 128 (25.0%) over", "512 bytes at the peak: int8[1, 512] from stem"),
        ("--max_flash_bytes=4000", "5,000: 1,000 (25.0%) over", "1,800 bytes of weights in stem"),
        ("--max_cpu_ops=0", "1: 1 over", "sort at net.py:9: it has no rule"),
        ("--min_sqnr=25", "20.5: 4.5 under", "falls to 20.5 dB in head"),
        ("--min_top1_agreement=0.9", "0.75: 0.15 under", "falls to 20.5 dB in head"),
    ],
)
def test_a_failure_says_by_how_much_and_where(check, flag, verdict, costliest):
    status, lines = check(flag)
    assert status == 1 and verdict in lines[0] and costliest in lines[1]


def test_weights_in_sram_count_as_ram(check, monkeypatch):
    monkeypatch.setitem(REPORT, "weights_in_ram_bytes", 5000)
    assert check("--max_ram_bytes=5640")[0] == 0
    status, (verdict, weights, tensor) = check("--max_ram_bytes=5639")
    assert status == 1 and "ram_bytes + weights_in_ram_bytes is 5,640: 1 (0.0%) over" in verdict
    assert "5,000 bytes of weights and commands" in weights and "512 bytes at the peak" in tensor


def test_what_was_not_measured_fails(check):
    status, (line,) = check("--min_top1_accuracy=0.1")
    assert status == 1 and "labels" in line


def test_a_report_of_another_program_fails(check):
    assert check("--max_cycles=1200", second=b"other")[0] == 1
