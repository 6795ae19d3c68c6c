"""Vela orders a layer's weights to suit its shape. For methods to share them, the layer must have one shape in all."""

import math

import torch

from arm.base.target import Target
from arm.compiler.passes.legalizer import UNIT_SCALE
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Shape, Value
from arm.ir.layers import linear_layers
from arm.ir.passes import rebuild, sole_readers
from arm.ir.program import Program

_FREE_ROWS = 16  # Up to here, a layer's time is that of its weights.


def align_shared_layers(program: Program, target: Target) -> Program:
    """A layer that has one row in some method gets as many as it has in another, and all but the first are dropped."""
    shapes, readers = dict[Node, Shape](), sole_readers(program.union())
    for nodes in linear_layers(program):
        largest = max((node.inputs[0] for node in nodes), key=lambda x: x.numel).shape
        if 1 < math.prod(largest[:3]) <= _FREE_ROWS:
            shapes.update((node, largest) for node in nodes if node.inputs[0].shape[:3] == (1, 1, 1))
    if not (
        rescales := {readers[n.output] for n in shapes if n.output in readers and readers[n.output].op == "rescale"}
    ):
        return program

    def aligned(graph: Graph) -> Graph:
        repeated = dict[tuple[Value, Shape], Value]()

        def rewrite(b: Builder, node: Node, *inputs: Value) -> Value | None:
            if node not in rescales or not (conv := inputs[0].node) or not (old := node.inputs[0].node):
                return None
            (x, *constants), shape = conv.inputs, shapes[old]
            if (x, shape) not in repeated:
                ones = Value.constant(torch.ones((*shape[:3], 1), dtype=x.dtype))
                copies = b.emit("mul", x, ones, shape=shape, dtype=torch.int32)
                repeated[x, shape] = b.emit("rescale", copies, dtype=x.dtype, **UNIT_SCALE)
            sums = b.insert(conv.over(repeated[x, shape], *constants, shape=(*shape[:3], conv.output.shape[3])))
            rows = b.insert(node.over(sums, shape=sums.shape))
            first = b.crop(rows, (0, 0, 0, 0), node.output.shape)
            first.quant = rows.quant
            return first

        return rebuild(graph, Builder(target, simplify=False), rewrite)

    return program.mapped(aligned)
