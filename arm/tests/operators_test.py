"""Each case on each kind of target, and on the stock runtime's own kernels."""

import zlib
from pathlib import Path

import pytest
import torch
from executorch.runtime import Runtime

from arm.base.errors import InputError
from arm.base.target import TARGETS
from arm.engines import reference
from arm.testing.cases import document
from arm.testing.cases.case import reason_on
from arm.testing.cases.harness import assert_like_eager, build, check, check_reference
from arm.testing.cases.tables import CASES


def targets_of(name):
    """The U65 has the U55's operators, so a sample is enough."""
    sampled = ["ethos-u65-256"] * (zlib.crc32(name.encode()) % 8 == 0)
    return ["TOSA-1.0+INT", "TOSA-1.0+FP", "ethos-u55-128", *sampled, "ethos-u85-256", "cortex-m55"]


@pytest.mark.parametrize(("name", "target"), [(name, target) for name in CASES for target in targets_of(name)])
def test_case(name, target):
    if error := reason_on(TARGETS[target], CASES[name].refused):
        with pytest.raises(InputError, match=error):
            build(CASES[name], target)
        return
    built = check(CASES[name], target)
    if not reference.available():
        pytest.skip("all else passed, but the TOSA reference model is not installed")
    check_reference(built)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.refused])
def test_case_on_the_cpu(name):
    import executorch.kernels.quantized  # noqa: F401  Registers its kernels, once the runtime is loaded.

    built = build(CASES[name], "TOSA-1.0+FP", delegate=False)
    program = Runtime.get().load_program(built.pte)
    outputs = program.load_method("forward").execute([x.clone() for x in built.case.inputs])
    assert_like_eager(built, [torch.as_tensor(y) for y in outputs])


def test_every_rule_has_a_case_and_the_page_is_current():
    tested = document.tested_operators()
    assert not document.own_operators() - tested
    written = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    assert written == document.page(tested), "run: python -m arm.testing.cases.document > docs/operators.md"
