"""The base of importers, with a format whose graph is a Python function."""

from contextlib import nullcontext

import pytest
import torch

from arm.api.compile import build
from arm.api.request import Request, resolve_options
from arm.api.session import Session
from arm.base.errors import InputError
from arm.frontend.files import ImageFormat
from arm.frontend.imported import ImportedFile, ImportedSource, Port, refuse_unknown

ops = torch.ops.quantized_decomposed


class File(ImportedFile):
    def __init__(self, function, shape=(1, 4), dtype=torch.float32):
        self.function, self.port = function, Port("x", shape, dtype)

    @property
    def ports(self):
        return {"forward": [self.port]}

    def run(self, method, inputs, steps):
        with steps.node("Step", "first/step"):
            return [self.function(*inputs, steps)]

    def reference(self):
        return nullcontext(lambda inputs, method: [self.function(*inputs, None)])


def source(file, example=None):
    return ImportedSource("net.any", file, example, ImageFormat(), None)


def compiled(file):
    result = build(source(file), Request(resolve_options("ethos-u55-128")))
    assert result.failure is None
    return result


def test_the_report_names_the_files_node():
    layers = compiled(File(lambda x, _: x.tanh())).report["layers"]
    assert "net.any:first/step" in [layer["source"] for layer in layers]


def test_a_quantized_file_keeps_its_types_and_needs_no_data():
    def function(x, _):
        grid = (-128, 127, torch.int8)
        return ops.quantize_per_tensor(ops.dequantize_per_tensor(x, 0.02, 3, *grid).tanh(), 1 / 128, 0, *grid)

    result, x = compiled(File(function, (1, 64), torch.int8)), torch.arange(-128, 128, 4).char()[None]
    assert not result.report["warnings"]
    assert torch.equal(Session(result).run(x)[0], function(x, None))


def test_an_example_fixes_dynamic_sizes():
    file = File(lambda x, _: x + 1, (None, None, 3))
    assert source(file, torch.ones(2, 5, 3)).signatures["forward"].examples[0].shape == (2, 5, 3)
    assert source(File(lambda x, _: x + 1, (None, 3))).signatures["forward"].examples[0].shape == (1, 3)
    with pytest.raises(InputError, match=r"x has the dynamic shape \[\?, \?, 3\]"):
        source(file)
    with pytest.raises(InputError, match=r"takes \[2, 5, 3\]"):
        source(file, torch.ones(2, 5, 4))


def test_bad_files():
    with pytest.raises(InputError, match="first/step: this Step cannot be imported: its shape must not depend"):
        source(File(lambda x, steps: x.view(steps.numbers(x, "shape"))))
    with pytest.raises(InputError, match="1 GiB"):
        source(File(lambda x, _: x, (1 << 20, 1 << 20)))
    with pytest.raises(InputError, match="first/step: a weight holds NaN"):
        compiled(File(lambda x, _: x @ torch.full((4, 4), torch.nan)))
    with pytest.raises(InputError, match="imported: A, B"):
        refuse_unknown("net.any", ["B", "A", "B"], "")
