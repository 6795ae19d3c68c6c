"""Runs a graph or a program of any stage: to fold constants, to calibrate, to check a result and to test passes."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import chain, repeat
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from arm.base.errors import CheckError, InputError, cache_full
from arm.ir.attributes import Branch, Call, Limits, Loop, Trips
from arm.ir.builtin import KERNELS
from arm.ir.graph import Graph, Node, Value
from arm.ir.memory import decoded, dequantized, encoded, from_memory, quantized, run_on_memory, to_memory
from arm.ir.operators import CONVOLUTIONS
from arm.ir.program import Delegate, Program
from arm.ir.shapes import UNSIGNED

MAX_LOOP_STEPS = 20_000

T = TypeVar("T", covariant=True)


class Rereadable(Sized, Iterable[T], Protocol[T]): ...


class Step(tuple[Tensor, ...]):
    """The inputs of a call, and its place in a run."""

    time: float | None = None  # Among the calls of all methods, if that is given.
    restarts = False  # The state goes back to its initial value before it.


Calls = Mapping[str, Rereadable[Sequence[Tensor]]]  # The inputs of some calls of each method.
Visitor = Callable[[Value, Tensor], Tensor]
Evaluator = Callable[[Node, Sequence[Tensor]], Sequence[Tensor]]
RunDelegate = Callable[[Delegate, list[Tensor], Sequence[Value]], Sequence[Tensor]]


def evaluate(node: Node, operands: Sequence[Tensor], run_delegate: RunDelegate | None = None) -> Sequence[Tensor]:
    """A delegate runs by its TOSA graph, unless `run_delegate` takes its raw memory and gives that of its results."""
    if node.op == "delegate":
        graph, call = node.attrs.delegate.graph, run_delegate and partial(run_delegate, node.attrs.delegate)
        on_memory = (lambda xs: call(xs, node.outputs)) if call else partial(run_tosa, graph)
        return run_on_memory(on_memory, operands, graph, node.inputs, node.outputs)
    if node.op == "cond_if":
        return _branch(node, operands, partial(evaluate, run_delegate=run_delegate))
    if node.op in CONVOLUTIONS and operands[0].is_floating_point() and not operands[1].is_floating_point():
        operands = [operands[0], decoded(operands[1], node.inputs[1]), operands[2]]  # Only weights are quantized yet.
    result = _KERNELS[node.op](node, *operands)
    return (result,) if isinstance(result, Tensor) else tuple(result)


def run(
    graph: Graph, inputs: Sequence[Tensor], visit: Visitor | None = None, evaluate: Evaluator = evaluate
) -> list[Tensor]:
    """`visit` sees each input and each result, on each trip of a loop, and what it returns is used in its place."""
    tensors: dict[Value, Tensor] = {}
    last_reader = {value: node for node in graph.nodes for value in node.inputs} | dict.fromkeys(graph.outputs)

    def read(value: Value) -> Tensor:
        return tensors[value] if value.data is None else value.data

    def write(values: Sequence[Value], results: Sequence[Tensor]) -> None:
        tensors.update((v, visit(v, x) if visit else x) for v, x in zip(values, results, strict=True))

    def loop(begin: Node[Trips], body: Sequence[Node], end: Node[Trips]) -> None:
        count, carried, operands = begin.attrs.count, begin.attrs.carried, [read(value) for value in begin.inputs]
        held, collected = operands[:carried], []
        sequences = [x.reshape(count, *v.shape).unbind() for x, v in zip(operands[carried:], begin.outputs[carried:])]
        order = slice(None, None, -1 if begin.attrs.backwards else 1)
        for trip in range(count)[order]:
            write(begin.outputs, [*held, *(parts[trip] for parts in sequences)])
            for node in body:
                write(node.outputs, evaluate(node, [read(value) for value in node.inputs]))
            held = [read(value) for value in end.inputs[:carried]]
            collected.append([read(value) for value in end.inputs[carried:]])
        wholes = zip(zip(*collected[order]), end.outputs[carried:])
        write(end.outputs, [*held, *(torch.stack(parts).reshape(value.shape) for parts, value in wholes)])

    write(graph.inputs, inputs)
    pending: list[Node] = []  # The nodes of a loop run when its end is found.
    for node in graph.nodes:
        pending.append(node)
        if node.op == "loop_end":
            loop(pending[0], pending[1:-1], node)
        elif pending[0].op == "loop_begin":
            continue
        else:
            write(node.outputs, evaluate(node, [read(value) for value in node.inputs]))
        for done in pending:
            for value in done.inputs:
                if last_reader[value] is done:
                    tensors.pop(value, None)
        pending.clear()
    return [read(value) for value in graph.outputs]


def tosa_input(value: Value, tensor: Tensor) -> Tensor:
    """The tensor in the value's shape. TOSA's integers have no sign, so uint8 and int8 stand for each other."""
    if UNSIGNED.get(tensor.dtype, tensor.dtype) != UNSIGNED.get(value.dtype, value.dtype):
        raise TypeError(f"the graph takes {value.dtype}, not {tensor.dtype}")
    return tensor.detach().view(value.dtype).reshape(value.shape)


def run_tosa(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [y.contiguous() for y in run(graph, [tosa_input(*pair) for pair in zip(graph.inputs, inputs, strict=True)])]


class Executor:
    """Runs a program's methods in its own types, and keeps its state from one call to the next."""

    def __init__(self, program: Program, evaluate: Evaluator = evaluate) -> None:
        self.program, self.evaluate = program, evaluate
        self.reset()

    def reset(self) -> None:
        self.states = {name: state.initial for name, state in self.program.states.items()}

    def run(self, inputs: Sequence[Tensor], method: str = "forward", visit: Visitor | None = None) -> list[Tensor]:
        called = self.program.methods[method]
        check_types(inputs, called.inputs, "The call")
        with torch.no_grad():
            given = [*inputs, *(self.states[name] for name in called.states)]
            results = [tensor.clone() for tensor in run(called.graph, given, visit, self.evaluate)]
        self.states.update(zip(called.states, results[len(called.outputs) :]))
        for name in called.states:  # As in the runtime, the state stays over its limit until it is set back.
            if (limit := self.program.states[name].limit) is not None and self.states[name].max() > limit:
                raise cache_full(limit)
        return results[: len(called.outputs)]


