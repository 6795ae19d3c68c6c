"""Writes a Program as an ExecuTorch .pte file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from arm.base.options import Options
from arm.base.target import Family
from arm.formats import container, kernels
from arm.formats.flatbuffer import Table
from arm.formats.memory_plan import Block, plan_memory
from arm.formats.tensors import (
    DTYPE_CODES,
    dim_order,
    inputs_of,
    is_contiguous,
    outputs_of,
    quantize_arguments,
    table_of,
    to_bytes,
)
from arm.ir.graph import Graph, InputRef, Node, Value
from arm.ir.program import Program

# Compile specs of ours, each a u32 that is left out when it is 0.
INPUT_COUNT = "input_count"
FAST_SCRATCH_BYTES = "fast_scratch_bytes"

_BEFORE_FIRST_STEP = -1
_SCALAR_KINDS = {bool: "Bool", int: "Int", float: "Double", str: "String"}
_LIST_KINDS = {
    "bool": "BoolList",
    "int": "IntList",
    "float": "DoubleList",
    "Tensor": "TensorList",
    "Optional[Tensor]": "OptionalTensorList",
}
_CORTEX_M_TYPES = (torch.int8, torch.int16)


@dataclass(frozen=True)
class Pte:
    data: bytes
    planned_bytes: int  # The arena of its inputs, outputs, states and temporaries.
    kernels: tuple[str, ...] = ()  # Those that it needs, such as "aten::add.out".


@dataclass(eq=False)
class _Tensor:
    """A tensor of the file. Those that share a block are views of each other, and a constant has none."""

    index: int
    type: Value
    block: Block | None


def write_pte(program: Program, options: Options) -> Pte:
    target = options.target
    on_cortex_m = target.family is Family.CORTEX_M or (target.is_ethos_u and not options.direct_drive)
    method = _Method(on_cortex_m)
    plan = method.forward(program)
    plans = [plan, *(_constant_method(name, value) for name, value in _scale_methods(program).items())]
    data = container.pack(plans, method.payloads, list(method.constants), list(method.initial_states))
    return Pte(data, plan["non_const_buffer_sizes"][1], tuple(method.operators))


def instruction_nodes(program: Program) -> list[Node | None]:
    """The node that each instruction of the file stands for. A copy that the writer adds has none."""
    method = _Method(on_cortex_m=False)
    method.forward(program)
    return [method.sources.get(step) for step in range(len(method.steps))]


def compile_specs(node: Node) -> dict[str, bytes]:
    """Those of a delegate node: its backend's, and ours."""
    delegate = node.attrs["delegate"]
    counts = {INPUT_COUNT: len(node.inputs), FAST_SCRATCH_BYTES: delegate.fast_scratch_bytes}
    return delegate.compile_specs | {key: count.to_bytes(4, "little") for key, count in counts.items() if count}


def _scale_methods(program: Program) -> dict[str, float | int]:
    """The constant methods that describe quantized inputs and outputs."""
    methods: dict[str, float | int] = {}
    for side, values in (("input", inputs_of(program)), ("output", outputs_of(program))):
        for i, value in enumerate(values):
            if value.quant:
                methods[f"{side}{i}_scale"] = float(value.quant.scale)
                methods[f"{side}{i}_zp"] = int(value.quant.zero_point)
    return methods


def _constant_method(name: str, value: float | int) -> Table:
    return _plan(name, [(_SCALAR_KINDS[type(value)], {"value": value})], [], [0], [])


def _plan(name: str, values: list[Any], inputs: list[int], outputs: list[int], steps: list[Any]) -> Table:
    return {
        "name": name,
        "container_meta_type": {"encoded_inp_str": "", "encoded_out_str": ""},
        "values": [{"val": value} for value in values],
        "inputs": inputs,
        "outputs": outputs,
        "chains": [{"inputs": inputs, "outputs": outputs, "instructions": [{"instr_args": step} for step in steps]}],
        "operators": [],
        "delegates": [],
        "non_const_buffer_sizes": [0],
    }


def _number_as_value(number: complex, beside: torch.dtype) -> Value:
    dtype = torch.result_type(torch.empty(0, dtype=beside), number)
    if dtype in (torch.float16, torch.bfloat16):
        dtype = torch.float32  # As PyTorch computes them; the number may not fit 16 bits.
    return Value.constant(torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None).to(dtype))


