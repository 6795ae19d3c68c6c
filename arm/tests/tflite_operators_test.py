"""Each of TFLite's operators against LiteRT, in float and in each type of integer."""

import numpy as np
import pytest
import torch

import arm
from arm.frontend.tflite.file import TfliteFile
from arm.frontend.tflite.operators import OPERATORS
from arm.testing.tflite_cases import CASES
from arm.testing.tflite_files import Net, packed

GRIDS = {"float32": None, "int8": ("int8", 0.05, -7), "uint8": ("uint8", 0.05, 121), "int16": ("int16", 2**-12, 0)}
# The middle and the spread of each call's inputs, as parts of their range. A program must suit all that a file allows.
LEVELS = [(0.5, 0.15), (0.5, 0.4), (0.9, 0.02), (0.1, 0.02), (0.55, 0.03), (0.3, 0.15)]
QUANTIZED = [(name, dtype) for name, (_, types) in CASES.items() for dtype in types if dtype != "float32"]


def built(name, dtype):
    net = Net(GRIDS[dtype])
    return net.gives(CASES[name][0](net))


def calls(file):
    random = torch.Generator().manual_seed(0)

    def noise(port, middle, spread):
        x = (torch.randn(port.shape, generator=random) * spread + middle).clamp(0, 1)
        if port.dtype.is_floating_point:
            return 6 * x - 3 + torch.rand(port.shape, generator=random) / 100
        limits = torch.iinfo(port.dtype)
        return (limits.min + x * (limits.max - limits.min)).to(port.dtype)

    return [[noise(port, *level) for port in file.ports["forward"]] for level in LEVELS]


def both_sides(net, folder, target):
    file = TfliteFile("net", packed(net.model))
    result = arm.compile(net.save(folder), None, target, verify=False)
    session = arm.Session(result, "builtin" if target.startswith("TOSA") else "simulator")
    with file.reference() as reference:
        pairs = [pair for x in calls(file) for pair in zip(session.run(*x), reference(x, "forward"), strict=True)]
    for actual, expected in pairs:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return result, pairs


def test_every_operator_has_a_case():
    files = (TfliteFile(name, packed(built(name, types[0]).model)) for name, (_, types) in CASES.items())
    assert {op.kind for file in files for op in file.operators} == set(OPERATORS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name, (_, types) in CASES.items() if "float32" in types])
def test_float(name, tmp_path):
    for actual, expected in both_sides(built(name, "float32"), tmp_path, "TOSA-1.0+FP")[1]:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256", "cortex-m55"])
@pytest.mark.parametrize(("name", "dtype"), QUANTIZED)
def test_quantized(name, dtype, target, tmp_path):
    result, pairs = both_sides(built(name, dtype), tmp_path, target)
    errors = np.concatenate([(actual.double() - expected.double()).abs().flatten() for actual, expected in pairs])
    assert errors.max() <= (8 if dtype == "int16" else 1)
    assert not result.report["cpu_ops"]
