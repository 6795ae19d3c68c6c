"""The few lines that a command prints."""

from collections import Counter

from arm.report.facts import NOT_DELEGATED, Report

_LISTED_OPERATORS = 8
_PLACES = {"ethos-u": "the NPU", "cortex-m": "the Cortex-M delegate", "vgf": "VGF", "TOSA": "TOSA"}


def summary(report: Report, listed: int | None = _LISTED_OPERATORS) -> str:
    return "\n".join(f"{label:<13}{text}" for label, text in summary_rows(report, listed))


def summary_rows(report: Report, listed: int | None = None) -> list[tuple[str, str]]:
    target = report["target"] or ""
    rows = [("File", report["pte"]), ("Target", target), ("Operators", _operators(report)), *_cpu_rows(report, listed)]
    if target.startswith("cortex-m") and report["delegates"]:
        rows.append(("Runtime", "needs arm-aot's runtime, or its adapter for the stock one"))
    for side in ("input", "output"):
        for i, tensor in enumerate(report[f"{side}s"]):
            if tensor["scale"] is not None or tensor["dim_order"] != sorted(tensor["dim_order"]):
                rows.append((f"{side.title()} {i}", tensor_text(tensor)))
    rows += [
        ("Engine", report["engine"]),
        ("Accuracy", _accuracy(report)),
        ("Top-1", _top1(report)),
        ("Cycles", report["cycles"] and f"{report['cycles']:,} on the NPU, by Vela's estimate"),
        ("Instructions", report["instructions"] and f"{report['instructions']:,} in one inference"),
        ("RAM", size_text(report["ram_bytes"])),
        ("Flash", size_text(report["flash_bytes"])),
        ("Firmware", report["firmware"]),
    ]
    return [(label, text) for label, text in rows if text]


def size_text(size: int) -> str:
    if size < 1024:
        return f"{size} bytes"
    return f"{size / 1024:.1f} KiB" if size < 1 << 20 else f"{size / (1 << 20):.2f} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def tensor_text(tensor: Report) -> str:
    text = f"{tensor['dtype']}{tensor['shape']}"
    if tensor["dim_order"] != sorted(tensor["dim_order"]):
        text += f", dim order {tensor['dim_order']}"
    if tensor["scale"] is not None:
        text += f", scale {tensor['scale']:.9g}, zero point {tensor['zero_point']}"
    return text


def _operators(report: Report) -> str:
    on_cpu, parts = f"{len(report['cpu_ops']):,} on the CPU", counted(report["delegates"], "delegate")
    if not report["delegates"]:
        return on_cpu
    if report["delegated_ops"] is None:
        return f"{parts}, {on_cpu}"
    place = next(place for prefix, place in _PLACES.items() if report["target"].startswith(prefix))
    return f"{report['delegated_ops']:,} on {place} in {parts}, {on_cpu}"


def _cpu_rows(report: Report, listed: int | None) -> list[tuple[str, str]]:
    kinds = Counter((op["op"], op["source"], op["reason"]) for op in report["cpu_ops"])
    lines = [
        f"  {op}{f' x{count}' * (count > 1)}{f' at {source}' * bool(source)}: {reason}"
        for (op, source, reason), count in kinds.items()
        if reason != NOT_DELEGATED
    ]
    if listed and len(lines) > listed:
        lines[listed - 1 :] = [f"  and {len(lines) - listed + 1} more; see --report"]
    return [("", line) for line in lines]


def _accuracy(report: Report) -> str:
    if report["sqnr_db"] is None:
        return "not checked"
    figure = f"{report['sqnr_db']:.1f} dB SQNR"
    if report["checked_on"] == "bundled":
        return f"{figure} against the bundled outputs"
    samples = counted(report["checked_samples"], f"{report['checked_on']} sample")
    if report["checked_on"] == "example":
        samples = "the example input" + ", which is also the calibration sample" * (report["calibration_samples"] == 0)
    return f"{figure} against the float model, on {samples}"


def _top1(report: Report) -> str | None:
    if report["top1_agreement"] is None:
        return None
    agreement = f"{report['top1_agreement']:.1%} agreement"
    if report["top1_accuracy"] is None:
        return f"{agreement} with the float model"
    return (
        f"float {report['float_top1_accuracy']:.1%}, {report['precision']} {report['top1_accuracy']:.1%}; {agreement}"
    )
