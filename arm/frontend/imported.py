"""What the importers of model files share. An importer runs its file's graph as torch calls, which are recorded."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers quantized_decomposed::*.
from torch import Tensor

from arm.base.errors import ArmError, InputError
from arm.frontend.arrays import first_line, read_tensors, whole
from arm.frontend.data import DataFiles
from arm.frontend.export import noise_between
from arm.frontend.files import MAX_INPUT_BYTES, ImageFormat, check_operator_count, data_files, is_variable, kind_of
from arm.frontend.models import by_method, ordered_methods
from arm.frontend.samples import Samples, load_samples, only_sample
from arm.frontend.signature import Inputs, Signature, check_finite, class_count
from arm.frontend.source import Reference, Scales
from arm.frontend.task import Task
from arm.frontend.trace_recorder import Keep, Recorder
from arm.ir.graph import Graph, Node, Origin, Quant, Value
from arm.ir.memory import dequantized
from arm.ir.passes import Progress
from arm.ir.program import Method, Program, State

_QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default


@dataclass(frozen=True)
class Port:
    """An input, as the file declares it."""

    name: str
    shape: tuple[int | None, ...]  # None is a dynamic size.
    dtype: torch.dtype
    usual: tuple[int, ...] | None = None  # The shape to take if no example is given, where the file has one.


class Steps:
    """What an importer needs while it runs a graph."""

    def __init__(self, file: str, recorder: Recorder, states: dict[str, Tensor], warn: Callable[[str], None]) -> None:
        self.file, self.recorder, self.warn = file, recorder, warn
        self.states = states  # The importer reads them, and puts their next values in their place.

    @contextmanager
    def node(self, op: str, name: str, rounds_twice: bool = False) -> Iterator[None]:
        """Goes around the calls of one of the file's nodes. Any failure in them is the file's, and names the node."""
        outer, source = self.recorder.origin, f"{os.path.basename(self.file)}:{name}"
        self.recorder.origin = Origin(op, source, name, rounds_twice=rounds_twice)
        try:
            yield
        except ArmError:
            raise
        except Exception as error:
            raise InputError(f"{source}: this {op} cannot be imported: {first_line(error).rstrip('.')}.") from error
        self.recorder.origin = outer
        check_operator_count(self.file, len(self.recorder.nodes))

    def is_constant(self, x: Tensor) -> bool:
        return self.recorder.is_constant(x)

    def numbers(self, x: Tensor, what: str) -> Any:
        """As `tolist`, which would take the example's values for constants."""
        if not self.is_constant(x):
            raise ValueError(f"its {what} must not depend on the model's input")
        return x.tolist()


class ImportedFile(ABC):
    """A format's `read(path)` makes one, in `arm/frontend/FORMAT/file.py`."""

    @property
    @abstractmethod
    def ports(self) -> Mapping[str, Sequence[Port]]:
        """The inputs of each method. An only method is named forward."""

    @abstractmethod
    def run(self, method: str, inputs: Inputs, steps: Steps) -> Sequence[Tensor]:
        """The method as torch calls, each inside `steps.node`. Quantized tensors are those of quantized_decomposed."""

    @abstractmethod
    def reference(self) -> AbstractContextManager[Reference]:
        """The format's own runtime, from the first state."""

    def first_states(self) -> dict[str, Tensor]:
        return {}


def refuse_unknown(file: object, operators: Collection[str], fix: str) -> None:
    if names := sorted(set(operators)):
        raise InputError(f"{file}: it has operators that cannot be imported: {', '.join(names)}. {fix}")


