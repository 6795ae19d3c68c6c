"""Runs an ONNX graph, node by node, as the torch calls of the operator table."""

import inspect
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from typing import Any

import onnx
import torch
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from arm.base.errors import InputError
from arm.frontend.arrays import first_line
from arm.frontend.files import MAX_INPUT_BYTES, check_operator_count
from arm.frontend.imported import Steps
from arm.frontend.onnx.entries import DTYPES, Entry, Invalid, require
from arm.frontend.onnx.operators import OPERATORS
from arm.frontend.onnx.reading import checked_type, name_of, opset_of

_TYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
# Beyond these, some attributes crash ONNX's inference.
_COUNTS = "blocksize dilations group kernel_shape kv_num_heads num_outputs q_num_heads size strides"
_RANGES = dict.fromkeys(_COUNTS.split(), range(1, 1 << 20)) | {"axis": range(-64, 64)}
_MAX_DEPTH = 32
_MAX_SHAPE_DATA = 64  # A longer constant says nothing about a shape.


@cache
def _parameters(entry: Entry) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(entry).parameters


@dataclass(frozen=True)
class Scope:
    steps: Steps
    functions: Mapping[tuple[str, str, str], FunctionProto]
    opset: int
    weights: dict[int, tuple[TensorProto, Tensor]]  # Each is converted once, for all runs.
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # Of the function that is running.
    callers: tuple[str, ...] = ()
    counter: "count[int]" = field(default_factory=count)

    def run(self, graph: GraphProto, *inputs: Any) -> tuple[Any, ...]:
        """It sees the values of the graphs around it."""
        values = {each.name: self._tensor(each) for each in graph.initializer}
        values |= zip([each.name for each in graph.input if each.name not in values], inputs, strict=True)
        return replace(self, values=self.values.new_child(values))._body(graph.node, [y.name for y in graph.output])

    def _body(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> tuple[Any, ...]:
        for node in nodes:
            check_operator_count(self.steps.file, next(self.counter))
            name = name_of(node)
            with self.steps.node(node.op_type, "/".join((*self.callers, name))):
                results = self._node(self._with_attributes(node), name)
                results = results if isinstance(results, tuple) else (results,)
                require(not any(node.output[len(results) :]), f"only {len(results)} of its outputs are supported")
                self.values.update(zip(node.output, results))
        return tuple(map(self._value, outputs))

    def _value(self, name: str) -> Any:
        if name not in self.values:
            raise InputError(f"{self.steps.file}: it reads {name} before any node gives that. Is the file damaged?")
        return self.values[name]

    def _tensor(self, proto: TensorProto) -> Tensor:
        what = f"{self.steps.file}: the tensor {proto.name}".rstrip()
        checked_type(proto.data_type, what)
        if id(proto) not in self.weights:
            try:
                self.weights[id(proto)] = proto, torch.from_numpy(numpy_helper.to_array(proto).copy())
            except Exception as error:
                raise InputError(f"{what} is damaged ({first_line(error)}). Export the model again.") from error
        return self.weights[id(proto)][1]

    def _with_attributes(self, node: NodeProto) -> NodeProto:
        """With the function's own in the place of references to them."""
        if not any(each.ref_attr_name for each in node.attribute):
            return node
        bound = NodeProto()
        bound.CopyFrom(node)
        del bound.attribute[:]
        for each in node.attribute:
            if found := self.attributes.get(each.ref_attr_name) if each.ref_attr_name else each:
                bound.attribute.append(found)
                bound.attribute[-1].name = each.name
        return bound

    def _node(self, node: NodeProto, name: str) -> Any:
        inputs = [self._value(each) if each else None for each in node.input]
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, node, name, inputs)
        require(node.op_type in OPERATORS, "it is not supported")
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        if node.op_type == "Range":  # Runtimes take any single element, and ONNX's own functions rely on that.
            inputs = [x if x is None else x.reshape(()) for x in inputs]
        if node.op_type not in ("Constant", "If", "Loop", "Scan") and not any(isinstance(x, list) for x in inputs):
            self._check(schema, node, inputs)
        if entry := OPERATORS[node.op_type]:
            return self._apply(entry, node, inputs)
        function = FunctionProto.FromString(_definition(schema, node, inputs))
        function.attribute_proto.extend(each.default_value for each in schema.attributes.values())
        return self._call(function, node, name, inputs)

    def _check(self, schema: onnx.defs.OpSchema, node: NodeProto, inputs: Sequence[Tensor | None]) -> None:
        """ONNX's own rules say whether the node is valid, and how large its results are before any memory is taken."""
        for each in (each for each in node.attribute if each.name in _RANGES):
            require(
                all(n in _RANGES[each.name] for n in each.ints or [each.i]),
                f"its attribute {each.name} is out of range",
            )
        given = {name: x for name, x in zip(node.input, inputs) if x is not None}
        small = {name: x for name, x in given.items() if x.numel() <= _MAX_SHAPE_DATA and self.steps.is_constant(x)}
        data = {
            name: helper.make_tensor(name, _TYPE_NUMBERS[x.dtype], x.shape, x.flatten().tolist())
            for name, x in small.items()
        }
        types = {name: _type_of(x) for name, x in given.items()}
        if (to := next((each.i for each in node.attribute if each.name == "to"), None)) is not None:
            checked_type(to, f"{self.steps.recorder.origin.source}: the result of this {node.op_type}")
        try:
            results = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            shapes = ", ".join(str(list(x.shape)) for x in given.values())
            cause = first_line(error).rpartition("Error] ")[2].rstrip(". ")
            source = self.steps.recorder.origin.source
            raise Invalid(f"{source}: this {node.op_type} is not valid for inputs of {shapes}: {cause}.") from error
        for result in results.values():
            shape = [each.dim_value for each in result.tensor_type.shape.dim]
            require(4 * math.prod(shape) <= MAX_INPUT_BYTES, f"its result has the shape {shape}, which is too large")

    def _apply(self, entry: Entry, node: NodeProto, inputs: list[Any]) -> Any:
        parameters = _parameters(entry)
        named = {each.name: self._attribute(each) for each in node.attribute}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for name in named:
            require(takes_any or name in parameters, f"its attribute {name} is not supported")
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        fixed = [
            (at, name) for at, (name, each) in enumerate(parameters.items()) if each.kind is each.POSITIONAL_OR_KEYWORD
        ]
        for (_, name), x in zip(fixed, inputs[fixed[0][0] :] if fixed else ()):
            if x is not None:
                named[name] = self.steps.numbers(x, name)
        tensors = [x for at, x in enumerate(inputs) if at not in dict(fixed)]
        context = {"opset": self.opset, "outputs": max(at + 1 for at, name in enumerate(node.output) if name or not at)}
        return entry(*tensors, **named, **{key: value for key, value in context.items() if key in parameters})

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, GraphProto):
            return partial(self.run, value)
        if isinstance(value, TensorProto):
            return self._tensor(value)
        if attribute.type == AttributeProto.STRINGS:
            return [each.decode() for each in value]
        return value.decode() if isinstance(value, bytes) else value

    def _call(self, function: FunctionProto, node: NodeProto, name: str, inputs: list[Any]) -> tuple[Any, ...]:
        require(len(self.callers) < _MAX_DEPTH, "its functions call each other too deeply")
        require(len(inputs) <= len(function.input), "it has more inputs than its function takes")
        values = ChainMap({**dict.fromkeys(function.input), **dict(zip(function.input, inputs))})
        attributes = {each.name: each for each in (*function.attribute_proto, *node.attribute)}
        inner = replace(self, values=values, attributes=attributes, callers=(*self.callers, name))
        wanted = [own if used else "" for own, used in zip(function.output, node.output)]
        values[""] = None
        return replace(inner, opset=opset_of(function) or self.opset)._body(function.node, wanted)


def _type_of(x: Tensor | None) -> onnx.TypeProto:
    return onnx.TypeProto() if x is None else helper.make_tensor_type_proto(_TYPE_NUMBERS[x.dtype], x.shape)


def _definition(schema: Any, node: NodeProto, inputs: Sequence[Tensor | None]) -> Any:
    if schema.has_function:
        return schema.function_body.SerializeToString()
    types = [_type_of(x).SerializeToString() for x in inputs]
    return schema.get_context_dependent_function(node.SerializeToString(), types)
