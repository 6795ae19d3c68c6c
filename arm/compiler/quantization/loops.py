"""Quantizes each while_loop apart from the graph around it. What a loop carries has one scale for all its steps."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from arm.base.target import Target
from arm.compiler.quantization.formats import Format, is_float
from arm.compiler.quantization.observer import Range
from arm.ir.attributes import Loop
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Value
from arm.ir.interpreter import Calls, Executor, evaluate, interleaved, loop_steps
from arm.ir.memory import quantized
from arm.ir.passes import rebuild
from arm.ir.program import Program

_HEADROOM = 1.25  # A counter that saturates short of its limit would never end the loop.
_MAX_SEEN_STEPS = 16  # For each sample.
Formats = Sequence[Format | None]


def _encoded(b: Builder, x: Value, to: Format | None) -> Value:
    return b.elementwise("to_integer", x, dtype=to.dtype, quant=to.quant) if to else x


def _decoded(b: Builder, x: Value, held: Format | None) -> Value:
    return b.elementwise("from_integer", x, dtype=torch.float32, quant=held.quant) if held else x


def _over_integers(graph: Graph, target: Target, taken: Formats, given: Formats) -> Graph:
    b = Builder(target, quantized=True)
    inputs = [Value(x.shape, held.dtype if held else x.dtype) for x, held in zip(graph.inputs, taken)]
    new = {old: _decoded(b, x, held) for old, x, held in zip(graph.inputs, inputs, taken)}
    outputs = rebuild(graph, b, None, new).outputs
    passed_on = {(new[old], held): x for old, x, held in zip(graph.inputs, inputs, taken)}
    return b.graph(inputs, [passed_on.get(pair) or _encoded(b, *pair) for pair in zip(outputs, given)])


def _seen_steps(program: Program, samples: Calls) -> dict[Node, list[Sequence[Tensor]]]:
    """What each loop holds when it tests its condition: at the first step, the last, and some between."""
    seen: dict[Node, list[Sequence[Tensor]]] = {}

    def recording(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if node.op != "while_loop":
            return evaluate(node, operands)
        steps = list(loop_steps(node, operands))
        seen.setdefault(node, []).extend((*steps[: -1 : 1 + len(steps) // _MAX_SEEN_STEPS], steps[-1]))
        return steps[-1]

    executor = Executor(program, recording)
    for method, sample in interleaved(samples, program, executor):
        executor.run(sample, method)
    return seen


def quantize_loops(
    program: Program, samples: Calls, target: Target, to_integers: Callable[[Graph, list[list[Tensor]]], Graph]
) -> Program:
    """`to_integers` quantizes a graph on some samples."""
    steps_of, dtype = _seen_steps(program, samples), torch.int16 if target.int16 else torch.int8

    def rewrite(b: Builder, node: Node, *inputs: Value) -> list[Value] | None:
        if node not in steps_of:
            return None
        ends = (torch.cat([x.flatten() for x in column]).float().aminmax() for column in zip(*steps_of[node]))
        formats = [
            Format.covering(Range(low.item() * _HEADROOM, high.item() * _HEADROOM), dtype) if is_float(x) else None
            for x, (low, high) in zip(node.inputs, ends)
        ]
        seen = [[quantized(x, f.quant, dtype) if f else x for x, f in zip(step, formats)] for step in steps_of[node]]
        cond = to_integers(_over_integers(node.attrs.cond_graph, target, formats, [None]), seen)
        body = to_integers(_over_integers(node.attrs.body_graph, target, formats, formats), seen)
        operands = tuple(_encoded(b, *pair) for pair in zip(inputs, formats))
        outputs = tuple(Value(x.shape, x.dtype) for x in operands)
        b.append(Node(node.op, operands, outputs, Loop(cond, body), node.origin))
        return [_decoded(b, *pair) for pair in zip(outputs, formats)]

    return program.mapped(lambda graph: rebuild(graph, Builder(target, quantized=True), rewrite))
