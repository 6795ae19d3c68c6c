"""Takes a case to a .pte file, reads the file back, and compares what it computes with eager PyTorch."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from arm.base.options import Options
from arm.base.target import TARGETS
from arm.compiler.pipeline import compile_program
from arm.engines.job import Job
from arm.engines.table import ENGINES
from arm.formats.kernels import STOCK_KERNELS
from arm.formats.needs import needs
from arm.formats.pte_reader import read_pte
from arm.formats.pte_writer import write_pte
from arm.frontend.torch_source import TorchSource
from arm.ir.program import Program
from arm.testing.cases.case import Case, reason_on
from arm.testing.programs import kernels_of

_FLOAT_DB = {torch.float32: 80.0, torch.float64: 80.0, torch.float16: 45.0, torch.bfloat16: 28.0}


@dataclass(frozen=True)
class Built:
    case: Case
    options: Options
    program: Program  # As compiled, with each CPU operator's reason.
    pte: bytes

    def run(self, engine: str) -> list[Tensor]:
        """From the file's bytes, so that its memory plan, layouts and argument order count."""
        loaded = read_pte(self.pte)
        for read, compiled in zip(loaded.delegates(), self.program.delegates(), strict=True):
            read.graph = compiled.graph
        return ENGINES[engine].start(Job(self.pte, loaded, self.options.target)).run(self.case.inputs, "forward")

    def reasons(self) -> list[str]:
        """Why each operator is on the CPU. The casts of int64 and float64 at a delegate's edge are not operators."""
        calls = (node for node in self.program.default.graph.nodes if node.op == "call" and node.origin.index >= 0)
        return [f"{node.attrs.target}: {node.reason}" for node in calls]


def build(case: Case, target: str, **options: Any) -> Built:
    chosen = Options(TARGETS[target], **{"quantize": not TARGETS[target].floats} | options)
    program = compile_program(TorchSource.of(case.exported), chosen, {"forward": [case.inputs]}).program
    return Built(case, chosen, program, write_pte(program, chosen))


def eager(case: Case) -> list[Tensor]:
    with torch.no_grad():
        return tree_leaves(copy.deepcopy(case.model)(*(x.clone() for x in case.inputs)))


def sqnr_db(expected: Tensor, actual: Tensor) -> float:
    """Infinities and NaNs must be the same on both sides."""
    wanted, got = expected.double(), actual.double()
    same = (wanted == got) | (wanted.isnan() & got.isnan())
    noise = (wanted - got)[~same].square().sum().nan_to_num(math.inf).item()
    signal = wanted[wanted.isfinite()].square().sum().item()
    return 10 * math.log10(max(signal / noise, 1e-10)) if noise else math.inf


def assert_like_eager(built: Built, outputs: list[Tensor]) -> None:
    case = built.case
    for at, (wanted, got) in enumerate(zip(eager(case), outputs, strict=True)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"output {at} is {got.dtype} {got.shape}"
        if built.options.quantize:
            floor = case.min_db if wanted.is_floating_point() else math.inf
        else:
            floor = _FLOAT_DB.get(wanted.dtype, math.inf)
        assert (db := sqnr_db(wanted, got)) >= floor, f"output {at} has {db:.1f} dB, under {floor}"


def check(case: Case, target: str, custom_namespaces: tuple[str, ...] = (), **options: Any) -> Built:
    """Delegation as the case says, the built-in operators against eager, and the simulator against those."""
    built = build(case, target, **options)
    reasons, expected = built.reasons(), reason_on(built.options.target, case.on_cpu)
    if expected is None:
        assert not reasons, f"left on the CPU: {reasons}"
    else:
        assert any(expected in reason for reason in reasons), f"{expected!r} is not among {reasons}"
    missing = [name for name in kernels_of(built.pte) if name.startswith("aten::") and name not in STOCK_KERNELS]
    assert not missing, f"the runtime has no kernels {missing}"
    if built.options.target.core:
        missing = [name for name in needs(built.pte).missing_operators if not name.startswith(custom_namespaces)]
        assert not missing, f"our runtime has no kernels {missing}"
    outputs = built.run("builtin")
    assert_like_eager(built, outputs)
    if built.options.target.backend in ("ethos-u", "cortex-m") and built.program.delegates():
        torch.testing.assert_close(built.run("simulator"), outputs, rtol=0, atol=0, equal_nan=True)
    return built


def check_reference(built: Built) -> None:
    """The reference model also refuses a graph whose result TOSA leaves undefined."""
    outputs = built.run("reference")
    assert_like_eager(built, outputs)
    if built.options.quantize:
        torch.testing.assert_close(outputs, built.run("builtin"), rtol=0, atol=0, equal_nan=True)
