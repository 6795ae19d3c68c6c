"""Splits the calls that stay on the CPU into those that the runtime has kernels for."""

from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload

from arm.frontend.trace import split
from arm.graph.ir import Graph, Node, Value
from arm.pte.kernels import has_cpu_kernel


def has_kernel(op: OpOverload, _: Any = None) -> bool:
    """A custom operator brings its own."""
    return has_cpu_kernel(op) or op.namespace not in ("aten", "prims")


def _stand_in(value: Value) -> torch.Tensor:
    return torch.full(value.shape, value.dtype.is_floating_point, dtype=value.dtype)  # Zero is an index of anything.


def with_kernels(graph: Graph) -> Graph:
    nodes: list[Node] = []
    new: dict[Value, Value] = {}

    def add(node: Node) -> None:
        nodes.append(replace(node, inputs=tuple(new.get(value, value) for value in node.inputs)))

    for node in graph.nodes:
        parts = (
            split(node, has_kernel, _stand_in) if node.op == "call" and not has_kernel(node.attrs["target"]) else None
        )
        if parts is None:
            add(node)
            continue
        new.update(zip(parts.inputs, (new.get(value, value) for value in node.inputs if value.data is None)))
        for part in parts.nodes:
            add(replace(part, attrs=part.attrs | {"reason": node.attrs["reason"]}))
        new.update(zip(node.outputs, (new.get(value, value) for value in parts.outputs)))
    return Graph(graph.inputs, nodes, [new.get(value, value) for value in graph.outputs]).pruned()
