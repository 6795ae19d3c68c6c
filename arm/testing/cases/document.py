"""Prints docs/operators.md, from the rules and from what the cases show of them on each target."""

from collections import defaultdict
from textwrap import fill
from typing import Any

from torch._ops import OpOverload

from arm.base.target import TARGETS
from arm.compiler.lowering.rules import RULES, keeps
from arm.frontend import trace_complex
from arm.frontend.onnx.operators import OPERATORS as ONNX
from arm.frontend.tflite.operators import OPERATORS as TFLITE
from arm.frontend.torch_source import TorchSource
from arm.frontend.trace_decompositions import EXPANSIONS
from arm.frontend.trace_recorder import Keep
from arm.ir.graph import Graph
from arm.testing.cases.case import Case, reason_on
from arm.testing.cases.harness import build
from arm.testing.cases.tables import CASES

_WIDTH = 125
_COLUMNS = {
    "TOSA INT": "TOSA-1.0+INT",
    "TOSA FP": "TOSA-1.0+FP",
    "U55, U65": "ethos-u55-128",
    "U85": "ethos-u85-256",
    "Cortex-M": "cortex-m55",
}
_PAGE = """\
# Operators

<!-- Written by `python -m arm.testing.cases.document > docs/operators.md`. Edit that file, not this one. -->

[The table](#every-operator) below lists PyTorch's ATen operators. When quantized, any other floating-point
function of one tensor, such as `lgamma`, becomes a lookup table. An operator that is not listed is delegated if PyTorch
can write it with listed ones. [TFLite's](#tflite-operators) and [ONNX's](#onnx-operators) operators follow it.

## Limits

| operator | on | limit |
|---|---|---|
{limits}

## Complex numbers

A complex tensor is a pair of real ones, so sums, products, views, `abs`, `angle` and `exp` of them are delegated. These
transforms become products or convolutions with constant weights, of up to 4,096 points:

{transforms}.

A model's inputs and outputs must be real: use `torch.view_as_real` and `torch.view_as_complex` at its edges.

## Control flow

- `torch.cond` runs both branches and selects a result, on every target.
- A long `nn.LSTM`, `nn.GRU` or `nn.RNN` [stays a loop](loops.md).
- A `while_loop` whose trip count does not depend on the input is unrolled, up to 1,000 steps.
- Any other `while_loop` becomes TOSA's `WHILE_LOOP`. Floats that it carries are quantized, so a loop that ends on a
  comparison of floats may take a step more or fewer than in PyTorch. Count steps in an integer where that matters.
- A shape that depends on values (`nonzero`, `x[mask]`, `.item()`) is an error that names the line.

## Types

| PyTorch | in a delegate |
|---|---|
| `float32` | int8 or int16 when quantized, or else float32 |
| `float16` | float16 on float targets; norms, softmax and sums work in float32 inside |
| `bfloat16` | bfloat16 on `TOSA-1.0+FP+bf16`, or else float32 |
| `float64` | float32 |
| `int64` | int32. An operator stays on the CPU if a constant does not fit, or if its values pass 2^29 in calibration |
| `bool`, `uint8`, `int8`, `int16`, `int32` | the same. Results that overflow int32 are undefined |

Where the two differ, the CPU casts the program's inputs and outputs. Give tokens as int32 to save that call.

## Operators on the CPU

What is not delegated runs on the CPU, between as few delegates as the graph allows, and the report gives its line and
reason. For a microcontroller, it is split into operators that both [our runtime](runtime.md#cpu-operators) and
ExecuTorch's portable kernels have. If only the latter can run it, the compiler warns, and if neither can, the compile
fails and says so. A custom operator is called as `namespace::name.out`, which the application registers with the stock
runtime.

## Every operator

`yes` means that the operator is delegated in each of its test cases, which are also compared with eager PyTorch. The
U65 runs a sample of the U55's cases. No case is compiled for `vgf`, which takes the graphs of the two TOSA profiles.

| operator | {columns} |
|---|{rulers}
{rows}

## TFLite operators

A [TFLite file](tflite.md) may have these {tflite_count}. Each becomes operators of the table above, with their limits.

{tflite}.

## ONNX operators

An [ONNX file](onnx.md) may have these {onnx_count}, in the same way.

{onnx}.
"""


def _trace(case: Case, keep: Keep) -> Graph:
    return TorchSource.of(case.exported).trace(keep, warn=lambda _: None).default.graph


def operators_of(case: Case) -> set[OpOverload]:
    """Those that the tracer meets, whether it then keeps or splits them."""
    met: set[OpOverload] = set()
    for keep in (keeps(quantized=True), keeps(quantized=False)):

        def spy(op: OpOverload, args: tuple[Any, ...], keep: Any = keep) -> bool:
            met.add(op)
            return keep(op, args)

        _trace(case, spy)
    return met


def _limits(case: Case, target: str) -> dict[str, str]:
    """Why each operator of a case is not delegated."""
    if reason := reason_on(TARGETS[target], case.refused):
        loops = (node for node in _trace(case, keeps(quantized=True)).nodes if node.op == "while_loop")
        return {node.origin.op: f"A varying trip count is an error, because the target {reason}." for node in loops}
    wanted = reason_on(TARGETS[target], case.on_cpu)
    if not wanted:
        return {}
    built = build(case, target)
    traced = _trace(case, keeps(built.options.quantize)).nodes  # The CPU's calls may be parts of these.
    return {
        traced[node.origin.index].origin.op.split(".")[1]: f"Some calls stay on the CPU, because {node.reason}."
        for node in built.program.default.graph.nodes
        if node.op == "call" and wanted in node.reason
    }


def own_operators() -> set[str]:
    return {op._opname for op in (*RULES, *EXPANSIONS)}


def tested_operators() -> set[str]:
    return {op._opname for case in CASES.values() for op in operators_of(case) if not op._schema.is_mutable}


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _row(name: str, *cells: str) -> str:
    return f"| `{name}` | {' | '.join(cells)} |"


def page(tested: set[str]) -> str:
    limits: dict[tuple[str, str], set[str]] = defaultdict(set)  # The columns, by operator and note.
    for case in CASES.values():
        for column, target in _COLUMNS.items():
            for name, note in _limits(case, target).items():
                limits[name, note].add(column)
    limited = {(name, column) for (name, _), columns in limits.items() for column in columns}
    names = sorted(tested | {name for name, _ in limits}, key=lambda name: (name.strip("_"), name))
    return _PAGE.format(
        limits="\n".join(
            _row(name, "all" if len(on) == len(_COLUMNS) else ", ".join(sorted(on)), note)
            for (name, note), on in sorted(limits.items())
        ),
        columns=" | ".join(_COLUMNS),
        rulers="---|" * len(_COLUMNS),
        rows="\n".join(
            _row(name, *("[limited](#limits)" if (name, column) in limited else "yes" for column in _COLUMNS))
            for name in names
        ),
        tflite=fill(_listed(sorted(TFLITE)), _WIDTH),
        tflite_count=len(TFLITE),
        onnx=fill(_listed(sorted(ONNX)), _WIDTH),
        onnx_count=len(ONNX),
        transforms=_listed(trace_complex.TRANSFORMS),
    )


if __name__ == "__main__":
    print(page(tested_operators()), end="")
