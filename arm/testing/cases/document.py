"""Prints docs/operators.md, from the rules and from what the cases show of them on each target."""

from collections import defaultdict
from typing import Any

from torch._ops import OpOverload

from arm.base.target import TARGETS
from arm.compiler.lowering.rules import RULES, keeps
from arm.frontend import trace_complex
from arm.frontend.trace import trace
from arm.frontend.trace_decompositions import EXPANSIONS
from arm.testing.cases.case import Case, reason_on
from arm.testing.cases.harness import build
from arm.testing.cases.tables import CASES

_COLUMNS = {
    "TOSA INT": "TOSA-1.0+INT",
    "TOSA FP, VGF": "TOSA-1.0+FP",
    "U55, U65": "ethos-u55-128",
    "U85": "ethos-u85-256",
    "Cortex-M": "cortex-m55",
}
_PAGE = """\
# Operators

<!-- Written by `python -m arm.testing.cases.document > docs/operators.md`. Edit that file, not this one. -->

These are PyTorch's ATen operators. `yes` means that the operator is delegated in each of its test cases, which are
also compared with eager PyTorch. A number points to a form that is not; see the notes under the table.

| operators | {columns} |
|---|{rulers}
{rows}

{notes}

When quantized, any other floating-point function of one tensor, such as `lgamma`, becomes a lookup table. An operator
that is not listed is delegated if PyTorch can write it with listed ones.

## Complex numbers

A complex tensor is a pair of real ones, so sums, products, views, `abs`, `angle` and `exp` of them are delegated. These
transforms become products or convolutions with constant weights, of up to 4,096 points:

{transforms}.

A model's inputs and outputs must be real: use `torch.view_as_real` and `torch.view_as_complex` at its edges.

## Control flow

- `torch.cond` runs both branches and selects a result, on every target.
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
| `int64` | int32. A constant that does not fit keeps its operator on the CPU; an input must fit |
| `bool`, `uint8`, `int8`, `int16`, `int32` | the same. Results that overflow int32 are undefined |

Where the two differ, the CPU casts the program's inputs and outputs. Give tokens as int32 to save that call.

## Operators on the CPU

What is not delegated runs on ExecuTorch's portable kernels, in as few pieces as the graph allows, and the report gives
its line and reason. An operator without such a kernel is split into ones that have; if it cannot be, the compile fails
and says so. A custom operator is called as `namespace::name.out`, which the application registers.
"""


def operators_of(case: Case) -> set[OpOverload]:
    """Those that the tracer meets, whether it then keeps or splits them."""
    met: set[OpOverload] = set()
    for keep in (keeps(quantized=True), keeps(quantized=False)):

        def spy(op: OpOverload, args: tuple[Any, ...], keep: Any = keep) -> bool:
            met.add(op)
            return keep(op, args)

        trace(case.exported, spy, {})
    return met


def _limits(case: Case, target: str) -> dict[str, str]:
    """Why each operator of a case is not delegated."""
    if reason := reason_on(TARGETS[target], case.refused):
        loops = (
            node for node in trace(case.exported, keeps(quantized=True), {})[0].graph.nodes if node.op == "while_loop"
        )
        return {node.origin.op: f"An error if the trip count varies: the target {reason}." for node in loops}
    wanted = reason_on(TARGETS[target], case.on_cpu)
    calls = [node for node in build(case, target).program.default.graph.nodes if node.op == "call"] if wanted else []
    return {
        node.origin.op.split(".")[1]: f"Some forms stay on the CPU: {node.reason}."
        for node in calls
        if wanted and wanted in node.reason
    }


def own_operators() -> set[str]:
    return {op._opname for op in (*RULES, *EXPANSIONS)}


def tested_operators() -> set[str]:
    return {op._opname for case in CASES.values() for op in operators_of(case) if not op._schema.is_mutable}


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page(tested: set[str]) -> str:
    notes: dict[str, int] = {}
    cells: dict[tuple[str, str], set[int]] = defaultdict(set)
    for case in CASES.values():
        for target in _COLUMNS.values():
            for name, note in _limits(case, target).items():
                cells[name, target].add(notes.setdefault(note, len(notes) + 1))
    rows = defaultdict(list)
    for name in sorted(tested | {name for name, _ in cells}, key=lambda name: (name.strip("_"), name)):
        marks = tuple(", ".join(map(str, sorted(cells[name, target]))) or "yes" for target in _COLUMNS.values())
        rows[marks, name.strip("_")[0] * (set(marks) == {"yes"})].append(name)
    return _PAGE.format(
        columns=" | ".join(_COLUMNS),
        rulers="---|" * len(_COLUMNS),
        rows="\n".join(f"| {_listed(names)} | {' | '.join(marks)} |" for (marks, _), names in sorted(rows.items())),
        notes="\n".join(f"{number}. {note}" for note, number in notes.items()),
        transforms=_listed(trace_complex.TRANSFORMS),
    )


if __name__ == "__main__":
    print(page(tested_operators()), end="")
