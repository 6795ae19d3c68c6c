"""Programs for the tests of this package, made without the compiler."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from arm.formats import container
from arm.ir.attributes import Call, InputRef, Limits
from arm.ir.graph import Graph, Node, Quant, Value
from arm.ir.interpreter import Executor, RunDelegate, evaluate
from arm.ir.program import Delegate, DelegateCall, Method, Program, State

aten = torch.ops.aten


def call(target: Any, *args: Any, dim_order: tuple[int, ...] | None = None) -> Value:
    """The output of a new node that calls `target` on Values and other arguments."""
    result = target(*tree_map_only(Value, lambda value: torch.ones(value.shape, dtype=value.dtype), args))
    return _call(target, args, {}, [Value(tuple(result.shape), result.dtype, dim_order=dim_order)]).output


def graph_of(inputs: list[Value], outputs: list[Value]) -> Graph:
    nodes: dict[Node, None] = {}

    def visit(value: Value) -> None:
        if value.node and value.node not in nodes:
            for operand in value.node.inputs:
                visit(operand)
            nodes[value.node] = None

    for output in outputs:
        visit(output)
    return Graph(inputs, list(nodes), outputs)


def stateful(graph: Graph, initial: Sequence[torch.Tensor]) -> Program:
    """The graph's last inputs are states, and its last outputs their next values."""
    loads = graph.inputs[len(graph.inputs) - len(initial) :]
    states = {f"state{i}": State(f"state{i}", first, load.quant) for i, (first, load) in enumerate(zip(initial, loads))}
    return Program({"forward": Method(graph, tuple(states))}, states)


def executor(program: Program, run_delegate: RunDelegate) -> Executor:
    return Executor(program, partial(evaluate, run_delegate=run_delegate))


def kernels_of(pte: bytes) -> tuple[str, ...]:
    operators = (each for plan in container.unpack(pte)["execution_plan"] for each in plan["operators"])
    return tuple(dict.fromkeys(f"{each['name']}.{each['overload']}".rstrip(".") for each in operators))


def accumulator(backend: str = "Adder", payload: bytes = b"adds its inputs") -> Program:
    """A program with a state, a delegate, a float input, and a quantized output beside a float one."""
    quant = Quant(0.25, -3)
    x, total = Value((2, 4), torch.float32), Value((2, 4), torch.float32)
    integers = tuple(Node("quantize", (v,), (Value((2, 4), torch.int8, quant),), Limits()).output for v in (x, total))
    delegate = Delegate(backend, None, payload, {"target": b"any"}, fast_scratch_bytes=64)
    added = Node("delegate", integers, (Value((2, 4), torch.int8, quant),), DelegateCall(delegate)).output
    new_total = Node("dequantize", (added,), (Value((2, 4), torch.float32),), Limits()).output
    doubled = call(aten.mul.Tensor, new_total, 2)
    return stateful(graph_of([x, total], [added, doubled, new_total]), [torch.ones(2, 4)])


def add_quantized(delegate: Delegate, inputs: list[torch.Tensor], outputs: Any) -> list[torch.Tensor]:
    """Runs the delegate of `accumulator`."""
    return [inputs[0] + inputs[1] + 3]


def traced(function: Any, *inputs: torch.Tensor) -> Program:
    """A function of tensors as calls of core ATen operators, with the dim orders that PyTorch chooses."""
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, *args: function(*args)})()
    exported = torch.export.export(module, inputs).run_decompositions()
    return Program.of(_imported(exported.graph_module))


def _imported(module: torch.fx.GraphModule) -> Graph:
    graph = Graph([], [], [])
    known: dict[torch.fx.Node, Any] = {}
    for node in module.graph.nodes:
        args, kwargs = torch.fx.map_arg((node.args, dict(node.kwargs)), known.__getitem__)
        examples = [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]
        values = [Value(tuple(t.shape), t.dtype, dim_order=_dim_order(t)) for t in examples]
        known[node] = values[0] if isinstance(node.meta.get("val"), torch.Tensor) else values
        if node.op == "placeholder":
            graph.inputs += values
        elif node.op == "output":
            graph.outputs += args[0]
        elif node.target is operator.getitem:
            known[node] = args[0][args[1]]
        elif values:
            graph.nodes.append(_call(node.target, args, kwargs, values))
    return graph


def _dim_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    channels_last = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return (0, 2, 3, 1) if channels_last else None


def _call(target: Any, args: Any, kwargs: Any, outputs: list[Value]) -> Node:
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Value)]
    args, kwargs = tree_map_only(Value, lambda value: InputRef(inputs.index(value)), (args, kwargs))
    return Node("call", tuple(inputs), tuple(outputs), Call(target, args, kwargs))
