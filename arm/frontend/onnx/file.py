"""An ONNX file as an importer's file, with ONNX Runtime as its reference."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from arm.base.errors import InputError
from arm.frontend.arrays import first_line
from arm.frontend.imported import ImportedFile, Port, Steps
from arm.frontend.onnx.entries import DTYPES, STEPS
from arm.frontend.onnx.graph import Scope
from arm.frontend.onnx.reading import checked_type, functions_of, load, name_of, nodes_in, opset_of
from arm.frontend.signature import Inputs
from arm.frontend.source import Reference

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class OnnxFile(ImportedFile):
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, load(path)
        self._weights: dict[int, tuple[TensorProto, Tensor]] = {}

    @cached_property
    def ports(self) -> dict[str, list[Port]]:
        """Older files list their weights among the inputs."""
        weights = {each.name for each in self.model.graph.initializer}
        return {"forward": [self._port(each) for each in self.model.graph.input if each.name not in weights]}

    def _port(self, info: ValueInfoProto) -> Port:
        what, declared = f"{self.path}: the input {info.name}", info.type.tensor_type
        if not declared.HasField("shape"):
            raise InputError(f"{what} is not a tensor with a known number of axes. Export the model with one.")
        shape = tuple(each.dim_value if each.dim_value > 0 else None for each in declared.shape.dim)
        return Port(str(info.name), shape, DTYPES[checked_type(declared.elem_type, what)])

    def run(self, method: str, inputs: Inputs, steps: Steps) -> Sequence[Tensor]:
        token = STEPS.set(steps)
        try:
            scope = Scope(steps, functions_of(self.model), opset_of(self.model), self._weights)
            outputs = scope.run(self.model.graph, *inputs)
        finally:
            STEPS.reset(token)
        for info, output in zip(self.model.graph.output, outputs):
            if not isinstance(output, Tensor):
                raise InputError(f"{self.path}: the output {info.name} is not a tensor. Export the model with one.")
        if names := _float_layers(self.model):
            cause = f"it is quantized only in part, and has no scale for the input of {', '.join(names[:3])}"
            steps.warn(f"{self.path.name}: {cause}. Such ranges come from --calibration_data, or else from noise.")
        return outputs

    @cached_property
    def _session(self) -> Any:
        """Without its rewrites, which change what a quantized file computes."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(
            _with_exact_sigmoids(self.model).SerializeToString(), options, ["CPUExecutionProvider"]
        )

    @contextmanager
    def reference(self) -> Iterator[Reference]:
        def call(inputs: Inputs, method: str) -> Sequence[Tensor]:
            given = {port.name: x.contiguous().numpy() for port, x in zip(self.ports[method], inputs)}
            try:
                return [torch.from_numpy(y) for y in self._session.run(None, given)]
            except Exception as error:
                fix = "Check the inputs, or give --no_verify to compile without the check."
                raise InputError(f"{self.path}: ONNX Runtime cannot run it ({first_line(error)}). {fix}") from error

        yield call


def _float_layers(model: ModelProto) -> list[str]:
    """Those with weights that a QDQ file has left out."""
    nodes, scaled = list(nodes_in(model.graph.node)), set[str]()
    for node in nodes:
        if node.op_type == "DequantizeLinear" or (node.op_type in _VIEWS and scaled.intersection(node.input[:1])):
            scaled.update(node.output)
    left_out = (node for node in nodes if node.op_type in _WEIGHTED and not scaled.issuperset(node.input[:1]))
    return list(map(name_of, left_out)) if any(node.op_type == "QuantizeLinear" for node in nodes) else []


def _with_exact_sigmoids(original: ModelProto) -> ModelProto:
    """ONNX Runtime's float32 Sigmoid is off by 1e-7, which is most of what a wake-word model gives for other words."""
    model = copy.deepcopy(original)
    if any(each.type.tensor_type.elem_type == TensorProto.DOUBLE for each in model.graph.output):
        return model
    subgraphs = [each.g for node in nodes_in(model.graph.node) for each in node.attribute]
    for nodes in (graph.node for graph in (model.graph, *subgraphs)):
        for at in [at for at, node in enumerate(nodes) if node.op_type == "Sigmoid" and not node.domain][::-1]:
            old = nodes.pop(at)
            names = [*old.input, *(f"{old.output[0]}:sigmoid:{step}" for step in range(3)), *old.output]
            for step, op in enumerate(("Neg", "Softplus", "Neg", "Exp")):
                nodes.insert(at + step, helper.make_node(op, [names[step]], [names[step + 1]]))
    return model


def read(path: Path) -> OnnxFile:
    return OnnxFile(path)
