"""Runs a file on LiteRT, for the check."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from arm.frontend.tflite.graph import Subgraph
from arm.frontend.tflite.running import Frame
from arm.frontend.tflite.windows import MEDIAPIPE_TRANSPOSE_CONV

# The key of a signature if there are several, the names of its inputs and of its outputs, and the inputs.
Request = tuple[str | None, Sequence[str], Sequence[str], Sequence[Any]]
_HYBRID = ("CONV", "FULLY_CONNECTED", "MATMUL", "LSTM", "RNN", "SVDF")


class LiteRt:
    """`call` uses no torch, so that a forked child can run it."""

    def __init__(self, content: bytes, graphs: Sequence[Subgraph]) -> None:
        self.content, self.interpreter, self.runners = _with_float_weights(content, graphs), None, dict[str, Any]()
        operators = [op for graph in graphs for op in graph.operators]
        self.kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        if any(op.kind == MEDIAPIPE_TRANSPOSE_CONV for op in operators):
            self.kernels = OpResolverType.BUILTIN  # Only the XNNPACK delegate has it.
        elif any(slot.quant for op in operators for slot in op.outputs):
            self.kernels = OpResolverType.BUILTIN_REF  # The others round differently from one CPU to the next.

    def call(self, request: Request) -> list[Any]:
        key, input_names, output_names, inputs = request
        is_new = self.interpreter is None
        lite: Any = self.interpreter or Interpreter(None, self.content, experimental_op_resolver_type=self.kernels)
        self.interpreter = lite
        if key is not None:
            self.runners[key] = self.runners.get(key) or lite.get_signature_runner(key)
            outputs = self.runners[key](**dict(zip(input_names, inputs)))
            return [outputs[name] for name in output_names]
        indices = [each["index"] for each in lite.get_input_details()]
        if is_new:
            for index, x in zip(indices, inputs):
                lite.resize_tensor_input(index, x.shape)
            lite.allocate_tensors()
        for index, x in zip(indices, inputs):
            lite.set_tensor(index, x)
        lite.invoke()
        return [lite.get_tensor(each["index"]) for each in lite.get_output_details()]


def _with_float_weights(content: bytes, graphs: Sequence[Subgraph]) -> bytes:
    """Before int8 weights, LiteRT rounds a float input to 8 bits. That noise is no part of the model."""
    layers = (op for graph in graphs for op in graph.operators if any(word in op.kind for word in _HYBRID))
    in_float = (op for op in layers if not any(slot.quant for slot in op.outputs))
    weights = {slot for op in in_float for slot in op.inputs if slot and slot.scales and slot.data is not None}
    if not weights:
        return content
    model, builder = schema.ModelT.InitFromPackedBuf(content, 0), flatbuffers.Builder(len(content))
    for buffer in (buffer for buffer in model.buffers if buffer.offset > 1):
        buffer.data, buffer.offset = np.frombuffer(content[buffer.offset : buffer.offset + buffer.size], np.uint8), 0
    for stored, graph in zip(model.subgraphs, graphs):
        for tensor, slot in (pair for pair in zip(stored.tensors or (), graph.slots) if pair[1] in weights):
            model.buffers.append(schema.BufferT(Frame().real(slot).numpy().ravel().view(np.uint8)))
            tensor.type, tensor.buffer = schema.TensorType.FLOAT32, len(model.buffers) - 1
            tensor.quantization = tensor.sparsity = None
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
