"""Runs a program on an engine and compares what comes out. Each function gives a report, and a failure or None."""

import argparse
import io
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from arm.api.session import method_name, read_job, signature_of
from arm.base.errors import InputError
from arm.base.files import write_files
from arm.base.target import TARGETS
from arm.cli.compiling import compiled, load_library, write_outputs
from arm.cli.plan import Plan, image_format
from arm.cli.process import show_progress
from arm.engines.job import Job
from arm.engines.qemu import Board
from arm.engines.table import ENGINES, choose
from arm.formats.needs import ETHOS_U, needs
from arm.frontend.files import IMAGE_SUFFIXES
from arm.frontend.samples import only_sample, read_file
from arm.frontend.signature import Sample
from arm.ir.memory import decoded, encoded
from arm.ir.program import Method
from arm.ir.sqnr import EXACT_DB
from arm.report.accuracy import Accuracy
from arm.report.facts import program_facts
from arm.report.page import render_report
from arm.report.schema import Report

BUNDLE_MIN_SQNR_DB = 25.0  # A bundle holds the compiled program's own outputs, so only rounding may differ.


def run_model(plan: Plan, args: argparse.Namespace) -> tuple[Report, str | None]:
    with compiled(plan) as result:
        method = method_name(result.job.program, args.method)
        write_outputs(plan, result)
        if result.failure:
            return result.report, result.failure
        on_test_data = plan.request.test_data is not None and not plan.model_input
        samples = (
            list(result.samples[method].labelled())
            if on_test_data
            else [Sample(result.source.signatures[method].examples)]
        )
        calls = [result.encode(method, sample.inputs) for sample in samples]
        outputs = _run(result.job, method, calls, plan.program, args, result.report)
        failure = None
        if plan.request.verify:
            compared = ((method, *pair) for pair in zip(samples, outputs, strict=True))
            failure = result.compare("test" if on_test_data else "example", compared) or result.shortfall
        _write(args, outputs[0], result.report)
        return result.report, failure


def run_file(args: argparse.Namespace) -> tuple[Report, str | None]:
    load_library(args.so_library)
    job, bundle = read_job(args.program)
    name, report, delegates = (
        method_name(job.program, args.method),
        program_facts(job.program, job.pte),
        job.program.delegates(),
    )
    method, cases = job.program.methods[name], bundle.suites.get(name, []) if bundle and not args.model_input else []
    recorded = (delegate.compile_specs.get("target", b"").decode(errors="replace") for delegate in delegates)
    target = args.target or next((each for each in recorded if each in TARGETS), needs(job.pte).core)
    report.update({"pte": str(args.program), "target": target})
    if args.min_sqnr is not None and not cases:
        raise InputError(f"{args.program}: --min_sqnr needs expected outputs. Give a .bpte without --model_input.")
    calls = [case.inputs for case in cases] or [_given_input(method, args, report)]
    outputs, failure = (
        _run(replace(job, target=TARGETS.get(target or "")), name, calls, args.program, args, report),
        None,
    )
    if cases:
        accuracy = Accuracy("bundled")
        for case, actual in zip(cases, outputs, strict=True):
            accuracy.add(name, *(list(map(decoded, side, method.outputs)) for side in (case.outputs, actual)))
        accuracy.record(report)
        is_exact = any(each.backend == ETHOS_U for each in delegates) and not report["methods"][name]["cpu_ops"]
        floor = (EXACT_DB if is_exact else BUNDLE_MIN_SQNR_DB) if args.min_sqnr is None else args.min_sqnr
        if accuracy.sqnr_db < floor:
            failure = f"The outputs differ from the bundled ones: {accuracy.sqnr_db:.1f} dB is below {floor:g} dB."
    _write(args, outputs[0], report)
    return report, failure


def _given_input(method: Method, args: argparse.Namespace, report: Report) -> list[Tensor]:
    """An input that the program takes quantized may be given as those integers, or as floats."""

    def read(is_raw: bool) -> list[Tensor]:
        samples = read_file(Path(args.model_input), signature_of(method, is_raw), image_format(args))
        return list(map(encoded, only_sample(samples, args.model_input), method.inputs))

    if not args.model_input:
        report["warnings"] += ["There is no --model_input, so every input is filled with ones."] * bool(method.inputs)
        return list(map(encoded, signature_of(method, is_raw=False).examples, method.inputs))
    if not args.model_input.lower().endswith(IMAGE_SUFFIXES):
        with suppress(InputError):
            return read(is_raw=True)
    return read(is_raw=False)


def _run(
    job: Job, method: str, calls: Sequence[Sequence[Tensor]], program: Path, args: argparse.Namespace, report: Report
) -> list[list[Tensor]]:
    firmware = args.firmware or program.with_suffix(".elf")
    if not args.firmware and not os.access(firmware.parent, os.W_OK):
        firmware = Path(tempfile.mkdtemp(prefix="arm-run-"), firmware.name)
    show_progress("running")
    report["engine"] = engine = choose(job, [args.engine] if args.engine else list(ENGINES))
    machine = ENGINES[engine].start(replace(job, firmware=firmware))
    outputs = [machine.run(inputs, method) for inputs in calls]
    if isinstance(machine, Board):
        report["steps"] = [{"name": name, "instructions": count} for name, count in machine.profile(calls[0], method)]
        report["instructions"], report["firmware"] = machine.instructions, str(firmware)
    return outputs


def _write(args: argparse.Namespace, outputs: list[Tensor], report: Report) -> None:
    files: dict[Path, bytes | str] = {path: render_report(report, path) for path in args.report}
    if args.outputs:
        arrays = (t.float() if t.dtype == torch.bfloat16 else t for t in outputs)  # NumPy has no bfloat16.
        archive = io.BytesIO()
        np.savez(archive, **{f"output_{i}": tensor.contiguous().numpy() for i, tensor in enumerate(arrays)})
        files[args.outputs] = archive.getvalue()
    write_files(files)
