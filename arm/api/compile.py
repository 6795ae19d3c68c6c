"""Compiles a model and checks the result: `arm.compile`, and the part of it that the commands share."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from arm.api import warnings as concerns
from arm.api.request import Request, resolve_options
from arm.base.errors import CheckError
from arm.base.files import write_files
from arm.base.options import Options
from arm.base.target import Family
from arm.compiler.pipeline import Compiled, compile_program
from arm.engines.host import decode_outputs, delegates, encode_inputs, graph_executor
from arm.formats.pte_reader import read_pte
from arm.formats.pte_writer import write_pte
from arm.frontend.converted import spanning_samples
from arm.frontend.export import export, is_quantized
from arm.frontend.image_format import ImageFormat
from arm.frontend.limits import MAX_CALIBRATION_SAMPLES
from arm.frontend.model import Model
from arm.frontend.models import as_model, load_model
from arm.frontend.samples import Samples, load_samples, only_sample
from arm.frontend.signature import Inputs, Sample, check_finite
from arm.ir import builtin
from arm.ir.program import Program
from arm.report.accuracy import Accuracy
from arm.report.advice import advice
from arm.report.facts import Report, program_facts
from arm.report.layers import layer_facts, memory_facts
from arm.report.summary import summary

CHECKED_SAMPLES = 4  # Of the calibration data, when there is no test data.


@dataclass(eq=False)
class Result:
    """A compiled model. `pte`, `report`, `save` and `run` are public."""

    pte: bytes
    report: Report
    model: Model
    exported: torch.export.ExportedProgram
    options: Options
    compiled: Compiled
    samples: Samples  # The test data if there is any, or else the calibration data.
    failure: str | None = None

    def __str__(self) -> str:
        return summary(self.report)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program (.pte), a bundled program (.bpte), a C header (.h) or a report (.json, .html)."""
        from arm.api.outputs import render

        path = Path(path)
        write_files({path: render(self, path)})
        if path.suffix.lower() in (".pte", ".bpte"):
            self.report["pte"] = str(path)

    def run(self, *inputs: Any, engine: str = "builtin") -> list[torch.Tensor]:
        """One inference from a fresh state. Takes and gives real values, whatever the program's own types are."""
        from arm.engines.job import Job
        from arm.engines.table import run_job

        sample = only_sample(self.model.signature.samples(inputs, "the input"), "the input")
        _, run = run_job(
            Job(self.pte, self.program, [encode_inputs(self.program, sample)], self.options.target), engine
        )
        return decode_outputs(self.program, run.outputs[0])

    @cached_property
    def program(self) -> Program:
        """Read back from the bytes, so that a check covers the file's memory plan, layouts and argument order."""
        program = read_pte(self.pte)
        graphs = {delegate.payload: delegate.graph for delegate in delegates(self.compiled.program)}
        for delegate in delegates(program):
            delegate.graph = graphs[delegate.payload]
        return program

    def explain(self) -> None:
        """Add the report's keys about layers, which take further runs of the model."""
        if self.report["layers"] is None:
            samples = list(islice(self.samples, CHECKED_SAMPLES))
            errors = [] if self.report["sqnr_db"] is None else self.compiled.layer_errors(samples)
            self.report["layers"] = layer_facts(self.compiled.program, self.compiled.delegated, errors)
            self.report["memory"] = memory_facts(self.compiled.program)
            self.report["advice"] = advice(self.report)

    def compare(self, data: str, pairs: Iterable[tuple[Sample, list[torch.Tensor]]]) -> None:
        """Record how the program's outputs for some calls in a row compare with the float model's."""
        accuracy = Accuracy(data)
        with self.model.evaluating():
            for sample, outputs in pairs:
                accuracy.add(self.model(sample.inputs), decode_outputs(self.program, outputs), sample.labels)
        self.report |= accuracy.facts()

    def shortfall(self) -> str | None:
        floor = concerns.min_sqnr(self.options.min_sqnr, self.options.quantize)
        if self.report["sqnr_db"] >= floor:
            return None
        self.explain()
        return concerns.low_accuracy(self.report, floor)


