"""Counts the instructions of one inference on QEMU, with int8 inputs and outputs, and compares them with CMSIS-NN's.

Exits with 1 if a model's outputs are not those of the TOSA reference model, bit for bit.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from arm.api.compile import build
from arm.api.request import Request, resolve_options
from arm.api.session import Session
from arm.api.sources import opened
from arm.engines.qemu import Board

ZOO = Path(__file__).parent.parent / "tests/models/zoo"
# Recorded on the same boards: the kernels alone of CMSIS-NN 7.0.0 (43 commits later) at -Ofast.
CMSIS_NN = {
    "cortex-m55": {"autoencoder": 152_952, "ds_cnn": 1_778_170, "mobilenet_v1_025": 6_422_043, "resnet8": 4_802_270},
    "cortex-m4": {"autoencoder": 580_526, "ds_cnn": 7_412_859, "mobilenet_v1_025": 23_423_124, "resnet8": 28_609_227},
}


@dataclass(frozen=True)
class Measurement:
    instructions: int
    layers: list[tuple[str, int]]
    ram_bytes: int
    flash_bytes: int
    is_exact: bool


def measure(name: str, core: str) -> Measurement:
    request = Request(resolve_options(core, io="int8"), verify=False)
    with opened(ZOO / f"{name}.py", None, request) as source:
        result = build(source, request)
    inputs, board = result.example_call("forward").inputs, Board(result.job)
    outputs, expected = board.run(inputs, "forward"), Session(result, "reference").run(*inputs)
    is_exact = all(torch.equal(*pair) for pair in zip(outputs, expected, strict=True))
    sizes = result.report["ram_bytes"], result.report["flash_bytes"]
    return Measurement(board.instructions, board.profile(inputs, "forward"), *sizes, is_exact)


def main(argv: Sequence[str] | None = None) -> int:
    zoo = sorted(path.stem for path in ZOO.glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*zoo, "all"], default=[*CMSIS_NN["cortex-m55"]])
    parser.add_argument("--cores", nargs="+", default=[*CMSIS_NN])
    parser.add_argument("--layers", action="store_true", help="also list each layer")
    arguments = parser.parse_args(argv)
    print(f"{'core':<15}{'model':<20}{'instructions':>14}{'to CMSIS-NN':>13}{'RAM':>11}{'flash':>11}")
    status = 0
    for core in arguments.cores:
        ratios = []
        for name in zoo if "all" in arguments.models else arguments.models:
            found, ratio = measure(name, core), ""
            if peer := CMSIS_NN.get(core, {}).get(name):
                ratios.append(found.instructions / peer)
                ratio = f"x{ratios[-1]:.2f}"
            figures = f"{found.instructions:>14,}{ratio:>13}{found.ram_bytes:>11,}{found.flash_bytes:>11,}"
            print(f"{core:<15}{name:<20}{figures}{'' if found.is_exact else '  WRONG'}", flush=True)
            status |= not found.is_exact
            for layer, instructions in found.layers if arguments.layers else ():
                print(f"{'':<17}{layer:<18}{instructions:>14,}")
        if ratios:
            print(f"{core:<15}{'geometric mean':<34}{f'x{statistics.geometric_mean(ratios):.2f}':>13}")
    return status


if __name__ == "__main__":
    sys.exit(main())
