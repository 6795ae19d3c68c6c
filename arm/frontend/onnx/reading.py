"""Reads an ONNX file with its external data, and refuses one that cannot be imported."""

import math
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper, version_converter

from arm.base.errors import InputError
from arm.base.isolate import isolated
from arm.frontend.arrays import first_line
from arm.frontend.files import MAX_MODEL_BYTES, check_operator_count
from arm.frontend.imported import refuse_unknown
from arm.frontend.onnx.entries import DTYPES, require
from arm.frontend.onnx.operators import OPERATORS

STANDARD = ("", "ai.onnx")
_FIRST_OPSET = 11
_NOT_QDQ = {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}


def load(path: Path) -> ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except Exception as error:
        raise InputError(f"{path}: it is truncated, or it is not an ONNX file. Copy or export it again.") from error
    opset = opset_of(model)
    if not model.graph.output or not opset:
        _check_operators(model, path)  # One that has only another domain's is whole.
        raise InputError(f"{path}: it lacks a graph or an opset, so it is truncated or not an ONNX file.")
    if opset > (last := onnx.defs.onnx_opset_version()):
        raise InputError(f"{path}: it has opset {opset}, and onnx knows up to {last}. Export it with an older one.")
    _load_tensors(model, path)
    if opset < _FIRST_OPSET:
        try:
            old, model = model, isolated(partial(version_converter.convert_version, model, _FIRST_OPSET))[0]
            require(all(each in model.graph.input for each in old.graph.input), "its inputs would change")
        except Exception as error:
            _check_operators(model, path)
            cause = f"it has opset {opset}, which onnx cannot convert ({first_line(error)})"
            raise InputError(f"{path}: {cause}. Export it with opset {_FIRST_OPSET} or later.") from error
    _check_operators(model, path)
    return model


def opset_of(owner: ModelProto | FunctionProto) -> int:
    return max((each.version for each in owner.opset_import if each.domain in STANDARD), default=0)


def functions_of(model: ModelProto) -> dict[tuple[str, str, str], FunctionProto]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def checked_type(number: int, what: str) -> int:
    if number not in DTYPES:
        name = TensorProto.DataType.Name(number).lower() if number in TensorProto.DataType.values() else number
        known = ", ".join(str(each).removeprefix("torch.") for each in DTYPES.values())
        raise InputError(f"{what} has the type {name}, which is not supported. Export the model with these: {known}.")
    return number


def name_of(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def nodes_in(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """With those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g.node)


def _check_operators(model: ModelProto, path: Path) -> None:
    uncalled, nodes, unknown = functions_of(model), list(nodes_in(model.graph.node)), set[str]()
    known = set(uncalled)
    for node in nodes:  # It grows.
        if (key := (node.domain, node.op_type, node.overload)) in uncalled:
            nodes += nodes_in(uncalled.pop(key).node)
        elif key not in known and (node.domain not in STANDARD or node.op_type not in OPERATORS):
            unknown.add(f"{node.domain}.{node.op_type}".lstrip("."))
    fix = "Export the model without them, and do their work in the application."
    if unknown & _NOT_QDQ:
        fix = "It is quantized, but not in QDQ form. Give the float model, or quantize that statically as QDQ."
    refuse_unknown(path, unknown, fix)
    check_operator_count(str(path), len(nodes))


def _load_tensors(model: ModelProto, path: Path) -> None:
    nodes = [node for owner in (model.graph, *model.functions) for node in nodes_in(owner.node)]
    attributes = [each for node in nodes for each in node.attribute]
    attributes += [each for function in model.functions for each in function.attribute_proto]
    graphs: list[GraphProto] = [model.graph, *(each.g for each in attributes)]
    if any(graph.sparse_initializer for graph in graphs):
        raise InputError(f"{path}: it has sparse weights, which are not supported. Export it with dense ones.")
    tensors, total = [each.t for each in attributes if each.HasField("t")], 0
    for tensor in (*tensors, *(each for graph in graphs for each in graph.initializer)):
        what = f"{path}: the tensor {tensor.name}".rstrip()
        size = math.prod(tensor.dims) * (DTYPES[tensor.data_type].itemsize if tensor.data_type in DTYPES else 0)
        if min(tensor.dims, default=0) < 0 or (total := total + size) > MAX_MODEL_BYTES:
            limit = f"a model's weights may have up to {MAX_MODEL_BYTES >> 30} GiB"
            raise InputError(f"{what} has the shape {list(tensor.dims)}, and {limit}. Is the file damaged?")
        if external_data_helper.uses_external_data(tensor):
            checked_type(tensor.data_type, what)
            tensor.raw_data = _external(tensor, size, path.parent, what)
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]


def _external(tensor: TensorProto, size: int, folder: Path, what: str) -> bytes:
    fields = {each.key: each.value for each in tensor.external_data}
    location = fields.get("location", "")
    try:
        file = Path(os.path.realpath(folder / location))
        if os.path.isabs(location) or not file.is_relative_to(os.path.realpath(folder)):
            fix = "Copy the model and its data into one folder, as files and not as links."
            raise InputError(f"{what} has its data in {location}, which is outside the model's folder. {fix}")
        if not file.is_file():
            raise InputError(f"{what} has its data in {location}, which is missing. Copy it beside the model.")
        offset = int(fields.get("offset", 0))
        if int(fields.get("length", size)) != size or not 0 <= offset <= file.stat().st_size - size:
            raise InputError(f"{what} has {size:,} bytes, which {location} lacks. It is truncated: copy it again.")
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{what} has data in {location!r} that cannot be read ({first_line(error)}).") from error
