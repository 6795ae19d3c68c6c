"""Random models and TOSA graphs on each size of the Ethos-U85, at each precision.

To go on for longer: `random_u85_test.py FIRST_SEED SECONDS`.
"""

import sys
import time
import traceback
from collections import Counter
from itertools import count, product

import pytest
import torch

from arm.base.options import Options
from arm.base.target import TARGETS
from arm.ir.interpreter import run_tosa
from arm.simulator.run import run_payload
from arm.testing.cases import harness
from arm.testing.cases.case import Case
from arm.testing.ethos_u_graphs import FAMILIES, U85_FAMILIES, RandomSketch
from arm.testing.sketch import compile_graph
from tests.random_graphs import MORE_STEPS, RandomModel

MIN_DB = {"a8w8": 15.0, "a16w8": 15.0, "a8w4": 3.0}
BUILDS = list(product([name for name, target in TARGETS.items() if target.family == "u85"], MIN_DB))
GRAPHS = [*FAMILIES, *U85_FAMILIES]


def build_of(seed):
    return BUILDS[seed % len(BUILDS)]


def check_model(seed):
    """Against PyTorch, and its command streams against its graphs."""
    model, (target, precision) = RandomModel(seed, MORE_STEPS).eval(), build_of(seed)
    harness.check(Case(f"seed_{seed}", model, *model.inputs, min_db=MIN_DB[precision]), target, precision=precision)


def check_graph(seed, family):
    target, precision = build_of(seed)
    sketch = RandomSketch(family, seed, precision)
    memory_mode = sketch.pick("Sram_Only", "Shared_Sram", "Dedicated_Sram")
    options = Options(TARGETS[target], memory_mode=memory_mode, direct_drive=sketch.pick(False, False, True))
    payload = compile_graph(sketch.graph(), options).payload
    inputs, outputs = (
        [x.numpy().tobytes() for x in side] for side in (sketch.sample, run_tosa(sketch.graph(), sketch.sample))
    )
    assert run_payload(payload, inputs) == outputs


@pytest.mark.parametrize("seed", range(len(BUILDS)))
def test_random_model(seed):
    check_model(seed)


@pytest.mark.parametrize("seed", range(len(BUILDS)))
@pytest.mark.parametrize("family", GRAPHS)
def test_random_graph(family, seed):
    check_graph(seed, family)


def main(first, seconds):
    torch.set_num_threads(1)
    end, done, failures = time.monotonic() + seconds, Counter(), 0
    for seed in count(first):
        if time.monotonic() > end:
            print(f"Seeds {first} to {seed - 1}: {dict(done)}; {failures} failed.")
            return bool(failures)
        families = [GRAPHS[seed // len(BUILDS) % len(GRAPHS)], "mixture", "chain", "choice", "batch_of_two"]
        for check, *arguments in [
            (check_model, seed),
            *((check_graph, seed, each) for each in dict.fromkeys(families)),
        ]:
            done[f"{check.__name__} {build_of(seed)[1]}"] += 1
            try:
                check(*arguments)
            except Exception as error:
                failures += 1
                print(check.__name__, *arguments, *build_of(seed), *traceback.format_exception_only(error), flush=True)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
