"""The JSON report. docs/commands.md describes each key."""

import os
import re
from typing import Any

from arm.engines.host import all_nodes, delegates
from arm.formats.needs import ETHOS_U, needs
from arm.formats.tensors import dim_order, inputs_of, outputs_of
from arm.frontend.arrays import dtype_name
from arm.ir.graph import Origin, Value
from arm.ir.program import Program

Report = dict[str, Any]
VERSION = 1
NOT_DELEGATED = "delegation is off"
_FILLED_LATER = (
    *("model", "target", "pte", "precision", "calibration_samples", "delegated_ops"),
    *("sqnr_db", "output_sqnr_db", "checked_on", "checked_samples"),
    *("top1_agreement", "top1_accuracy", "float_top1_accuracy"),
    *("layers", "memory", "advice", "engine", "instructions", "firmware", "steps"),
)


def program_facts(program: Program, pte: bytes) -> Report:
    """All the keys, with the values that the program alone decides."""
    parts = delegates(program)
    calls = [node for node in all_nodes(program.graph) if node.op == "call"]
    memory = needs(pte)
    estimates = [part.cycles for part in parts if part.backend == ETHOS_U and part.cycles is not None]
    return {
        "version": VERSION,
        **dict.fromkeys(_FILLED_LATER),
        "delegates": len(parts),
        "cpu_ops": [
            {
                "op": str(node.attrs["target"]),
                "source": source_of(node.origin),
                "reason": node.attrs.get("reason", NOT_DELEGATED),
            }
            for node in calls
        ],
        "cycles": sum(estimates) if estimates else None,
        "ram_bytes": memory.arena_bytes + memory.fast_scratch_bytes,
        "planned_bytes": memory.planned_bytes,
        "scratch_bytes": memory.scratch_bytes,
        "fast_scratch_bytes": memory.fast_scratch_bytes,
        "flash_bytes": len(pte),
        "inputs": [_tensor_facts(value) for value in inputs_of(program)],
        "outputs": [_tensor_facts(value) for value in outputs_of(program)],
        "stock_runtime_ops": memory.missing_operators,
        "warnings": [],
    }


def source_of(origin: Origin) -> str | None:
    """Relative to the current folder where it is inside it, so that a report is the same on every machine."""
    source = re.sub(r"^.*\.runfiles/[^/]+/(root/)?", "", origin.source)  # Bazel's copy of a library.
    return source.removeprefix(os.path.join(os.getcwd(), "")) or None


def place_of(layer: Report) -> str:
    """How a sentence names a layer."""
    details = ", ".join(filter(None, (layer["module"] and layer["op"], layer["source"])))
    return f"{name_of(layer)} ({details})" if details else layer["op"]


def name_of(layer: Report) -> str:
    name = layer["module"] or layer["op"]
    return f"layer {name}" if name[0].isdecimal() else name


def _tensor_facts(value: Value) -> Report:
    return {
        "shape": list(value.shape),
        "dtype": dtype_name(value.dtype),
        "dim_order": list(dim_order(value)),
        "scale": float(value.quant.scale) if value.quant else None,
        "zero_point": int(value.quant.zero_point) if value.quant else None,
    }
