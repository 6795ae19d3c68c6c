"""The changes that would help a compiled model most."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from arm.base.target import TARGETS
from arm.ir.program import NOT_DELEGATED
from arm.report.schema import Advice, LayerFacts, Named, Report
from arm.report.summary import counted, size_text, total_ram_bytes

_BEST_INT8_DB = 48.0
_UNEXPLAINED_DB = 12.0
_AMPLE_DB = 30.0  # Above it, more precision seldom changes an answer.


class Change(NamedTuple):
    weight: float  # The share of the cycles, RAM or accuracy at stake. Above 1 for what spoils the whole result.
    title: str
    detail: str
    layer: Named | None = None


def advice(report: Report) -> list[Advice]:
    changes = [*_placement(report), *_accuracy(report), *_cycles(report), *_memory(report)]
    chosen: list[Advice] = []
    for _, title, detail, layer in sorted(changes, key=lambda change: -change.weight)[:3]:
        index, source = (layer["index"], layer["source"]) if layer else (None, None)
        chosen.append({"title": title, "detail": detail, "index": index, "source": source})
    return chosen


def falls(report: Report) -> list[tuple[LayerFacts, float, float]]:
    """Each layer that brings the SQNR to a new low, with the low before and after it. The largest fall is first."""
    found, lowest = [], _BEST_INT8_DB
    for layer in report["layers"] or ():
        if layer["sqnr_db"] is not None and layer["sqnr_db"] < lowest:
            found.append((layer, lowest, layer["sqnr_db"]))
            lowest = layer["sqnr_db"]
    # By the noise that it adds: the first layer always falls far in decibels, and seldom matters.
    return sorted(found, key=lambda fall: 10 ** (-fall[1] / 10) - 10 ** (-max(fall[2], 0) / 10))


def _place_of(layer: Named) -> str:
    """How a sentence names a layer."""
    details = ", ".join(filter(None, (layer["module"] and layer["op"], layer["source"])))
    return f"{_name_of(layer)} ({details})" if details else layer["op"]


def _name_of(layer: Named) -> str:
    name = layer["module"] or layer["op"]
    return f"layer {name}" if name[0].isdecimal() else name


def accuracy_fix(report: Report, name: Callable[[Named], str] = _place_of) -> str:
    """Names the layer that loses most, and what to try."""
    if not (found := falls(report)):
        return ""
    if min(after for _, _, after in found) > (report["sqnr_db"] or 0) + _UNEXPLAINED_DB:
        return "On the first samples no layer loses that much. Unless later ones are outliers, please report a bug."
    layer, before, after = found[0]
    text = f"Most is lost at {name(layer)}, which takes it from {before:.1f} to {after:.1f} dB."
    if layer["precision"] in ("int8", "a8w4"):
        flag = f"--module_precision {layer['module']}=a16w8" if layer["module"] else "--precision a16w8"
        text += f" Check that the calibration data is like the real inputs, or try {flag}."
    return text


def _placement(report: Report) -> Iterator[Change]:
    on_cpu = [layer for layer in report["layers"] or () if layer["runs_on"] == "cpu"]
    if on_cpu and all(layer["reason"] == NOT_DELEGATED for layer in on_cpu):
        yield Change(5, "Delegate the model", "Every operator runs on the CPU. Give --quantize and --delegate.")
    elif on_cpu and report["precision"] == "float" and not TARGETS[report["target"] or ""].floats:
        yield Change(5, "Quantize the model", f"{report['target']} speeds up integers only. Add --quantize.")
    else:
        for (op, reason), count in Counter((layer["op"], layer["reason"]) for layer in on_cpu).items():
            first = next(layer for layer in on_cpu if (layer["op"], layer["reason"]) == (op, reason))
            detail = f"{counted(count, 'call')} of it cannot be delegated: {reason}. One can outlast all the rest."
            yield Change(2 + count / len(on_cpu), f"Move {op} off the CPU", detail, first)


def _accuracy(report: Report) -> Iterator[Change]:
    sqnr, found = report["sqnr_db"], falls(report)
    if report["calibration_samples"] in (0, 1):
        detail = "The ranges come from one example, and other inputs will be clipped. Give --calibration_data."
        yield Change(1.5, "Calibrate on real data", detail)
    if sqnr is not None and sqnr < _AMPLE_DB and found:
        weight = 4 if sqnr < 15 else (_AMPLE_DB - sqnr) / 15
        yield Change(weight, f"Raise the SQNR from {sqnr:.1f} dB", accuracy_fix(report, _name_of), found[0][0])
    if report["checked_on"] != "test":
        detail = "Nothing shows yet how it does on inputs that it has not seen. Give --test_data, with labels."
        yield Change(0.05, "Check on held-out data", detail)


def _cycles(report: Report) -> Iterator[Change]:
    costs = [(layer["cycles"], layer) for layer in report["layers"] or () if layer["cycles"]]
    for rank, (cycles, layer) in enumerate(sorted(costs, key=lambda cost: -cost[0])[:3]):
        share = cycles / sum(each for each, _ in costs)
        fix = "Give it fewer channels, or a smaller input."
        if any(word in layer["op"] for word in ("permute", "cat", "slice", "pad", "added by")):
            fix = "It only moves data: keep one layout in the model, and split and join less."
        elif "linear" in layer["op"] and layer["module"]:
            fix = f"Give it fewer features, or halve its weights with --module_precision {layer['module']}=a8w4."
        detail = f"It takes {cycles:,} cycles, {share:.0%} of the NPU's time. {fix}"
        yield Change(share / (1 + rank), f"Make {_name_of(layer)} cheaper", detail, layer)


def _memory(report: Report) -> Iterator[Change]:
    ram, memory = max(total_ram_bytes(report), 1), report["memory"]
    if weights := report["weights_in_ram_bytes"]:
        detail = (
            f"The memory mode puts {size_text(weights)} of weights and commands in SRAM. With a --memory_mode such as "
            "Shared_Sram they stay in flash or DRAM, and the NPU takes more cycles to fetch them."
        )
        yield Change(weights / ram / 2, "Keep the weights out of SRAM", detail)
    floats = [4 * math.prod(t["shape"]) for t in (*report["inputs"], *report["outputs"]) if t["dtype"] == "float32"]
    if floats and report["precision"] != "float":
        io, part = ("int16", "half") if report["precision"] == "a16w8" else ("int8", "a quarter")
        cost = f"The float inputs and outputs take {size_text(sum(floats))} of RAM, and the CPU converts each element."
        detail = f"{cost} With --io {io} they take {part} of that, and are not converted."
        yield Change(min(sum(floats) / ram, 1), "Pass integers in and out", detail)
    if memory and report["scratch_bytes"]:
        sizes, peak = sorted(step["bytes"] for step in memory["timeline"]), memory["timeline"][memory["peak"]]
        usual = sizes[len(sizes) // 2]
        detail = (
            f"{size_text(peak['bytes'])} is in use at {_name_of(peak)}, where half of the steps need "
            f"{size_text(usual)} or less. Shrink its tensors, or trade cycles for RAM with --sram_limit."
        )
        yield Change((peak["bytes"] - usual) / ram / 2, "Lower the peak in RAM", detail, peak)