class ImportedSource:
    def __init__(self, name: str, file: ImportedFile, given: Any, images: ImageFormat, sample_rate: int | None) -> None:
        """`given` is the example inputs, a file that has them, or None."""
        self.name, self.file, self.signatures = name, file, dict[str, Signature]()
        self._notes = list[str]()
        methods = ordered_methods(file.ports)
        is_file = isinstance(given, str | os.PathLike)
        examples = {methods[0]: given} if is_file else by_method(given, methods, "example_inputs")
        # The scales that an example may need are found by a trace, which needs only the example's shapes.
        loaded = {method: self._loaded(method, examples.get(method)) for method in methods}
        for method, (arrays, _) in loaded.items():
            ports = file.ports[method]
            shapes = [tuple(arrays[at].shape) if arrays else None for at in range(len(ports))]
            names, made_up = tuple(port.name for port in ports), tuple(map(self._made_up_example, ports, shapes))
            self.signatures[method] = Signature(names, made_up, sample_rate, partial(self._class_count, method))
        for method, (arrays, path) in loaded.items():
            signature = replace(self.signatures[method], quants=tuple(self.scales[method].inputs))
            where = str(path or f"the input of {name}")
            if arrays:
                example = only_sample(signature.samples(arrays, where), where)
            elif path:
                example = only_sample(iter(files := DataFiles([path], signature, images)), where)
                self._notes += files.notes
            else:
                example = self._noise(method)[0]
            self.signatures[method] = replace(signature, examples=example, is_noise=not (arrays or path))

    def _loaded(self, method: str, given: Any) -> tuple[Inputs, Path | None]:
        """The example's tensors, unless it is a kind of file that has no shapes; and its file."""
        if isinstance(given, str) and is_variable(given):
            raise InputError(f"{self.name}: it has no variables such as {given}. Give --model_input a file.")
        path = data_files([Path(given)])[0][0] if isinstance(given, str | os.PathLike) else None
        if path:
            given = read_tensors(path) if kind_of(path) == "tensors" else None
        if given is None:
            return (), path
        ports = self.file.ports[method]
        least = tuple(torch.empty(()).expand([max(1, size or 1) for size in port.shape]) for port in ports)
        signature = Signature(tuple(port.name for port in ports), least)
        return tuple(map(whole, signature.arrays(given, str(path or f"the input of {self.name}"))[0])), path

    def _made_up_example(self, port: Port, given: tuple[int, ...] | None) -> Tensor:
        """A dynamic size is the example's, or else the file's usual one. A dynamic batch is 1."""
        given = (1, *given) if given is not None and len(given) == len(port.shape) - 1 else given
        sizes = given if given is not None and len(given) == len(port.shape) else port.usual or (1,)
        if None in port.shape[len(sizes) :]:
            declared = ", ".join("?" if size is None else str(size) for size in port.shape)
            cause = f"the input {port.name} has the dynamic shape [{declared}]"
            raise InputError(f"{self.name}: {cause}. Give --model_input, with tensors of the sizes to compile for.")
        shape = [sizes[axis] if size is None else size for axis, size in enumerate(port.shape)]
        if min(shape, default=1) < 1 or math.prod(shape) * port.dtype.itemsize > MAX_INPUT_BYTES:
            limit = f"an input has from 1 byte to {MAX_INPUT_BYTES >> 30} GiB"
            raise InputError(f"{self.name}: the input {port.name} has the shape {shape}, and {limit}.")
        if port.dtype.is_floating_point:
            return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(port.dtype)
        return torch.ones(shape, dtype=port.dtype)

    def _noise(self, method: str) -> list[Inputs]:
        """Samples that span the range of each quantized input, and have the example in the place of any other."""
        graph, examples = self._whole.methods[method].graph, self.signatures[method].examples
        noises = [noise_between(x, _range_of(value, graph)) for x, value in zip(examples, graph.inputs)]
        return list(zip(*noises)) or [()]

    @cached_property
    def _whole(self) -> Program:
        return self.trace(lambda *_: True, lambda _: None)

    def _class_count(self, method: str) -> int | None:
        with self.reference() as call:
            return class_count(call(self.signatures[method].examples, method))

    def module_paths(self) -> list[str]:
        paths = dict.fromkeys(node.origin.module for node in self._whole.union().nodes)
        return [parent for path in paths for parent in accumulate(path.split("."), "{}.{}".format)]

    @torch.inference_mode()
    def trace(self, keep: Keep, warn: Callable[[str], None]) -> Program:
        first, methods = self.file.first_states(), {}
        for name, signature in self.signatures.items():
            recorder, inputs = Recorder(keep), tuple(x.clone() for x in signature.examples)
            steps = Steps(self.name, recorder, {state: x.clone() for state, x in first.items()}, warn)
            values = [recorder.add_input(x) for x in (*inputs, *steps.states.values())]
            with recorder:
                results = [*self.file.run(name, inputs, steps), *(steps.states[state] for state in first)]
                outputs = list(map(recorder.read, results))
            methods[name] = Method(Graph(values, recorder.nodes, outputs).pruned(), tuple(first))
        if not any(method.outputs for method in methods.values()):
            raise InputError(f"{self.name}: the model has no output.")
        for note in self._notes:
            warn(note)
        program = Program(methods, {state: State(state, x) for state, x in first.items()})
        for index, node in enumerate(program.union().nodes):
            node.origin = replace(node.origin, index=index)
        return program

    @contextmanager
    def reference(self) -> Iterator[Reference]:
        def call(inputs: Inputs, method: str) -> list[Tensor]:
            pairs = zip(own(inputs, method), self.scales[method].outputs, strict=True)
            return [dequantized(y, quant) if quant else y for y, quant in pairs]

        with self.file.reference() as own:
            yield call

    @cached_property
    def scales(self) -> dict[str, Scales]:
        found = {}
        for name, method in self._whole.methods.items():
            read = {x: _quant_of(_converter(x, method.graph), _DEQUANTIZE) for x in (*method.inputs, *method.outputs)}
            inputs = [read[x] for x in method.inputs]
            outputs = [_quant_of(y.node, _QUANTIZE) or read[y] for y in method.outputs]
            floats = (x for x in method.inputs if x.dtype.is_floating_point)
            found[name] = Scales(inputs, outputs, any(_converter(x, method.graph) is None for x in floats))
        return found

    def stand_in_samples(self) -> dict[str, list[Inputs]] | None:
        if not any(node.attrs.target in (_QUANTIZE, _DEQUANTIZE) for node in self._whole.union().nodes):
            return None
        return {name: [each.examples, *self._noise(name)] for name, each in self.signatures.items()}

    @property
    def classifies(self) -> bool:
        return False

    def samples(self, data: Any, method: str, images: ImageFormat, what: str) -> Samples:
        return load_samples(data, self.signatures[method], images, what)

    def task(self, calibration: Any, test: Any, progress: Progress) -> Task | None:
        return None

    def check_weights(self) -> None:
        """Other constants may be infinite, as a mask's are."""
        for node in self._whole.union().nodes:
            is_weighted = any(
                word in node.origin.op for word in ("conv", "linear", "mm", "matmul", "lstm", "gru", "rnn")
            )
            for data in (x.data for x in node.inputs if is_weighted and x.data is not None):
                check_finite(data, f"{node.origin.source}: a weight")


def _converter(value: Value, graph: Graph) -> Node | None:
    """The call that quantizes or dequantizes an input, or a view of it."""
    for node in graph.users().get(value, ()):
        if node.attrs.target in (_QUANTIZE, _DEQUANTIZE):
            return node
        if node.attrs.target.is_view and (found := _converter(node.outputs[0], graph)):
            return found
    return None


def _quant_of(node: Node | None, op: object) -> Quant | None:
    return Quant(*node.attrs.args[1:3]) if node and node.attrs.target is op else None


def _range_of(value: Value, graph: Graph) -> tuple[float, float] | None:
    """Of an input that is quantized, or that is about to be."""
    if (node := _converter(value, graph)) is None:
        return None
    quant, (low, high) = _quant_of(node, _QUANTIZE) or Quant(1.0), node.attrs.args[3:5]
    return (low - quant.zero_point) * quant.scale, (high - quant.zero_point) * quant.scale
