"""The program of arm_model_test: compares the compiler's report with limits."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Report = dict[str, Any]

# Each limit's key in the report, and why that may be missing.
_KEYS = {
    "max_cpu_ops": ("cpu_ops", ""),
    "max_cycles": ("cycles", "only a model that runs on an Ethos-U has an estimate"),
    "max_flash_bytes": ("flash_bytes", ""),
    "max_ram_bytes": ("ram_bytes", ""),
    "min_sqnr": ("sqnr_db", "the model was compiled with --no_verify"),
    "min_top1_accuracy": ("top1_accuracy", "it needs a classifier and test_data with labels"),
    "min_top1_agreement": ("top1_agreement", "it needs a classifier and test_data"),
}
_WEIGHTS = "weights_in_ram_bytes"
_LISTED = 5


def check(report: Report, limit: str, bound: float) -> tuple[bool, str]:
    key, why_missing = _KEYS[limit]
    if report[key] is None:
        return False, f"FAIL {limit}: {key} was not measured, as {why_missing}."
    value = len(report[key]) if key == "cpu_ops" else report[key]
    name = key
    if key == "ram_bytes" and report[_WEIGHTS]:
        name, value = f"{key} + {_WEIGHTS}", value + report[_WEIGHTS]
    excess = value - bound if limit.startswith("max") else bound - value
    if excess <= 0:
        return True, f"ok   {name} is {_number(value)} ({limit} = {_number(bound)})"
    share = f" ({excess / bound:.1%})" if bound and limit.startswith("max") else ""
    side = "over" if limit.startswith("max") else "under"
    lines = [f"FAIL {name} is {_number(value)}: {_number(excess)}{share} {side} {limit} = {_number(bound)}"]
    costs = sorted(_costs(report, key), key=lambda row: -row[0])[:_LISTED]
    return False, "\n".join(lines + [f"       {text}" for _, text in costs])


def _costs(report: Report, key: str) -> Iterator[tuple[float, str]]:
    """What adds to a figure, each with a weight to sort by."""
    if key == "cpu_ops":
        yield from ((0, f"{op['op']} at {op['source']}: {op['reason']}") for op in report[key])
    elif key == "cycles":
        yield from ((row[key], f"{row[key]:,} cycles in {_place(row)}") for row in report["layers"] if row[key])
    elif key == "ram_bytes":
        if weights := report[_WEIGHTS]:
            yield weights, f"{weights:,} bytes of weights and commands, which the memory mode puts in SRAM"
        for row in report["memory"]["peak_tensors"] if report["memory"] else ():
            yield row["bytes"], f"{row['bytes']:,} bytes at the peak: {row['dtype']}{row['shape']} from {_place(row)}"
    elif key == "flash_bytes":
        rows = [row for row in report["layers"] if row["weight_bytes"]]
        yield from ((row["weight_bytes"], f"{row['weight_bytes']:,} bytes of weights in {_place(row)}") for row in rows)
    else:
        rows = [row for row in report["layers"] if row["sqnr_db"] is not None]
        noise = [10 ** (-row["sqnr_db"] / 10) for row in rows]
        for row, before, after in zip(rows, [0, *noise], noise):
            if after > before:
                yield after - before, f"the SQNR falls to {row['sqnr_db']:.1f} dB in {_place(row)}"


def _place(row: Report) -> str:
    return " ".join(filter(None, (row["module"], row["op"], row["source"] and f"at {row['source']}")))


def _number(value: float) -> str:
    return f"{value:,.3f}".rstrip("0").rstrip(".")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the report, the .pte that it is of, and the model's own")
    for limit in _KEYS:
        parser.add_argument(f"--{limit}", type=float)
    arguments = vars(parser.parse_args(argv))
    files = arguments.pop("files")
    report = json.loads(next(file for file in files if file.suffix == ".json").read_text())
    results = [check(report, limit, bound) for limit, bound in arguments.items() if bound is not None]
    if len({file.read_bytes() for file in files if file.suffix == ".pte"}) > 1:
        results.append((False, "FAIL two compiles gave different programs. Does the model seed its random numbers?"))
    print("\n".join(text for _, text in results))
    return int(not all(passed for passed, _ in results))


if __name__ == "__main__":
    sys.exit(main())
