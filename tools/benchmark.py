"""Compiles models with arm-aot and with ExecuTorch's Arm backend, turn by turn, and prints ours as ratios of theirs.

It needs the whole executorch wheel, so run it outside Bazel: `pip install -e . && python tools/benchmark.py`.
Both files are measured in the same way, from the .pte and the TOSA graphs that were dumped beside it.
"""

import argparse
import math
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from arm.base.options import Options
from arm.base.target import TARGETS
from arm.compiler.backends.ethos_u import vela
from arm.formats import ethos_u_payload
from arm.formats.needs import needs
from arm.formats.pte_reader import read_pte
from arm.formats.tosa_file import deserialize
from arm.ir.interpreter import Executor
from arm.ir.sqnr import sqnr_db

ZOO = Path(__file__).parent.parent / "tests/models/zoo"
COMPILERS = {"ours": "arm.aot_compiler", "upstream": "executorch.backends.arm.scripts.aot_arm_compiler"}
RATIOS = ("cycles", "ram_bytes", "pte_bytes", "seconds")
CALIBRATION_SEEDS, TEST_SEEDS = range(16), range(1000, 1004)
Sample = tuple[Tensor, ...]


@dataclass
class Figures:
    seconds: float
    pte_bytes: int = 0
    ram_bytes: int = 0
    cycles: int = 0
    sqnr_db: float = math.nan
    is_whole: bool = False  # Nothing is left on the CPU but quantizing and dequantizing.
    layers: Counter[str] = field(default_factory=Counter)


def shuffled(example: Sample, seed: int) -> Sample:
    """The zoo has no data, so a sample is the example's values in another order."""
    generator = torch.Generator().manual_seed(seed)
    draws = (x.flatten()[torch.randperm(x.numel(), generator=generator)].view(x.shape) for x in example)
    return tuple(torch.empty_like(x).copy_(draw) for x, draw in zip(example, draws))


def compile_seconds(module: str, model: Path, target: str, samples: Path, folder: Path) -> float:
    flags = ["-m", model, "-t", target, "-q", "-d", "--calibration_data", samples, "-o", folder / "m.pte", "-i", folder]
    before = os.times()
    command = [sys.executable, "-m", module, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if done.returncode:
        sys.exit(f"{module} fails on {model}:\n{done.stderr[-2000:]}")
    return sum(os.times()[2:4]) - sum(before[2:4])


def measure(figures: Figures, folder: Path, target: str, tests: list[Sample], expected: list[list[Tensor]]) -> None:
    pte = (folder / "m.pte").read_bytes()
    program, needed = read_pte(pte), needs(pte)
    dumps = {path.read_bytes() for path in folder.rglob("*.tosa")}
    compiled = [(tosa, vela.compile_tosa(tosa, Options(TARGETS[target]))) for tosa in dumps]
    for delegate in program.delegates():
        payload = ethos_u_payload.unpack(delegate.payload)
        same = (payload.commands, payload.weights)
        tosa, result = next(pair for pair in compiled if (pair[1].payload.commands, pair[1].payload.weights) == same)
        delegate.graph = deserialize(tosa)
        figures.cycles += result.cycles
        for operation in result.operations:
            figures.layers[f"{operation.kind}#{operation.operator}"] += operation.cycles
    figures.pte_bytes, figures.ram_bytes = len(pte), needed.planned_bytes + needed.scratch_bytes
    figures.is_whole = all(node.op != "call" for node in program.default.graph.nodes)
    executor = Executor(program)
    figures.sqnr_db = min(map(sqnr_db, zip(*expected), zip(*map(executor.run, tests))))


@torch.no_grad()
def compare(model: Path, target: str) -> list[Figures]:
    names, results = runpy.run_path(str(model)), []
    tests = [shuffled(names["ModelInputs"], seed) for seed in TEST_SEEDS]
    expected = [tree_leaves(names["ModelUnderTest"](*sample)) for sample in tests]
    with tempfile.TemporaryDirectory() as scratch:
        samples = Path(scratch, "samples")
        samples.mkdir()
        for seed in CALIBRATION_SEEDS:
            torch.save(shuffled(names["ModelInputs"], seed), samples / f"{seed:02}.pt")
        for name, module in COMPILERS.items():
            results.append(Figures(compile_seconds(module, model.resolve(), target, samples, Path(scratch, name))))
            measure(results[-1], Path(scratch, name), target, tests, expected)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, default=sorted(ZOO.glob("*.py")), help="default: the zoo")
    parser.add_argument("--targets", default="ethos-u55-128,ethos-u85-256")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for model in args.models:
        for target in args.targets.split(","):
            ours, theirs = compare(model, target)
            rows.append((ours, theirs))
            cells = [
                f"{key} {getattr(ours, key):,.0f} x{getattr(ours, key) / getattr(theirs, key):.2f}" for key in RATIOS
            ]
            partly = " (not both wholly on the NPU)" * (not ours.is_whole or not theirs.is_whole)
            print(
                f"{model.stem} {target}: {', '.join(cells)}, {ours.sqnr_db:.1f} dB against {theirs.sqnr_db:.1f}{partly}"
            )
            for name, figures in zip(COMPILERS, rows[-1]):
                costliest = (
                    f"{layer} {cycles / figures.cycles:.0%}" for layer, cycles in figures.layers.most_common(3)
                )
                print(f"    costliest, {name}: {', '.join(costliest)}", flush=True)
    whole = [(ours, theirs) for ours, theirs in rows if ours.is_whole and theirs.is_whole]
    for key in RATIOS:
        if ratios := [getattr(a, key) / getattr(b, key) for a, b in (rows if key == "seconds" else whole)]:
            print(f"{key}: x{statistics.geometric_mean(ratios):.2f} over {len(ratios)}, worst x{max(ratios):.2f}")
    gains = [ours.sqnr_db - theirs.sqnr_db for ours, theirs in rows]
    print(f"SQNR: median {statistics.median(gains):+.1f} dB, worst {min(gains):+.1f} dB")


if __name__ == "__main__":
    main()
