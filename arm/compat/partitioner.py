"""Partitioners for exir's `to_edge_transform_and_lower`. They run our compiler before exir decomposes the model."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from arm.base.errors import CheckError, InputError
from arm.compat.compile_spec import ArmCompileSpec, EthosUCompileSpec, TosaCompileSpec, VgfCompileSpec
from arm.compat.exported import to_exported, with_float_edges
from arm.compiler.dumps import drafting
from arm.compiler.pipeline import Compiled, compile_program
from arm.engines.simulator import checking_executor
from arm.frontend.export import input_quantizers, is_quantized, spanning_samples
from arm.frontend.files import MAX_RECURRENT_STEPS
from arm.frontend.signature import Inputs
from arm.frontend.torch_source import TorchSource
from arm.ir.program import Program
from arm.ir.strict_sqnr import Figure
from arm.report.accuracy import Accuracy


def _figure(
    source: TorchSource, compiled: Compiled, program: Program, samples: Sequence[Inputs], floor: float
) -> Figure:
    executor, accuracy = checking_executor(program), Accuracy("calibration")
    with source.reference() as model:
        for sample in samples:
            accuracy.add("forward", model(sample, "forward"), executor.run(sample))
    if accuracy.plain.decibels >= floor or not compiled.quantized:
        return accuracy.plain
    return max(accuracy.plain, compiled.quantized.excused_for_ties({"forward": samples}, accuracy.strict))


class TOSAPartitioner(Partitioner):  # type: ignore[misc]
    _spec_type: type[ArmCompileSpec] = TosaCompileSpec

    def __init__(
        self,
        compile_spec: ArmCompileSpec,
        additional_checks: Sequence[Any] | None = None,
        *,
        min_sqnr: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(compile_spec, self._spec_type):
            wanted, given = self._spec_type.__name__, type(compile_spec).__name__
            raise InputError(f"{type(self).__name__} takes the compile spec {wanted}, not {given}.")
        if additional_checks:
            fix = "To keep a layer on the CPU, give it the quantization config None."
            raise InputError(f"additional_checks is not supported. {fix}")
        self.compile_spec, self.tosa_spec = compile_spec, compile_spec.tosa_spec
        self._min_sqnr, self._has_compiled = min_sqnr, False

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        options = self.compile_spec.options
        options = replace(
            options, quantize=options.target.integers and is_quantized(exported_program), min_sqnr=self._min_sqnr
        )
        if options.quantize and any(node and torch.uint8 in node.args for node in input_quantizers(exported_program)):
            options = replace(options, io="uint8")  # Or the edges are int8, which QuantizeInputs would lay bare.
        if not options.quantize and not options.target.floats:
            warnings.warn(f"The model is not quantized, so {options.target.name} can run no float layer.", stacklevel=4)
        # exir is given a graph without loops.
        options = replace(options, target=replace(options.target, max_unrolled_steps=MAX_RECURRENT_STEPS))
        source, samples = TorchSource.of(exported_program), spanning_samples(exported_program)
        with drafting(options) as draft:
            compiled = compile_program(source, draft.options, {"forward": samples})
            program = with_float_edges(compiled.program, options.target)
            decibels, where = _figure(source, compiled, program, samples, options.floor_db)
            draft.has_failed = decibels < options.floor_db
        for message in compiled.warnings:
            warnings.warn(message, stacklevel=4)
        if draft.has_failed:
            cause = f"{where} has an SQNR of {decibels:.1f} dB, which is below {options.floor_db:g} dB"
            fix = f"Use 16-bit activations. {type(self).__name__}(spec, min_sqnr=...) accepts a lower figure."
            raise CheckError(f"The lowered program is far from the model that it was given: {cause}. {fix}")
        self._has_compiled = True
        return to_exported(program, exported_program)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """The delegates are in place by now, so nothing is tagged."""
        if not self._has_compiled:
            raise InputError(f"Pass {type(self).__name__} to to_edge_transform_and_lower, not to to_backend.")
        signature = exported_program.graph_signature
        for node in exported_program.graph.find_nodes(op="placeholder"):
            if signature.inputs_to_buffers.get(node.name) in signature.buffers_to_mutate.values():
                node.meta["et_init_buffer"] = True  # Or exir drops the initial value.
        return PartitionResult(exported_program, {})


class EthosUPartitioner(TOSAPartitioner):
    _spec_type = EthosUCompileSpec


class VgfPartitioner(TOSAPartitioner):
    _spec_type = VgfCompileSpec
