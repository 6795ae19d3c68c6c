"""Runs ONNX's own node tests through a compile in float, and a run of the .pte. As a program, it prints the totals."""

import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper

import arm
from arm.formats.pte_reader import read_pte
from arm.frontend.onnx.entries import DTYPES
from arm.frontend.onnx.operators import OPERATORS
from arm.frontend.onnx.reading import nodes_in
from arm.ir.interpreter import Executor

CASES = {path.name[5:]: path for path in sorted((Path(onnx.__file__).parent / "backend/test/data/node").iterdir())}


def is_listed(model: onnx.ModelProto) -> bool:
    """Whether the table has its operators, and its inputs, outputs and casts have supported types."""
    nodes = list(nodes_in(model.graph.node))
    types = [each.type.tensor_type.elem_type for each in (*model.graph.input, *model.graph.output)]
    types += [each.i for node in nodes for each in node.attribute if each.name == "to"]
    return set(types) <= set(DTYPES) and all(not node.domain and node.op_type in OPERATORS for node in nodes)


def _arrays(case: Path, kind: str, count: int) -> list[np.ndarray]:
    return [numpy_helper.to_array(onnx.load_tensor(case / f"test_data_set_0/{kind}_{at}.pb")) for at in range(count)]


def _compiled(model: onnx.ModelProto, inputs: dict[str, np.ndarray], folder: Path) -> list[torch.Tensor]:
    onnx.save(model, folder / "case.onnx")
    examples = tuple(torch.from_numpy(x.copy()) for x in inputs.values())
    finite = tuple(x.nan_to_num(0, 0, 0) for x in examples)  # A compile refuses other examples, as does a Session.
    result = arm.compile(folder / "case.onnx", finite, "TOSA-1.0+FP", verify=False)
    return Executor(read_pte(result.pte)).run(list(examples), "forward")


def outcome(name: str, folder: Path) -> tuple[str, str]:
    """One of unlisted, passed, refused and wrong, with the reason.

    The cases give shapes, axes and scales as inputs, where a model has constants. If a compile is refused for that,
    the inputs become constants one by one, from the last. So do empty inputs, which no program has.
    """
    model = onnx.load(CASES[name] / "model.onnx")
    if not is_listed(model):
        return "unlisted", ""
    inputs = dict(zip((x.name for x in model.graph.input), _arrays(CASES[name], "input", len(model.graph.input))))

    def fix(key: str) -> None:
        model.graph.initializer.append(numpy_helper.from_array(inputs.pop(key), key))

    for key in [key for key, x in inputs.items() if not x.size]:
        fix(key)
    while True:
        try:
            with warnings.catch_warnings(action="ignore"):
                outputs = _compiled(model, inputs, folder)
            break
        except (arm.InputError, arm.CheckError) as error:
            if not inputs or not re.search("must not depend on the model's input", str(error)):
                return "refused", str(error)
            fix(list(inputs)[-1])
    for got, wanted in zip(outputs, _arrays(CASES[name], "output", len(model.graph.output)), strict=True):
        if (got.numpy().dtype, got.shape) != (wanted.dtype, wanted.shape):
            return "wrong", f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
        tolerance = {np.float16: (4e-3, 1e-3), np.float32: (1e-3, 1e-5), np.float64: (1e-3, 1e-5)}
        if not np.allclose(got.numpy(), wanted, *tolerance.get(wanted.dtype.type, (0, 0)), equal_nan=True):
            return "wrong", f"{got.flatten()[:8].tolist()} for {wanted.flatten()[:8].tolist()}"
    return "passed", "" if inputs else "with no input left"


def main(pattern: str = "") -> None:
    totals = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        for name in (name for name in CASES if re.search(pattern, name)):
            try:
                kind, reason = outcome(name, Path(folder))
            except Exception as error:
                kind, reason = "crashed", repr(error)
            totals[kind] += 1
            if reason:
                print(f"{name}: {kind}: {reason}", flush=True)
    print(f"Of {totals.total()} cases: {dict(totals)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
