import statistics

import pytest

from arm.engines import reference
from tools.cortex_m_benchmark import CMSIS_NN, measure


@pytest.mark.skipif(not reference.available(), reason="the TOSA reference model is not installed")
@pytest.mark.parametrize("core", CMSIS_NN)
def test_the_mlperf_tiny_shapes_are_exact_in_fewer_instructions_than_cmsis_nn_takes(core):
    found = {name: measure(name, core) for name in CMSIS_NN[core]}
    assert [name for name in found if not found[name].is_exact] == []
    ratios = {name: found[name].instructions / CMSIS_NN[core][name] for name in found}
    assert min(ratios.values()) > 0.2, "no kernel does so few instructions for each multiplication: is the count right?"
    assert max(ratios.values()) < 0.70 and statistics.geometric_mean(ratios.values()) < 0.55, ratios