def _intern(table: dict[Any, int], key: Any) -> int:
    return table.setdefault(key, len(table))


class _Method:
    """Turns a graph into the values and instructions of one method."""

    def __init__(self, on_cortex_m: bool) -> None:
        self.on_cortex_m = on_cortex_m
        self.values: list[tuple[str, Table]] = []
        self.steps: list[tuple[str, Table]] = []
        self.sources: dict[int, Node] = {}
        self.delegates: list[Table] = []
        self.operators: dict[str, int] = {}
        self.payloads: dict[bytes, int] = {}
        self.constants: dict[bytes, int] = {}
        self.initial_states: dict[bytes, int] = {}
        self.literals: dict[str, int] = {}
        self.tensors: list[_Tensor] = []
        self.held: dict[Value, tuple[_Tensor, ...]] = {}  # One tensor for each dim order that it was needed in.

    def forward(self, program: Program) -> Table:
        graph, count = program.graph, len(program.states)
        given = [self._planned(value, _BEFORE_FIRST_STEP) for value in graph.inputs]
        inputs, states = given[: len(given) - count], given[len(given) - count :]
        for state, initial in zip(states, program.states):
            data = to_bytes(initial.to(state.type.dtype), state.type)
            self.values[state.index][1]["data_buffer_idx"] = _intern(self.initial_states, data) + 1
        wanted = [*outputs_of(program), *(state.type for state in states)]
        results = self._graph(graph, given, wanted)

        # What a state held must be saved if it is needed after the state has changed.
        updates = zip(states, results[len(results) - count :])
        changing = {state.block for state, new in updates if new.block is not state.block}
        results = [self._copy(r, self._planned(r.type)) if r.block in changing else r for r in results]
        outputs = results[: len(results) - count]
        self._store(results[len(results) - count :], states, [(state.block or Block(0, 0, 0)).last for state in states])
        self._use([*outputs, *states])

        offsets, size = plan_memory(list(dict.fromkeys(tensor.block for tensor in self.tensors if tensor.block)))
        for tensor in self.tensors:
            if tensor.block:
                high, low = divmod(offsets[tensor.block], 1 << 32)
                where = {"memory_id": 1, "memory_offset_low": low, "memory_offset_high": high}
                self.values[tensor.index][1]["allocation_info"] = where
        names = (name.partition(".") for name in self.operators)
        return _plan("forward", self.values, [t.index for t in inputs], [t.index for t in outputs], self.steps) | {
            "operators": [{"name": name, "overload": overload} for name, _, overload in names],
            "delegates": self.delegates,
            "non_const_buffer_sizes": [0, size],
        }

    def _graph(self, graph: Graph, inputs: Sequence[_Tensor], wanted: Sequence[Value]) -> list[_Tensor]:
        """Emits the nodes, and gives the outputs in the dim orders of `wanted`."""
        outer = self.held
        self.held = {value: (tensor,) for value, tensor in zip(graph.inputs, inputs, strict=True)}
        emitters = {"call": self._call, "delegate": self._delegate, "cond": self._cond}
        emitters |= {"quantize": self._requantize, "dequantize": self._requantize}
        for node in graph.pruned().nodes:
            start, results = len(self.steps), emitters[node.op](node)
            if len(self.steps) > start:
                self.sources.setdefault(len(self.steps) - 1, node)
            self.held.update((value, (tensor,)) for value, tensor in zip(node.outputs, results, strict=True))
        outputs = [self._laid(value, dim_order(like)) for value, like in zip(graph.outputs, wanted, strict=True)]
        self.held = outer
        return outputs

    def _delegate(self, node: Node) -> list[_Tensor]:
        delegate = node.attrs["delegate"]
        inputs = [self._laid(value, dim_order(value)) for value in node.inputs]
        outputs = [self._planned(value) for value in node.outputs]
        self._step("DelegateCall", {"delegate_index": len(self.delegates)}, [*inputs, *outputs])
        specs = [{"key": key, "value": value} for key, value in compile_specs(node).items()]
        processed = {"index": _intern(self.payloads, bytes(delegate.payload))}
        self.delegates.append({"id": delegate.backend, "processed": processed, "compile_specs": specs})
        return outputs

    def _requantize(self, node: Node) -> list[_Tensor]:
        (value,) = node.inputs
        assert value.shape == node.output.shape
        args: list[Any] = list(quantize_arguments(node))
        # The stock cortex_m kernels take no other types.
        namespace = "cortex_m" if self.on_cortex_m and args[-1] in _CORTEX_M_TYPES else "quantized_decomposed"
        if (namespace, node.op) == ("quantized_decomposed", "dequantize"):
            args.append(None)  # out_dtype
        source, result = self._laid(value, dim_order(value)), self._planned(node.output)
        self._kernel(f"{namespace}::{node.op}_per_tensor.out", [source, *args, result, result])
        return [result]

    def _cond(self, node: Node) -> list[_Tensor]:
        predicate, *operands = (self._any(value) for value in node.inputs)
        if predicate.type.dtype != torch.bool:
            predicate = self._convert(predicate, Value(predicate.type.shape, torch.bool))
        self._use([predicate])
        outputs = [self._planned(value, len(self.steps) + 1) for value in node.outputs]
        jumps, ends = [], []
        for condition, branch in ((predicate, "then_graph"), (False, "else_graph")):
            jumps.append({"cond_value_index": self._index(condition)})
            self.steps.append(("JumpFalseCall", jumps[-1]))
            start = len(self.steps) - 1
            self._store(self._graph(node.attrs[branch], operands, node.outputs), outputs, [start] * len(outputs))
            ends.append(len(self.steps))
        jumps[0]["destination_instruction"], jumps[1]["destination_instruction"] = ends[0] + 1, ends[1]
        return outputs

    def _call(self, node: Node) -> list[_Tensor]:
        target = node.attrs["target"]
        if target in kernels.COPIES:
            return [self._convert(self._any(node.inputs[0]), node.output)]
        if target in kernels.RESHAPES:
            return [self._view(self._laid(node.inputs[0]), replace(node.output, dim_order=None))]

        # Most portable kernels take only row-major tensors. Pointwise ones take any order that all of them share.
        orders = {dim_order(value) for value in (*node.inputs, *node.outputs)}
        order = orders.pop() if len(orders) == 1 and torch.Tag.pointwise in target.tags else None
        kernel = kernels.kernel_of(target)
        given = dict(zip((formal.name for formal in target._schema.arguments), node.attrs["args"]))
        given |= node.attrs["kwargs"]
        args = [self._argument(node, f, given.get(f.name, f.default_value), order) for f in kernel.arguments]
        outputs = [self._planned(replace(value, dim_order=order)) for value in node.outputs]
        returns_list = isinstance(target._schema.returns[0].type, torch.ListType)
        returned = outputs[0] if len(outputs) == 1 and not returns_list else ("TensorList", outputs)
        self._kernel(kernel.name, [*args, *([returned] if returns_list else outputs), returned])
        return outputs

    def _argument(self, node: Node, formal: Any, given: Any, order: tuple[int, ...] | None) -> Any:
        """An argument of a call in the form that `_index` takes, with the type that its schema asks for."""

        def convert(kind: Any, item: Any) -> Any:
            if item is None or isinstance(item, torch.memory_format | torch.layout | torch.device):
                return None
            if isinstance(item, InputRef):
                tensor = self._laid(node.inputs[item.index], order)
                if node.attrs["target"] is torch.ops.aten.where.self and formal.name != "condition":
                    # Its kernel promotes a tensor of rank 0 like any other, and then refuses the output's type.
                    return self._convert(tensor, replace(tensor.type, dtype=node.output.dtype))
                return tensor
            if isinstance(kind, torch.OptionalType):
                return convert(kind.getElementType(), item)
            if isinstance(kind, torch.ListType):
                items = item if isinstance(item, list | tuple) else [item] * (formal.N or 1)
                element = kind.getElementType()
                return _LIST_KINDS[str(element)], [convert(element, each) for each in items]
            if isinstance(kind, torch.TensorType):  # A number in the place of a tensor, as in x * 2.
                return self._constant(_number_as_value(item, [*node.inputs, *node.outputs][0].dtype))
            return {"float": float, "bool": bool}.get(str(kind), lambda same: same)(item)

        return convert(formal.type, given)

    def _store(self, results: Sequence[_Tensor], homes: Sequence[_Tensor], busy_until: Sequence[int]) -> None:
        """Puts each result in its home. One made after its home's last use is made there, and the others are copied."""
        copies = []
        for result, home, step in zip(results, homes, busy_until, strict=True):
            block = result.block
            if block is home.block:
                continue
            if block and home.block and block.first > step and all(block is not other.block for other in homes):
                home.block.last = max(home.block.last, block.last)
                for tensor in self.tensors:
                    tensor.block = home.block if tensor.block is block else tensor.block
            else:
                copies.append((result, home))
        for result, home in copies:
            self._copy(result, home)

    def _copy(self, source: _Tensor, destination: _Tensor) -> _Tensor:
        self._kernel(kernels.COPY, [destination, source, False, destination])
        return destination

    def _any(self, value: Value) -> _Tensor:
        """The tensor that holds a value, in whatever dim order it was made."""
        return self.held[value][0] if value in self.held else self._laid(value)

    def _laid(self, value: Value, order: tuple[int, ...] | None = None) -> _Tensor:
        """The tensor that holds a value in a dim order, by default row-major."""
        wanted, held = replace(value, dim_order=order), self.held.get(value, ())
        for tensor in held:
            if dim_order(tensor.type) == dim_order(wanted):
                return tensor
        self.held[value] = (*held, self._convert(held[0], wanted) if held else self._constant(wanted))
        return self.held[value][-1]

    def _convert(self, source: _Tensor, wanted: Value) -> _Tensor:
        """`source` in another type or dim order; a copy only if its bytes differ."""
        same_type = source.type.dtype == wanted.dtype
        if same_type and dim_order(source.type) == dim_order(wanted):
            return source
        if same_type and is_contiguous(source.type) and is_contiguous(wanted):
            return self._view(source, wanted)
        result = self._planned(wanted)
        name = kernels.CLONE_DIM_ORDER if same_type else kernels.TO_DIM_ORDER
        self._kernel(name, [source, False, ("IntList", list(dim_order(wanted))), result, result])
        return result

    def _view(self, source: _Tensor, value: Value) -> _Tensor:
        return self._tensor(value, source.block, 0 if source.block else self.values[source.index][1]["data_buffer_idx"])

    def _constant(self, value: Value) -> _Tensor:
        assert value.data is not None, "a value is used before it is made"
        if not value.numel:
            return self._planned(value)
        return self._tensor(value, None, _intern(self.constants, to_bytes(value.data.to(value.dtype), value)) + 1)

    def _planned(self, value: Value, first: int | None = None) -> _Tensor:
        """A tensor with memory of its own, from step `first` on: by default the next."""
        first = len(self.steps) if first is None else first
        return self._tensor(value, Block(value.nbytes, first, first))

    def _tensor(self, value: Value, block: Block | None, buffer: int = 0) -> _Tensor:
        self.tensors.append(_Tensor(len(self.values), value, block))
        self.values.append(("Tensor", table_of(value) | {"data_buffer_idx": buffer}))
        return self.tensors[-1]

    def _kernel(self, name: str, args: list[Any]) -> None:
        self._step("KernelCall", {"op_index": _intern(self.operators, name)}, args)

    def _step(self, kind: str, table: Table, args: list[Any]) -> None:
        self._use([item for arg in args for item in (arg[1] if isinstance(arg, tuple) else [arg])])
        self.steps.append((kind, table | {"args": [self._index(arg) for arg in args]}))

    def _use(self, items: Sequence[Any]) -> None:
        """Keeps the tensors among `items` alive through the next step."""
        for item in items:
            if isinstance(item, _Tensor) and item.block:
                item.block.last = max(item.block.last, len(self.steps))

    def _index(self, item: Any) -> int:
        """The place among the method's values of a tensor, a scalar, None or a pair (kind of list, items)."""
        if isinstance(item, _Tensor):
            return item.index
        if isinstance(item, tuple):
            kind, item = item
            if kind not in ("DoubleList", "BoolList"):
                item = [-1 if each is None else self._index(each) for each in item]
        else:
            item = DTYPE_CODES[item] if isinstance(item, torch.dtype) else item
            kind = "Null" if item is None else _SCALAR_KINDS[type(item)]
        if (key := f"{kind} {item!r}") not in self.literals:
            self.literals[key] = len(self.values)
            self.values.append((kind, {"value": item}))
        return self.literals[key]
