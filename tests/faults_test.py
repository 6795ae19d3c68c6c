"""Models that were once compiled wrongly. Each file in faults/ must now give a right program, in firmware too.

A file has `ModelUnderTest` and `ModelInputs`, and its docstring says what is hard about it. It may also have:

    samples(count)       inputs to judge on; normal noise if it is missing
    calibration(count)   inputs to calibrate on; `samples` if it is missing
    OPTIONS              keywords for arm.compile
    TARGETS              in place of those below
    JUDGED               the indices of the outputs that count
    CHANNELS             an axis of the outputs along which each index is judged alone
    CALLS                for a model with state, the number of calls in a row that the compiler's own check makes
    REFUSAL              words of an error that is as good as a right program
"""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import arm

FILES = {path.stem: str(path) for path in sorted((Path(__file__).parent / "faults").glob("*.py"))}
TARGETS = ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256", "cortex-m55")
MIN_DB = 15
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def by_output(calls):
    return [torch.stack(results).double() for results in zip(*calls)]


def least_db(wanted, got, channel_axis):
    """The signal is the variance, so that a large offset hides no error."""
    rows = 1 if channel_axis is None else wanted.shape[channel_axis + 1]
    wanted, got = (
        x.movedim(0 if channel_axis is None else channel_axis + 1, 0).reshape(rows, -1) for x in (wanted, got)
    )
    return 10 * (wanted.var(1) / (wanted - got).square().mean(1).clamp(min=1e-30)).log10().min()


@pytest.mark.parametrize(
    ("name", "target"),
    [(name, target) for name, path in FILES.items() for target in runpy.run_path(path).get("TARGETS", TARGETS)],
)
def test_the_program_is_right(name, target):
    case = runpy.run_path(FILES[name])
    model, example, options = case["ModelUnderTest"], case["ModelInputs"], {**case.get("OPTIONS", {})}
    samples = case.get("samples", lambda count: [tuple(torch.randn_like(x) for x in example) for _ in range(count)])
    if options.get("quantize", True):
        options["calibration_data"] = case.get("calibration", samples)(32)
    fresh = samples(case.get("CALLS", 16))
    try:
        result = arm.compile(copy.deepcopy(model), example, target, **options)
    except (arm.CheckError, arm.InputError) as error:
        if "REFUSAL" not in case:
            raise
        assert case["REFUSAL"] in str(error)
        return

    if "CALLS" in case:
        assert arm.compile(model, example, target, test_data=fresh, **options).report["sqnr_db"] >= MIN_DB
    else:
        with torch.no_grad():
            wanted = by_output(tree_leaves(model(*inputs)) for inputs in fresh)
        got = by_output(result.run(*inputs, engine="builtin") for inputs in fresh)
        for index in case.get("JUDGED", range(len(wanted))):
            assert least_db(wanted[index], got[index], case.get("CHANNELS")) >= MIN_DB, f"output {index}"

    on_host, in_firmware = (by_output([result.run(*fresh[0], engine=engine)]) for engine in ("builtin", "qemu"))
    for expected, actual in zip(on_host, in_firmware, strict=True):
        assert (expected - actual).norm() <= 0.02 * expected.norm()
