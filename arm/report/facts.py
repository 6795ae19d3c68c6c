"""The JSON report. docs/commands.md describes each key."""

import os
from typing import Any

from arm.engines.host import all_nodes, delegates, user_inputs, user_outputs
from arm.frontend.arrays import dtype_name
from arm.graph.ir import Origin, Value
from arm.graph.program import Program
from arm.pte.write import Pte
from arm.runtime.needs import needs

Report = dict[str, Any]
VERSION = 1
_FILLED_LATER = (
    *("model", "target", "pte", "delegated_ops"),
    *("sqnr_db", "output_sqnr_db", "checked_on", "checked_samples"),
    *("top1_agreement", "top1_accuracy", "float_top1_accuracy"),
    *("layers", "memory", "engine", "instructions", "firmware", "steps"),
)


def program_facts(program: Program, pte: Pte) -> Report:
    """All the keys, with the values that the program alone decides."""
    parts = delegates(program)
    calls = [node for node in all_nodes(program.graph) if node.op == "call"]
    scratch = max((part.scratch_bytes for part in parts), default=0)
    fast_scratch = max((part.fast_scratch_bytes for part in parts), default=0)
    estimates = [part.cycles for part in parts if part.cycles is not None]
    return {
        "version": VERSION,
        **dict.fromkeys(_FILLED_LATER),
        "delegates": len(parts),
        "cpu_ops": [
            {
                "op": str(node.attrs["target"]),
                "source": source_of(node.origin),
                "reason": node.attrs.get("reason", "it is not delegated"),
            }
            for node in calls
        ],
        "cycles": sum(estimates) if estimates else None,
        "ram_bytes": needs(pte.data).arena_bytes + fast_scratch,
        "planned_bytes": pte.planned_bytes,
        "scratch_bytes": scratch,
        "fast_scratch_bytes": fast_scratch,
        "flash_bytes": len(pte.data),
        "inputs": [_tensor_facts(value) for value in user_inputs(program)],
        "outputs": [_tensor_facts(value) for value in user_outputs(program)],
        "warnings": [],
    }


def source_of(origin: Origin) -> str | None:
    """Relative to the current folder where it is inside it, so that a report is the same on every machine."""
    return origin.source.removeprefix(os.path.join(os.getcwd(), "")) or None


def place_of(origin: Origin) -> str:
    """How a sentence names a layer."""
    details = ", ".join(filter(None, (origin.module and origin.op, source_of(origin))))
    return f"{origin.module or origin.op} ({details})" if details else origin.op


def _tensor_facts(value: Value) -> Report:
    return {
        "shape": list(value.shape),
        "dtype": dtype_name(value.dtype),
        "dim_order": list(value.dim_order or range(value.rank)),
        "scale": float(value.quant.scale) if value.quant else None,
        "zero_point": int(value.quant.zero_point) if value.quant else None,
    }
