"""Reads a .tflite file with LiteRT's schema, and checks whatever the schema does not."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from arm.base.errors import InputError
from arm.frontend.arrays import first_line
from arm.frontend.files import check_operator_count
from arm.frontend.imported import refuse_unknown
from arm.frontend.tflite.graph import Entry, Operator, Slot, Subgraph, limited
from arm.frontend.tflite.operators import OPERATORS
from arm.frontend.tflite.windows import MEDIAPIPE_TRANSPOSE_CONV

Item = TypeVar("Item")
_KINDS, _TYPES = (
    {number: name for name, number in vars(names).items() if name.isupper()}
    for names in (schema.BuiltinOperator, schema.TensorType)
)
_DTYPES: dict[str, torch.dtype | None] = {"INT4": torch.int8, "RESOURCE": None} | {
    name.upper(): getattr(torch, name)
    for name in "bool int8 uint8 int16 int32 int64 float16 float32 float64 complex64".split()  # noqa: SIM905
}
_COMPILED = {"ethos-u": "Vela", "edgetpu-custom-op": "the Edge TPU's compiler"}


class _Unreadable(Exception):
    """The file is whole, but has something that is not supported."""


def parse(name: str, content: bytes) -> tuple[list[Subgraph], list[Entry]]:
    if content[4:8] != b"TFL3":
        raise InputError(f"{name}: this is not a TFLite model, which has TFL3 at its fifth byte. Is it the right file?")
    try:
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        kinds = list(map(_kind, model.operatorCodes or ()))
        used = [_at(kinds, op.opcodeIndex, "operator code") for each in model.subgraphs for op in each.operators or ()]
        _check_kinds(name, used)
        graphs = [_subgraph(each, kinds, model.buffers or (), content) for each in model.subgraphs]
        return graphs, _entries(model, graphs)
    except InputError:
        raise
    except _Unreadable as error:
        raise InputError(f"{name}: {error}, which cannot be imported.") from None
    except Exception as error:  # The schema's module has no verifier, so it fails in whatever way the bytes make it.
        cause = f"it is cut short or damaged ({first_line(error)})"
        raise InputError(f"{name}: {cause}. Copy or convert it again.") from error


def _text(name: bytes | None) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in (name or b"").decode(errors="replace"))


def _numbers(vector: Any) -> tuple[Any, ...]:
    return () if vector is None else tuple(vector.tolist())


def _at(items: Sequence[Item], index: int, what: str) -> Item:
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


def _kind(code: Any) -> str:
    number = max(code.builtinCode, code.deprecatedBuiltinCode)  # Old files have only the second.
    kind: str = _KINDS.get(number, f"operator number {number}")
    if kind != "CUSTOM":
        return kind
    kind = _text(code.customCode)
    return f"custom {kind}" if kind in _KINDS.values() else kind


def _check_kinds(name: str, kinds: Sequence[str]) -> None:
    check_operator_count(name, len(kinds))
    for tool in (_COMPILED[kind] for kind in kinds if kind in _COMPILED):
        raise InputError(f"{name}: {tool} has already compiled it. Give the .tflite file that it was made from.")
    fix = "Convert the model without them, and do their work in the application."
    refuse_unknown(name, [kind for kind in kinds if kind not in OPERATORS], fix)


def _subgraph(graph: Any, kinds: Sequence[str], buffers: Sequence[Any], content: bytes) -> Subgraph:
    slots = [_slot(tensor, at, buffers, content) for at, tensor in enumerate(graph.tensors or ())]

    def listed(indices: Any) -> list[Slot]:
        return [_at(slots, index, "tensor") for index in _numbers(indices)]

    operators = []
    for at, op in enumerate(graph.operators or ()):
        kind, outputs = kinds[op.opcodeIndex], listed(op.outputs)
        inputs = [None if index == -1 else _at(slots, index, "tensor") for index in _numbers(op.inputs)]
        name = outputs[0].name.partition(";")[0] if outputs else ""  # The converter joins the names of what it fuses.
        operators.append(Operator(kind, name or f"{kind}_{at}", inputs, outputs, _options(op, kind)))
    return Subgraph(slots, listed(graph.inputs), listed(graph.outputs), operators)


def _options(op: Any, kind: str) -> dict[str, Any]:
    if kind == MEDIAPIPE_TRANSPOSE_CONV:  # A C struct, whose enum of paddings starts at 1.
        padding, across, down = struct.unpack_from("<3i", op.customOptions)
        return {"padding": padding - 1, "strideW": across, "strideH": down}
    options = op.builtinOptions or op.builtinOptions2
    given = vars(options).items() if options else ()
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in given}


def _slot(tensor: Any, index: int, buffers: Sequence[Any], content: bytes) -> Slot:
    name, shape = _text(tensor.name) or f"tensor_{index}", _numbers(tensor.shape)
    kind, quantization = _TYPES.get(tensor.type, str(tensor.type)), tensor.quantization
    if kind not in _DTYPES:
        raise _Unreadable(f"the tensor {name} has the type {kind}")
    if quantization and quantization.detailsType:
        raise _Unreadable(f"the tensor {name} is quantized in blocks, or in a way of its own")
    if tensor.externalBuffer:
        raise _Unreadable(f"the tensor {name} has its data in another file")
    buffer = _at(buffers, tensor.buffer, "buffer") if tensor.buffer else schema.BufferT()
    stored = content[buffer.offset : buffer.offset + buffer.size] if buffer.offset > 1 else buffer.data
    has_data = stored is not None and len(stored) > 0
    if min(shape, default=0) < 0 or tensor.sparsity or not has_data:
        limited(shape)
    dtype, data = _DTYPES[kind], None
    if dtype and has_data:
        data = _elements(bytearray(stored), dtype, math.prod(shape), kind == "INT4")
        if not tensor.sparsity and len(data) != math.prod(shape):
            raise ValueError(f"the tensor {name} has the shape {list(shape)}, and {len(data)} elements")
        data = _dense(data, shape, tensor.sparsity) if tensor.sparsity else data.view(shape)
    elif dtype and 0 in shape:
        data = torch.zeros(shape, dtype=dtype)
    signature = _numbers(tensor.shapeSignature)
    declared = tuple(None if size < 0 else n for size, n in zip(signature, shape)) if signature else shape
    scales = _scales(name, quantization, shape, data) if quantization and dtype and "INT" in kind else ()
    return Slot(name, shape, declared, dtype, data, bool(tensor.isVariable), *scales)


def _elements(stored: bytearray, dtype: torch.dtype, count: int, is_packed: bool) -> Tensor:
    if dtype == torch.bool:
        return torch.frombuffer(stored, dtype=torch.uint8) != 0
    data = torch.frombuffer(stored, dtype=dtype)
    return torch.stack([data << 4 >> 4, data >> 4], 1).flatten()[:count] if is_packed else data


def _scales(name: str, quantization: Any, shape: Sequence[int], data: Tensor | None) -> tuple[Any, ...]:
    scales, zero_points = _numbers(quantization.scale), _numbers(quantization.zeroPoint)
    axis = quantization.quantizedDimension if len(shape) > 1 else 0  # Old converters gave a bias its weights' axis.
    if not scales or (scales == (0,) and data is None):
        return ()
    zero_points = zero_points if len(zero_points) > 1 else (zero_points or (0,)) * len(scales)
    least = 1e-30 if data is None else 0  # A channel of zeros may have the scale 0.
    if not all(least <= scale < 1e30 for scale in scales) or not all(abs(zero) < 1 << 15 for zero in zero_points):
        raise ValueError(f"the tensor {name} has a scale or a zero point that is out of range")
    if len(scales) > 1 and data is None:
        raise _Unreadable(f"the tensor {name} is no constant, and has a scale for each channel")
    if len(zero_points) != len(scales) or len(scales) not in (1, *shape[max(axis, 0) : axis + 1]):
        raise ValueError(f"the tensor {name} has {len(scales)} scales for the shape {list(shape)}")
    return scales, zero_points, axis


def _dense(values: Tensor, shape: Sequence[int], sparsity: Any) -> Tensor:
    """The levels are the tensor's axes, counted in blocks, and then the axes of a block. Each is dense or in CSR."""
    order, blocked = _numbers(sparsity.traversalOrder), _numbers(sparsity.blockMap)
    places = torch.zeros((1, 0), dtype=torch.int64)  # For each value, its index at each level so far.
    for level in sparsity.dimMetadata:
        if level.format == schema.DimensionType.DENSE:
            limited([len(places), level.denseSize])
            counts = torch.full([len(places)], level.denseSize)
            indices = torch.arange(level.denseSize).repeat(len(places))
        else:
            ends, indices = (torch.tensor(_numbers(each.values)) for each in (level.arraySegments, level.arrayIndices))
            counts = ends.diff()
        places = torch.cat([places.repeat_interleave(counts, 0, output_size=len(indices)), indices[:, None]], 1)
    columns = [places[:, order.index(axis)] for axis in range(len(order))]
    for inner, axis in enumerate(blocked, len(shape)):
        columns[axis] = columns[axis] * sparsity.dimMetadata[order.index(inner)].denseSize + columns[inner]
    return torch.zeros(shape, dtype=values.dtype).index_put(tuple(columns[: len(shape)]), values)


def _entries(model: Any, graphs: Sequence[Subgraph]) -> list[Entry]:
    def names(slots: Sequence[Slot], indices: Any, given: Iterable[Any] | None) -> list[str]:
        by_index = {each.tensorIndex: _text(each.name) for each in given or ()}
        return [by_index.get(index) or slot.name for slot, index in zip(slots, _numbers(indices))]

    entries, signatures = [], model.signatureDefs or [schema.SignatureDefT()]
    for each in signatures:
        index = each.subgraphIndex if len(signatures) > 1 else 0
        graph, stored = _at(graphs, index, "subgraph"), model.subgraphs[index]
        for slot in (slot for slot in (*graph.inputs, *graph.outputs) if not slot.dtype or slot.dtype.is_complex):
            raise _Unreadable(f"the input or output {slot.name} is complex, or a variable's handle")
        sides = names(graph.inputs, stored.inputs, each.inputs), names(graph.outputs, stored.outputs, each.outputs)
        entries.append(Entry(_text(each.signatureKey) if len(signatures) > 1 else None, graph, *sides))
    return entries
