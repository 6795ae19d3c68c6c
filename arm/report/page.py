"""The report as a file. The HTML one has no scripts, and loads nothing."""

import json
import linecache
from itertools import groupby
from pathlib import Path

from arm.ir.graph import without_folders
from arm.report.advice import falls
from arm.report.schema import Report
from arm.report.summary import counted, size_text, summary_rows, tensor_text, total_ram_bytes

_SHOWN_COLUMNS = 80


def render_report(report: Report, path: Path) -> str:
    return json.dumps(report, indent=2, allow_nan=False) + "\n" if path.suffix.lower() == ".json" else _page(report)


def _page(report: Report) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "size": size_text,
        "counted": counted,
        "tensor": tensor_text,
        "number": "{:,}".format,
        "decibels": "{:.1f} dB".format,
        "code": _source_text,
        "basename": lambda path: Path(path).name,
        "place": without_folders,
    }
    layers = report["layers"] or []
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        r=report,
        ram=total_ram_bytes(report),
        rows=dict(summary_rows(report)),
        layers=layers,
        stretches=[(place, len(list(run))) for place, run in groupby(layer["runs_on"] for layer in layers)],
        falls=falls(report),
    )


def _source_text(source: str) -> str:
    file, _, line = source.rpartition(":")
    if not file.lower().endswith(".py") or not line.isdecimal():
        return ""
    linecache.checkcache(file)
    text = linecache.getline(file, int(line)).strip()
    return text if len(text) <= _SHOWN_COLUMNS else f"{text[: _SHOWN_COLUMNS - 3]}..."
