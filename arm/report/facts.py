"""The part of the report that the program alone decides."""

import os
import re
from typing import cast

from arm.formats.needs import needs
from arm.ir.graph import Origin, Value, dtype_name
from arm.ir.memory import dim_order
from arm.ir.program import NOT_DELEGATED, Method, Program
from arm.report.schema import VERSION, MethodFacts, Named, Report, TensorFacts


def program_facts(program: Program, pte: bytes) -> Report:
    """The other keys are None."""
    report, memory = cast(Report, dict.fromkeys(("version", *Report.__annotations__))), needs(pte)
    report.update(
        {
            **_method_facts(program.default),
            "version": VERSION,
            "methods": {name: _method_facts(method) for name, method in program.methods.items()},
            "delegates": len(program.delegates()),
            "ram_bytes": memory.ram_bytes,
            "planned_bytes": memory.planned_bytes,
            "scratch_bytes": memory.scratch_bytes,
            "fast_scratch_bytes": memory.fast_scratch_bytes,
            "flash_bytes": len(pte),
            "stock_runtime_ops": memory.missing_operators,
            "warnings": [],
        }
    )
    return report


def _method_facts(method: Method) -> MethodFacts:
    calls = (node for node in method.graph.walk() if node.op == "call")
    return {
        "inputs": list(map(_tensor_facts, method.inputs)),
        "outputs": list(map(_tensor_facts, method.outputs)),
        "cycles": sum(delegate.cycles or 0 for delegate in Program.of(method.graph).delegates()) or None,
        "cpu_ops": [
            {"op": str(n.attrs.target), "source": source_of(n.origin), "reason": n.reason or NOT_DELEGATED}
            for n in calls
        ],
    }


def source_of(origin: Origin) -> str | None:
    """Relative to the current folder where it is inside it, so that a report is the same on every machine."""
    source = re.sub(r"^.*\.runfiles/[^/]+/(root/)?", "", origin.source)  # Bazel's copy of a library.
    return source.removeprefix(os.path.join(os.getcwd(), "")) or None


def place_of(layer: Named) -> str:
    """How a sentence names a layer."""
    details = ", ".join(filter(None, (layer["module"] and layer["op"], layer["source"])))
    return f"{name_of(layer)} ({details})" if details else layer["op"]


def name_of(layer: Named) -> str:
    name = layer["module"] or layer["op"]
    return f"layer {name}" if name[0].isdecimal() else name


def _tensor_facts(value: Value) -> TensorFacts:
    return {
        "shape": list(value.shape),
        "dtype": dtype_name(value.dtype),
        "dim_order": list(dim_order(value)),
        "scale": float(value.quant.scale) if value.quant else None,
        "zero_point": int(value.quant.zero_point) if value.quant else None,
    }
