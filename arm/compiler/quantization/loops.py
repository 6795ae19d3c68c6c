"""Quantizes each while_loop apart from the graph around it. What a loop carries has one scale for all its steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from arm.base.target import Target
from arm.compiler.quantization.calibrate import Sample, calls
from arm.compiler.quantization.formats import Format, is_float
from arm.compiler.quantization.observer import Range
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Value
from arm.ir.interpreter import loop_steps, quantized
from arm.ir.rebuild import rebuild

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
    outputs = rebuild(graph, b, lambda *_: None, new).outputs
    passed_on = {(new[old], held): x for old, x, held in zip(graph.inputs, inputs, taken)}
    return b.graph(inputs, [passed_on.get(pair) or _encoded(b, *pair) for pair in zip(outputs, given)])


def _seen_steps(graph: Graph, loop: Node, states: Sequence[Tensor], samples: Iterable[Sample]) -> Iterator[Sample]:
    """What the loop holds when it tests its condition: at the first step, the last, and some between."""
    probe = Graph(graph.inputs, graph.nodes, [*loop.inputs, *graph.outputs[len(graph.outputs) - len(states) :]])
    for operands in calls(probe.pruned(), states, samples, lambda _, x: x):
        steps = list(loop_steps(loop, operands))
        yield from (*steps[: -1 : 1 + len(steps) // _MAX_SEEN_STEPS], steps[-1])


def with_integer_loops(
    graph: Graph,
    states: Sequence[Tensor],
    samples: Iterable[Sample],
    target: Target,
    to_integers: Callable[[Graph, list[Sample]], Graph],
) -> Graph:
    """`to_integers` quantizes a graph on some samples."""
    b, dtype = Builder(target, quantized=True), torch.int16 if target.int16 else torch.int8
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        b.origin, inputs = node.origin, [new.get(value, value) for value in node.inputs]
        if node.op != "while_loop":
            new.update(zip(node.outputs, b.copy(node, inputs)))
            continue
        steps = list(_seen_steps(graph, node, states, samples))
        ends = (torch.cat([x.flatten() for x in column]).float().aminmax() for column in zip(*steps))
        formats = [
            Format.covering(Range(low.item() * _HEADROOM, high.item() * _HEADROOM), dtype) if is_float(x) else None
            for x, (low, high) in zip(node.inputs, ends)
        ]
        seen = [[quantized(x, f.quant, dtype) if f else x for x, f in zip(step, formats)] for step in steps]
        graphs = {
            name: to_integers(_over_integers(node.attrs[name], target, formats, given), list(seen))
            for name, given in (("cond_graph", [None]), ("body_graph", formats))
        }
        operands = tuple(_encoded(b, *pair) for pair in zip(inputs, formats))
        loop = Node(node.op, operands, tuple(Value(x.shape, x.dtype) for x in operands), graphs, node.origin)
        b.nodes.append(loop)
        new.update({old: _decoded(b, x, held) for old, x, held in zip(node.outputs, loop.outputs, formats)})
    return b.graph(graph.inputs, [new.get(value, value) for value in graph.outputs])