def interleaved(
    samples: Mapping[str, Rereadable[T]], program: Program, *executors: Executor
) -> Iterator[tuple[str, T]]:
    """The calls of all methods in one order, in which each method's are evenly spread unless they have times.

    A method that only reads the state is called as often as any other, so that it meets every state. On a tie, those
    that need least of the others come first and the default last, as `encode` or `prefill` comes before `decode`.
    A sample that `restarts` resets the executors.
    """

    def timed(method: str) -> Iterator[tuple[float, str, T]]:
        calls = max(map(len, samples.values())) if program.methods[method].only_reads_state else len(samples[method])
        again = chain.from_iterable(repeat(samples[method], calls))
        for at, sample in zip(range(calls), again):
            yield sample.time if isinstance(sample, Step) and sample.time is not None else at / calls, method, sample

    methods = program.methods
    order = sorted(samples, key=lambda name: (methods[name].borrowed_states, methods[name] is program.default))
    for _, method, sample in heapq.merge(*map(timed, order), key=lambda call: call[0]):
        for executor in executors if isinstance(sample, Step) and sample.restarts else ():
            executor.reset()
        yield method, sample


def check_types(tensors: Sequence[Tensor], values: Sequence[Value], subject: str) -> None:
    given, wanted = (
        ", ".join(str(Value(tuple(item.shape), item.dtype)) for item in items) or "no tensor"
        for items in (tensors, values)
    )
    if given != wanted:
        raise InputError(f"{subject} has {given}, where the program has {wanted}.")


def loop_steps(node: Node[Loop], operands: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """What a while_loop holds at each test of its condition."""
    for _ in range(MAX_LOOP_STEPS):
        yield operands
        if not run(node.attrs.cond_graph, operands)[0]:
            return
        operands = run(node.attrs.body_graph, operands)
    where = f" at {node.origin.source}" if node.origin.source else ""
    raise CheckError(f"The while_loop{where} has not ended after {MAX_LOOP_STEPS:,} steps. Count them in an integer.")


def _branch(node: Node[Branch], operands: Sequence[Tensor], evaluate: Evaluator) -> list[Tensor]:
    results = run(node.attrs.then_graph if operands[0] else node.attrs.else_graph, operands[1:], None, evaluate)
    return [tensor.reshape(value.shape) for tensor, value in zip(results, node.outputs, strict=True)]


def _call(node: Node[Call], *operands: Tensor) -> list[Tensor]:
    target = node.attrs.target
    if target.is_view or torch.Tag.view_copy in target.tags:  # Our values have no strides: a view is of row-major data.
        operands = tuple(x.clone(memory_format=torch.contiguous_format) for x in operands)
    args, kwargs = node.attrs.bind(operands)
    function = _top_k if target is torch.ops.aten.topk.default else target
    return [leaf for leaf in tree_leaves(function(*args, **kwargs)) if isinstance(leaf, Tensor)]


def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    """Quantized scores are often equal. PyTorch leaves their order open, and our runtime puts the first first."""
    return [y.narrow(dim, 0, k) if y.dim() else y for y in x.sort(stable=True, dim=dim, descending=largest)]


def _reinterpret(node: Node, x: Tensor) -> Tensor:
    if order := node.inputs[0].dim_order:
        return x.permute(order)
    order = node.output.dim_order or ()
    return x.permute([order.index(axis) for axis in range(len(order))])


def _convert(node: Node[Limits], x: Tensor) -> Tensor:
    (source,), result = node.inputs, node.output
    y = from_memory(encoded(decoded(to_memory(x, source), source), result), result)
    return y.clamp(*node.attrs.limits) if node.attrs.limits and node.op == "quantize" else y


_KERNELS: dict[str, Callable[..., Any]] = KERNELS | {
    "call": _call,
    "reinterpret": _reinterpret,
    "while_loop": lambda node, *operands: [*loop_steps(node, operands)][-1],
    "function": lambda node, x: node.attrs.fn(x),
    "sum": lambda node, x: x.sum(node.attrs.axes, keepdim=True) * node.attrs.factor,
    "to_integer": lambda node, x: quantized(x, node.attrs.quant, node.output.dtype),
    "from_integer": lambda node, x: dequantized(x, node.attrs.quant),
    "quantize": _convert,
    "dequantize": _convert,
}
