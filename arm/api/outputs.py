"""The files that can be made from a compiled model. Each writer is imported only when it is wanted."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from arm.base.errors import InputError
from arm.base.installed import needing
from arm.engines.host import encode_inputs, graph_executor
from arm.ir import builtin
from arm.report.facts import Report

if TYPE_CHECKING:
    from arm.api.compile import Result


def render(result: Result, path: Path, suffix: str | None = None) -> bytes | str:
    """The contents for `path`, by its ending unless `suffix` is given."""
    match suffix or path.suffix.lower():
        case ".pte":
            return result.pte
        case ".bpte":
            from arm.formats.bundle import Case, write_bundle

            return write_bundle(result.pte, [Case(*example_call(result))])
        case ".h":
            from arm.formats.header import write_header

            return write_header(result.pte, path.stem)
        case ".bin":
            with needing("An ETRecord", "executorch==1.5.1"):
                from arm.api.etrecord import write_etrecord  # optional

            return write_etrecord(result.exported, result.compiled.program)
        case ".json" | ".html":
            result.explain()
            return render_report(result.report, path)
    raise InputError(f"{path}: the name must end in .pte, .bpte, .h, .bin, .json or .html.")


def example_call(result: Result) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The example inputs and the program's outputs for them, in its own types."""
    inputs = encode_inputs(result.program, result.model.signature.examples)
    return inputs, graph_executor(result.program, builtin.run).run(inputs)


def render_report(report: Report, path: Path) -> str:
    if path.suffix.lower() == ".json":
        return json.dumps(report, indent=2, allow_nan=False) + "\n"
    from arm.report.page import page

    return page(report)
