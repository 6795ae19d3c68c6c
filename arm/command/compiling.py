"""Carries out a plan. Both commands import this only once their flags are known to be good."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from arm.api import Result, build
from arm.command.plan import Plan
from arm.command.process import show_progress
from arm.errors import InputError
from arm.files import write_files
from arm.formats import render
from arm.frontend.arrays import first_line
from arm.frontend.models import load_model


@contextmanager
def compiled(plan: Plan) -> Iterator[Result]:
    """The user's modules can be imported for as long as the context lasts."""
    load_library(plan.so_library)
    show_progress("loading the model")
    with load_model(plan.model_name, plan.model_input, plan.request.images) as model:
        yield build(model, plan.request, show_progress)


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
        files[plan.program] = render(result, plan.program)
        if plan.header:
            files[plan.header] = render(result, plan.header, ".h")
        if plan.etrecord:
            files[plan.etrecord] = render(result, plan.etrecord)
    write_files(files | {path: render(result, path) for path in plan.reports})
