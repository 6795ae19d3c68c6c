"""Turns an exported program into our graph, in one run over real tensors.

The run folds constants, unrolls what has a fixed trip count, splits composite operators into those that the
caller keeps, and makes writes through views functional. That takes a fraction of the time of a second export.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx import GraphModule, Interpreter
from torch.fx import Node as FxNode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from arm.base.errors import ArmError, InputError
from arm.frontend.export import example_inputs
from arm.frontend.files import MAX_UNROLLED_STEPS
from arm.frontend.origins import origin_of
from arm.frontend.trace_complex import Pair, call_with_complex, involves_complex
from arm.frontend.trace_recorder import Keep, Recorder
from arm.ir.attributes import Loop
from arm.ir.graph import Graph, Node, Value
from arm.ir.program import Method


class _Runner(Interpreter):
    def __init__(self, module: GraphModule, recorder: Recorder) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.recorder, self.extra_traceback = recorder, False

    def run_node(self, node: FxNode) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        origin = origin_of(node)
        self.recorder.origin = origin if origin.source else replace(origin, source=self.recorder.origin.source)
        target: Any = node.target
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._control_flow(target.name(), args)
        if involves_complex(target, node.meta.get("val"), args):
            return call_with_complex(self.recorder, target, args, kwargs)
        self.recorder.steps.add(target, args)
        return target(*args, **kwargs)

    def _control_flow(self, name: str, args: tuple[Any, ...]) -> Any:
        if name == "cond":
            return self._cond(*args)
        if name == "while_loop":
            return self._while_loop(*args)
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            at = next(i for i, arg in enumerate(args) if isinstance(arg, GraphModule))
            if name == "wrap_with_autocast" and args[2]:
                raise self.recorder.refusal("torch.autocast is not supported: remove it, or cast by hand")
            return self._inline(args[at], args[at + 1 :])
        raise self.recorder.refusal(f"{name} is not supported: write it as a Python loop or with torch.cond")

    def _inline(self, module: GraphModule, operands: Iterable[Any]) -> Any:
        return _Runner(module, self.recorder).run(*operands)

    def _cond(self, predicate: Any, then: GraphModule, otherwise: GraphModule, operands: Sequence[Any]) -> Any:
        if self.recorder.is_constant(predicate):
            return self._inline(then if predicate else otherwise, operands)
        # Branches are pure, and an NPU runs both sooner than it hands a choice to the CPU and back.
        pairs = zip(self._inline(then, operands), self._inline(otherwise, operands))
        return tuple(torch.where(predicate.reshape(()).bool(), a, b) for a, b in pairs)

    def _while_loop(self, cond: GraphModule, body: GraphModule, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
        for _ in range(MAX_UNROLLED_STEPS):
            (goes_on,) = tree_leaves(self._inline(cond, (*carried, *extra)))
            if not self.recorder.is_constant(goes_on):
                return self._varying_loop(cond, body, carried, extra)
            if not goes_on:
                return carried
            carried = self._inline(body, (*carried, *extra))
        raise self.recorder.refusal(f"this while_loop takes more than {MAX_UNROLLED_STEPS} steps")

    def _varying_loop(self, cond: GraphModule, body: GraphModule, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
        """One call that holds both graphs. What they read from outside is carried too, unchanged."""
        if not all(isinstance(x, Tensor) for x in carried):
            raise self.recorder.refusal("this while_loop carries a Python number: make it a tensor")
        varies = [True] * len(carried) + [not self.recorder.is_constant(x) for x in extra]

        def graph_of(module: GraphModule) -> Graph:
            inner = Recorder(self.recorder.keep)
            arguments = [x.clone() if own else x for x, own in zip((*carried, *extra), varies)]
            inputs = [inner.add_input(x) for x in compress(arguments, varies)]
            with inner:
                outputs = [inner.read(y) for y in tree_leaves(_Runner(module, inner).run(*arguments))]
            return Graph(inputs, inner.nodes, outputs + inputs[len(carried) :] * (module is body)).pruned()

        operands = list(compress((*carried, *extra), varies))
        with _disable_current_modes():
            loop = Loop(graph_of(cond), graph_of(body))
            results = [x.clone() for x in operands]
        self.recorder.add_loop(operands, results, loop)
        return results[: len(carried)]


def _dim_order(tensor: Tensor) -> tuple[int, ...] | None:
    is_last = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return (0, 2, 3, 1) if is_last and not tensor.is_contiguous() else None


def _asks_for_channels_last(exported: ExportedProgram) -> bool:
    """Else an output is row-major, whatever strides a permutation has happened to leave it with."""
    given = (arg for node in exported.graph.nodes for arg in (*node.args, *node.kwargs.values()))
    orders = (node.kwargs.get("dim_order") for node in exported.graph.nodes)
    is_converted = any(map(_dim_order, exported.parameters()))  # By model.to(memory_format=...).
    return is_converted or any(arg is torch.channels_last for arg in given) or [0, 2, 3, 1] in orders


def buffers_of(exported: ExportedProgram) -> dict[str, Tensor]:
    """The tensors that the model holds, other than its parameters."""
    stored, held = {**exported.constants, **exported.state_dict}, (InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
    return {str(spec.target): stored[spec.target] for spec in exported.graph_signature.input_specs if spec.kind in held}


def trace(exported: ExportedProgram, keep: Keep, states: Mapping[str, str]) -> tuple[Method, list[str], list[str]]:
    """A graph of `call` nodes, with the buffers and the inputs that it changes. `states` names the state that each
    of some buffers is. What `keep` refuses is split where it can be.
    """
    recorder, stored = Recorder(keep), {**exported.constants, **exported.state_dict}
    examples, held = iter(example_inputs(exported)), buffers_of(exported)
    copies: dict[str, Tensor] = {}  # The buffers of one state are one tensor.
    buffers = {name: copies.setdefault(states.get(name, name), x.detach().clone()) for name, x in held.items()}
    arguments: list[Any] = []
    inputs: list[Value] = []
    given: dict[str, Tensor] = {}
    for spec in exported.graph_signature.input_specs:
        if spec.kind != InputKind.USER_INPUT:
            argument = buffers.get(str(spec.target), stored[spec.target])
        elif isinstance(spec.arg, TensorArgument):
            example = next(examples)
            if example.is_complex():
                raise InputError(f"The input {spec.arg.name} is complex. Pass its view_as_real, and convert it inside.")
            order = _dim_order(example)
            argument = example.detach().clone(memory_format=torch.channels_last if order else torch.contiguous_format)
            inputs.append(recorder.add_input(argument, order))
            given[spec.arg.name] = argument
        else:
            argument = getattr(spec.arg, "value", None)
        arguments.append(argument)
    keeps_layout = any(value.dim_order for value in inputs) or _asks_for_channels_last(exported)
    loads = {state: recorder.add_input(copies[state]) for state in dict.fromkeys(states.values())}
    with recorder:
        results = _Runner(exported.graph_module, recorder).run(*arguments)
        outputs, orders = [], []
        for out, result in zip(exported.graph_signature.output_specs, results, strict=True):
            if out.kind == OutputKind.BUFFER_MUTATION:
                buffers[str(out.target)].copy_(result)
            elif isinstance(result, Pair):
                raise InputError("The model returns a complex tensor. Return torch.view_as_real of it.")
            elif out.kind == OutputKind.USER_INPUT_MUTATION:
                given[str(out.target)].copy_(result)
            elif out.kind == OutputKind.USER_OUTPUT and isinstance(result, Tensor):
                outputs.append(recorder.read(result))
                orders.append(_dim_order(result) if keeps_layout else None)
        stores = [recorder.read(copies[state]) for state in loads]
        written = {name: recorder.read(x) for name, x in given.items() if recorder.was_written(x)}
    graph = Graph([*inputs, *loads.values()], recorder.nodes, outputs + stores).pruned()
    for name, value in written.items():
        if name != next(iter(given)) or not _is_scratch(Graph(graph.inputs, recorder.nodes, [value]).pruned(), graph):
            where = f"{value.node.origin.source}: the" if value.node and value.node.origin.source else "The"
            raise InputError(
                f"{where} model writes to its input {name}, and a program's caller would not see that. Work on "
                f"{name}.clone(), and return it if the caller needs it; or keep it as state, with register_buffer."
            )
    changed = [name for name, x in buffers.items() if recorder.was_written(x)]
    return Method(graph, tuple(loads), tuple(orders)), changed, list(written)


def _is_scratch(write: Graph, whole: Graph) -> bool:
    """Whether the first input's new value is only a step on the way to the outputs, as in `x /= 255`."""
    copies, read = (torch.ops.aten.clone.default, torch.ops.aten.expand.default), {*write.users(), *write.outputs}
    steps = {node for node in write.nodes if node.op != "call" or node.attrs.target not in copies}
    return read.intersection(write.inputs) == {write.inputs[0]} and steps <= set(whole.nodes)


def split(node: Node, run: Callable[[list[Tensor]], Any], keep: Keep) -> Graph | None:
    """What `run` does to a node's operands, as calls that `keep` takes, over inputs in the place of the node's own."""
    recorder = Recorder(keep)
    recorder.origin = node.origin
    with torch.inference_mode():
        # Ones divide anything, and zeros index anything.
        fill = not any(word in node.origin.op for word in ("index", "gather", "scatter", "embedding", "take"))
        operands = [torch.full(v.shape, fill, dtype=v.dtype) if v.data is None else v.data for v in node.inputs]
        inputs = [recorder.add_input(x) for x, value in zip(operands, node.inputs) if value.data is None]
        try:
            with recorder:
                outputs = [recorder.read(y) for y in tree_leaves(run(operands)) if isinstance(y, Tensor)]
        except ArmError:
            return None
    return Graph(inputs, recorder.nodes, outputs).pruned()
