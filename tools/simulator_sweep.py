"""Compares the command streams of whole models with their TOSA graphs, and times both.

Each delegate gets the inputs that it has in a run on the model's example. Exits with 1 if any byte differs.
"""

import argparse
import itertools
import os
import runpy
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import arm
from arm.base.errors import ArmError
from arm.engines import reference
from arm.formats.tosa_file import serialize
from arm.ir.graph import Graph, Value
from arm.ir.interpreter import Executor, evaluate, run_tosa
from arm.ir.program import Delegate
from arm.simulator.run import run_payload

MODELS = Path(__file__).parent.parent / "tests/models"
Oracle = Callable[[Graph, Sequence[torch.Tensor]], list[torch.Tensor]]
Answers = dict[tuple[bytes, tuple[bytes, ...]], tuple[list[torch.Tensor], float]]
ORACLES: dict[str, Oracle] = {"reference": reference.run, "builtin": run_tosa}


@dataclass
class Comparison:
    delegates: int = 0
    different: int = 0  # Output elements.
    simulator_seconds: float = 0.0
    oracle_seconds: float = 0.0


def compare(model: Path, target: str, oracle: Oracle, known: Answers | None = None, **options: Any) -> Comparison:
    """`known` keeps the oracle's answers, as several targets often get the same graph."""
    names, found, known = runpy.run_path(str(model)), Comparison(), {} if known is None else known
    with warnings.catch_warnings(action="ignore"):
        result = arm.compile(names["ModelUnderTest"], names["ModelInputs"], target, verify=False, **options)

    def run_both(delegate: Delegate, inputs: list[torch.Tensor], _outputs: Sequence[Value]) -> list[torch.Tensor]:
        assert delegate.graph is not None
        graph, memory = delegate.graph, tuple(tensor.numpy().tobytes() for tensor in inputs)
        if (key := (serialize(graph), memory)) not in known:
            known[key] = _timed(lambda: oracle(graph, inputs))
        expected, oracle_seconds = known[key]
        outputs, seconds = _timed(lambda: run_payload(delegate.payload, memory, delegate.fast_scratch_bytes))
        for data, tensor in zip(outputs, expected, strict=True):
            found.different += int((torch.frombuffer(bytearray(data), dtype=tensor.dtype) != tensor.flatten()).sum())
        found.delegates += 1
        found.simulator_seconds += seconds
        found.oracle_seconds += oracle_seconds
        return expected

    Executor(result.job.program, partial(evaluate, run_delegate=run_both)).run(
        result.encode("forward", names["ModelInputs"])
    )
    return found


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """In CPU seconds, with those of children: the reference model runs in one."""
    start = sum(os.times()[:4])
    return function(), sum(os.times()[:4]) - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names in tests/models (default: all)")
    parser.add_argument("--targets", nargs="+", default=["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"])
    parser.add_argument("--against", choices=ORACLES, default="reference")
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    paths = {path.stem: path for path in sorted(MODELS.glob("*/*.py"))}
    if unknown := sorted(set(args.models) - set(paths)):
        parser.error(f"no such model: {', '.join(unknown)}")

    print("model", "target", "direct_drive", "delegates", "different", "simulator_s", f"{args.against}_s", sep="\t")
    runs = failures = 0
    for name in args.models or paths:
        known: Answers = {}
        for target, direct in itertools.product(args.targets, (False, True)):
            runs += 1
            try:
                options = {"direct_drive": direct, "precision": args.precision}
                found = compare(paths[name], target, ORACLES[args.against], known, **options)
            except ArmError as error:
                failures += 1
                print(name, target, direct, f"FAILED: {error}", sep="\t", flush=True)
                continue
            failures += bool(found.different or not found.delegates)
            seconds = f"{found.simulator_seconds:.2f}", f"{found.oracle_seconds:.2f}"
            print(name, target, direct, found.delegates, found.different, *seconds, sep="\t", flush=True)
    print(f"{runs - failures} of {runs} are equal.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
