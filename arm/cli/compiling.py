"""Carries out a plan. Both commands import this only once their flags are known to be good."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from arm.api.compile import build, torch_source
from arm.api.result import Result
from arm.base.errors import InputError
from arm.base.files import write_files
from arm.cli.plan import Plan
from arm.cli.process import show_progress
from arm.frontend.arrays import first_line
from arm.frontend.files import model_stem
from arm.frontend.models import load_model
from arm.report.summary import summary


@contextmanager
def compiled(plan: Plan) -> Iterator[Result]:
    """The user's modules can be imported for as long as the context lasts."""
    load_library(plan.so_library)
    show_progress("loading the model")
    with load_model(plan.model_name, plan.model_input, plan.request.images) as model:
        yield build(torch_source({"forward": model}, plan.request), plan.request, show_progress)


def load_library(path: Path | None) -> None:
    if path:
        try:
            torch.ops.load_library(str(path))
        except OSError as error:
            cause = first_line(error.__cause__ or error)
            raise InputError(
                f"{path}: it does not load ({cause}). Build it for PyTorch {torch.__version__}."
            ) from error


def write_outputs(plan: Plan, result: Result) -> None:
    """After a failed check only the reports are written."""
    show_progress("writing")
    files = {}
    if not result.failure:
        result.report["pte"] = str(plan.program)
        files[plan.program] = result.render(plan.program)
        if plan.header:
            files[plan.header] = result.render(plan.header, ".h")
        if plan.etrecord:
            with nullcontext() if plan.needs_etrecord else _or_warn(result, plan.etrecord):
                files[plan.etrecord] = result.render(plan.etrecord)
    if folder := result.options.intermediates:
        files |= _intermediates(folder, plan, result)
    write_files(files | {path: result.render(path) for path in plan.reports})


def _intermediates(folder: Path, plan: Plan, result: Result) -> dict[Path, bytes | str]:
    """Upstream's, by the same names. The compiler writes its own."""
    files: dict[Path, bytes | str] = {folder / "delegation_info.txt": summary(result.report, listed=None) + "\n"}
    exported = folder / f"{model_stem(plan.model_name)}_exported_program.pt2"
    with _or_warn(result, exported):
        files[exported] = _saved(torch.export.save, result.exported)
    if plan.program.suffix.lower() == ".bpte":
        inputs, outputs = vars(result.example_call("forward")).values()
        files[folder / "input_0.pt"] = _saved(torch.save, tuple(inputs))
        files[folder / "output_ref_0.pt"] = _saved(torch.save, outputs[0] if len(outputs) == 1 else tuple(outputs))
    return files


def _saved(save: Callable[[Any, io.BytesIO], None], value: Any) -> bytes:
    save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@contextmanager
def _or_warn(result: Result, path: Path) -> Iterator[None]:
    """For a file that was not asked for by name, and that some models cannot have."""
    try:
        yield
    except Exception as error:
        result.report["warnings"].append(f"{path} is not written: {first_line(error)}")
