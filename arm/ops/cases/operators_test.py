"""Each case on each kind of target."""

import zlib

import pytest

from arm.ops.cases.harness import check, check_reference
from arm.ops.cases.tables import CASES
from arm.tosa import reference


def targets_of(name):
    """The U65 has the U55's operators, so a sample is enough."""
    sampled = ["ethos-u65-256"] * (zlib.crc32(name.encode()) % 8 == 0)
    return ["TOSA-1.0+INT", "TOSA-1.0+FP", "ethos-u55-128", *sampled, "ethos-u85-256", "cortex-m55"]


@pytest.mark.parametrize(("name", "target"), [(name, target) for name in CASES for target in targets_of(name)])
def test_case(name, target):
    built = check(CASES[name], target)
    if not reference.available():
        pytest.skip("all else passed, but the TOSA reference model is not installed")
    check_reference(built)
