"""Runs a program on an engine and compares what comes out. Each function gives a report, and a failure or None."""

import argparse
import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from arm.api.outputs import render_report
from arm.base.errors import InputError
from arm.base.files import write_files
from arm.base.target import TARGETS
from arm.cli.compiling import compiled, load_library, write_outputs
from arm.cli.plan import Plan, image_format
from arm.cli.process import show_progress
from arm.engines.host import decode_outputs, delegates, encode_inputs
from arm.engines.job import Job, Run
from arm.engines.table import run_job
from arm.formats.bundle import is_bundle, read_bundle
from arm.formats.needs import needs
from arm.formats.pte_reader import read_pte
from arm.formats.tensors import inputs_of
from arm.frontend.names import IMAGE_SUFFIXES
from arm.frontend.samples import only_sample, read_file
from arm.frontend.signature import Sample, Signature
from arm.ir.program import Program
from arm.report.accuracy import EXACT_DB, Accuracy
from arm.report.facts import Report, program_facts

BUNDLE_MIN_SQNR_DB = 25.0  # A bundle holds the compiled program's own outputs, so only rounding may differ.


def run_model(plan: Plan, args: argparse.Namespace) -> tuple[Report, str | None]:
    with compiled(plan) as result:
        write_outputs(plan, result)
        if result.failure:
            return result.report, result.failure
        on_test_data = plan.request.test_data is not None and not plan.model_input
        samples = list(result.samples.labelled()) if on_test_data else [Sample(result.model.signature.examples)]
        calls = [encode_inputs(result.program, sample.inputs) for sample in samples]
        job = Job(result.pte, result.program, calls, result.options.target)
        run = _run(job, plan.program, args, result.report)
        failure = None
        if plan.request.verify:
            earlier = result.shortfall()
            result.compare("test" if on_test_data else "example", zip(samples, run.outputs, strict=True))
            failure = result.shortfall() or earlier
        _write(args, run, result.report)
        return result.report, failure


def run_file(args: argparse.Namespace) -> tuple[Report, str | None]:
    load_library(args.so_library)
    data, cases = args.program.read_bytes(), []
    with _naming(args.program):
        if is_bundle(data):
            bundle = read_bundle(data)
            data, cases = bundle.pte, [] if args.model_input else bundle.cases
        program = read_pte(data)
        report = program_facts(program, data)
    recorded = (delegate.compile_specs.get("target", b"").decode(errors="replace") for delegate in delegates(program))
    target = args.target or next((name for name in recorded if name in TARGETS), needs(data).core)
    report |= {"pte": str(args.program), "target": target}
    if args.min_sqnr is not None and not cases:
        raise InputError(f"{args.program}: --min_sqnr needs expected outputs. Give a .bpte without --model_input.")
    calls = [list(case.inputs) for case in cases] or [_given_input(program, args, report)]
    run = _run(Job(data, program, calls, TARGETS.get(target or "")), args.program, args, report)
    failure = None
    if cases:
        accuracy = Accuracy("bundled")
        for case, outputs in zip(cases, run.outputs, strict=True):
            accuracy.add(decode_outputs(program, case.outputs), decode_outputs(program, outputs), None)
        report |= accuracy.facts()
        is_exact = (target or "").startswith("ethos-u") and not report["cpu_ops"]  # All of it is integer arithmetic.
        floor = (EXACT_DB if is_exact else BUNDLE_MIN_SQNR_DB) if args.min_sqnr is None else args.min_sqnr
        if accuracy.sqnr_db < floor:
            failure = f"The outputs differ from the bundled ones: {accuracy.sqnr_db:.1f} dB is below {floor:g} dB."
    _write(args, run, report)
    return report, failure


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _given_input(program: Program, args: argparse.Namespace, report: Report) -> list[torch.Tensor]:
    """An input that the program takes quantized may be given as those integers, or as real values."""
    values = inputs_of(program)
    names = tuple(f"input_{i}" for i in range(len(values)))
    stored = tuple(torch.ones(value.shape, dtype=value.dtype) for value in values)
    real = tuple(tensor.float() if value.quant else tensor for tensor, value in zip(stored, values))
    if not args.model_input:
        report["warnings"] += ["There is no --model_input, so every input is filled with ones."] * bool(values)
        return encode_inputs(program, real)

    def read(examples: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
        samples = read_file(Path(args.model_input), Signature(names, examples), image_format(args))
        return encode_inputs(program, only_sample(samples, args.model_input))

    if not args.model_input.lower().endswith(IMAGE_SUFFIXES):
        with suppress(InputError):
            return read(stored)
    return read(real)


def _run(job: Job, program: Path, args: argparse.Namespace, report: Report) -> Run:
    firmware = args.firmware or program.with_suffix(".elf")
    if not args.firmware and not os.access(firmware.parent, os.W_OK):
        firmware = Path(tempfile.mkdtemp(prefix="arm-run-"), firmware.name)
    show_progress("running")
    engine, run = run_job(replace(job, firmware=firmware), args.engine)
    report |= {
        "engine": engine,
        "instructions": run.instructions,
        "firmware": run.firmware and str(run.firmware),
        "steps": [{"name": name, "instructions": count} for name, count in run.layers] or None,
    }
    return run


def _write(args: argparse.Namespace, run: Run, report: Report) -> None:
    files: dict[Path, bytes | str] = {path: render_report(report, path) for path in args.report}
    if args.outputs:
        arrays = (t.float() if t.dtype == torch.bfloat16 else t for t in run.outputs[0])  # NumPy has no bfloat16.
        archive = io.BytesIO()
        np.savez(archive, **{f"output_{i}": tensor.contiguous().numpy() for i, tensor in enumerate(arrays)})
        files[args.outputs] = archive.getvalue()
    write_files(files)
