"""Random models through the whole compiler. To go on for longer: `random_graphs_test.py FIRST_SEED SECONDS`."""

import sys
import time
import traceback
from itertools import count

import pytest
import torch

from arm.base.options import Options
from arm.base.target import TARGETS
from arm.compiler.lowering.rules import keeps
from arm.compiler.lowering.to_tosa import lower_to_tosa
from arm.compiler.registry import backend_for
from arm.engines import reference
from arm.frontend.torch_source import TorchSource
from arm.ir.interpreter import run
from arm.ir.passes import PassRunner
from arm.testing.cases import harness
from arm.testing.cases.case import Case
from tests.random_graphs import RandomModel

QUANTIZED_TARGETS = ("ethos-u55-128", "ethos-u85-256", "TOSA-1.0+INT", "ethos-u65-256", "cortex-m55")
ONCE_FAILED: tuple[int, ...] = (275, 525)


def case_of(seed):
    model = RandomModel(seed).eval()
    return Case(f"seed_{seed}", model, *model.inputs, min_db=15.0)


@torch.no_grad()
def check_each_pass(case, target):
    """No pass changes what the float graph computes."""
    program = lower_to_tosa(TorchSource.of(case.exported).trace(keeps(True), print), target, True, {})
    # Fewer nodes count as cheaper or dearer by turns, so that every form of a convolution is taken some time.
    for each in [
        lambda graph, _: graph,
        *backend_for(Options(target)).passes(True, lambda graph: float(len(graph.nodes) % 2)),
    ]:
        program = PassRunner().run_all([each], program, target, True)
        for wanted, got in zip(harness.eager(case), run(program.default.graph, case.inputs), strict=True):
            assert wanted.shape == got.shape and harness.sqnr_db(wanted, got) > 80, each


def builds(seed):
    case, target = case_of(seed), QUANTIZED_TARGETS[seed % len(QUANTIZED_TARGETS)]
    check_each_pass(case, TARGETS[target])
    return [harness.check(case, "TOSA-1.0+FP"), harness.check(case, target)]


@pytest.mark.parametrize("seed", [*range(60), *ONCE_FAILED])
def test_random_model(seed):
    built = builds(seed)
    if not reference.available():
        pytest.skip("the TOSA reference model is not installed; the comparison with eager PyTorch has passed")
    for each in built:
        harness.check_reference(each)


def main(first, seconds):
    torch.set_num_threads(1)
    end, failed = time.monotonic() + seconds, []
    for seed in count(first):
        if time.monotonic() > end:
            print(f"{seed - first} models from seed {first}; failed: {failed}")
            return bool(failed)
        try:
            for each in builds(seed):
                harness.check_reference(each)
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}:", "".join(traceback.format_exception(error)[-3:]), flush=True)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