def compile(
    model: torch.nn.Module | torch.export.ExportedProgram | str | os.PathLike[str],
    example_inputs: Any = None,
    target: str = "ethos-u55-128",
    *,
    calibration_data: Any = None,
    test_data: Any = None,
    images: ImageFormat | None = None,
    verify: bool = True,
    **options: Any,
) -> Result:
    """Quantize, delegate and check a model. `options` are the fields of `arm.base.options.Options`.

    Raises InputError for bad input, and CheckError if the result is wrong or does not fit.
    """
    request = Request(resolve_options(target, **options), calibration_data, test_data, images or ImageFormat(), verify)
    with ExitStack() as stack:
        if isinstance(model, str | os.PathLike):
            loaded = stack.enter_context(load_model(os.fspath(model), example_inputs, request.images))
        else:
            loaded = as_model(type(model).__name__, model, example_inputs)
        result = build(loaded, request)
        result.explain()
    if result.failure:
        raise CheckError(result.failure)
    for message in result.report["warnings"]:
        warnings.warn(message, stacklevel=2)
    return result


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Float sums, and so the scales, would otherwise depend on the number of cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_on_one_thread()
def build(model: Model, request: Request, progress: Callable[..., None] = lambda *_: None) -> Result:
    """A result that misses a limit is returned, with its `failure`, so that its report can be read."""
    options = request.options
    if options.target.family is Family.CORTEX_M and options.quantize and not request.explicit_layout:
        model = model.with_example(tuple(map(_channels_last, model.signature.examples)))
    model.check_module_paths(options.module_precision)
    progress("reading the data")
    given, test = _load_data(model, request)
    samples = given or Samples.of(model.signature.examples)

    progress("exporting")
    exported, notes = export(model, request.try_strict)
    calibration: Iterable[Inputs] = samples
    calibration_count = None
    if is_quantized(exported):
        options, calibration = replace(options, quantize=options.target.integers), given or spanning_samples(exported)
    elif options.quantize:
        inputs = () if given else zip(model.signature.names, model.signature.examples)
        for kind, tensors in (("weight", exported.named_parameters()), ("example input", inputs)):
            for name, tensor in tensors:
                check_finite(tensor, f"{model.name}: the {kind} {name}")
        notes += concerns.about_calibration(samples, model.signature)
        calibration_count = len(given or ())
    if any(data and data.has_images for data in (given, test)) and model.signature.examples[0].is_floating_point():
        notes += concerns.about_images(request.images)

    compiled = compile_program(exported, options, calibration, progress=progress)
    pte = write_pte(compiled.program, options).data
    report: Report = program_facts(compiled.program, pte) | {
        "model": model.name,
        "target": options.target.name,
        "precision": _precision(compiled.program, options),
        "delegated_ops": len(compiled.delegated),
        "calibration_samples": calibration_count,
    }
    if options.intermediates:
        _remove_stale_dumps(options.intermediates, report["delegates"])
    notes += (*concerns.about_flags(options), *compiled.warnings, *concerns.about_program(report, options))
    result = Result(pte, report | {"warnings": notes}, model, exported, options, compiled, test or samples)
    if request.verify:
        _verify(result, "test" if test else "calibration" if given else "example", progress)
    if options.sram_limit is not None and report["ram_bytes"] > options.sram_limit:
        result.failure = f"It needs {report['ram_bytes']:,} bytes of RAM, over the limit of {options.sram_limit:,}."
    return result


def _load_data(model: Model, request: Request) -> tuple[Samples | None, Samples | None]:
    def load(what: str, limit: int | None) -> Samples | None:
        data = getattr(request, what)
        return None if data is None else load_samples(data, model.signature, request.images, what, limit)

    return load("calibration_data", MAX_CALIBRATION_SAMPLES), load("test_data", None)


def _precision(program: Program, options: Options) -> str:
    if not options.quantize or all(node.op == "call" for node in program.graph.nodes):
        return "float"
    return "int8" if options.precision in ("auto", "a8w8") else options.precision


def _remove_stale_dumps(folder: Path, delegate_count: int) -> None:
    """An earlier compile, or an earlier attempt in this one, may have had more delegates."""
    for path in folder.glob("delegate_*"):
        dump = re.fullmatch(r"delegate_([0-9]+)(\.tosa|_debug\.json|_debug\.xml)", path.name)
        if dump and int(dump[1]) >= delegate_count:
            path.unlink()


def _verify(result: Result, data: str, progress: Callable[..., None]) -> None:
    count = len(result.samples) if data == "test" else min(len(result.samples), CHECKED_SAMPLES)
    executor = graph_executor(result.program, builtin.run)

    def calls() -> Iterator[tuple[Sample, list[torch.Tensor]]]:
        for done, sample in enumerate(islice(result.samples.labelled(), count)):
            progress("checking", done, count)
            inputs = encode_inputs(result.program, sample.inputs)
            outputs = executor.run(inputs)
            if not done and result.options.target.is_u55_like:
                _check_command_streams(result, inputs, outputs)
            yield sample, outputs

    result.compare(data, calls())
    if shortfall := result.shortfall():
        result.report["warnings"].append(shortfall)
        if result.options.min_sqnr is not None:
            result.failure = shortfall


def _check_command_streams(result: Result, inputs: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    """Vela has faults that leave no sign, so the first call also runs what it wrote."""
    from arm.engines.job import Job
    from arm.engines.table import ENGINES

    job, simulator = Job(result.pte, result.program, [inputs], result.options.target), ENGINES["simulator"]
    if simulator.refusal(job) is None:
        for got, wanted in zip(simulator.run(job).outputs[0], expected, strict=True):
            if not torch.equal(got.nan_to_num(), wanted.nan_to_num()):
                raise CheckError(
                    "Vela's command stream does not compute what its TOSA graph does, so no file was written. Please"
                    " report the model. Another --precision may avoid the fault, and --no_verify skips this check."
                )


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor
