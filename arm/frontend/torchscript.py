"""TorchScript as an imported file. Its own interpreter runs it, so loops and branches on sizes fold as they would run.

PyTorch's TS2EPConverter fails on scripted layers as common as nn.Upsample and nn.TransformerEncoderLayer.
"""

import copy
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.jit import ScriptModule
from torch.jit._fuser import optimized_execution
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from arm.base.errors import InputError
from arm.frontend.arrays import first_line, read_tensors
from arm.frontend.files import MAX_MODEL_BYTES, check_file, data_files, is_variable, kind_of
from arm.frontend.imported import ImportedFile, Port, Steps, refuse_unknown
from arm.frontend.model import Model, tensors_in
from arm.frontend.models import in_model_precision, unnamed
from arm.frontend.signature import Inputs
from arm.frontend.source import Reference
from arm.frontend.torchscript_fused import UNFUSED
from arm.frontend.training import is_training

_READS_MEMORY = ("prim::tolist", "prim::PythonOp")  # What they take from a tensor would be recorded as a constant.


def is_torchscript(path: Path) -> bool:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return path.suffix.lower() == ".jit"
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def load(path: Path) -> ScriptModule:
    check_file(path, MAX_MODEL_BYTES)
    try:
        module: ScriptModule = torch.jit.load(path, map_location="cpu")
    except Exception as error:
        fix = "If it is truncated, save it again. If it has custom operators, give --so_library."
        raise InputError(f"{path}: it does not load as TorchScript ({_cause(error)}). {fix}") from error
    return module


class TorchScriptFile(ImportedFile):
    def __init__(self, name: str, module: ScriptModule, given: Any) -> None:
        """`given` is the arguments of a call, or a file with them. The module itself is never run."""
        if not hasattr(module, "forward"):
            raise InputError(f"{name}: it has no method forward. Script a module that has one.")
        self.name = name
        self.module: Any = copy.deepcopy(module).eval()
        kinds = {node.kind() for node in _nodes(self.module.inlined_graph)}
        unknown = [kind for kind in kinds if not kind.startswith(("aten::", "prim::")) or kind in _READS_MEMORY]
        refuse_unknown(name, unknown, "Save a float model that has only PyTorch's own operators.")
        self.call = in_model_precision(Model(name, self.module, self._arguments(given), {}))
        self.examples = self.call.signature.examples
        self.states = self._find_states()

    def _arguments(self, given: Any) -> tuple[Any, ...]:
        is_path = isinstance(given, str | os.PathLike)
        path = data_files([Path(given)])[0][0] if is_path and not is_variable(os.fspath(given)) else None
        if given is None or (is_path and not (path and kind_of(path) == "tensors")):
            fix = "Give --model_input, with an example in a .pt, .npy or .npz file."
            raise InputError(f"{self.name}: TorchScript does not record the shapes of its inputs. {fix}")
        given = unnamed(read_tensors(path)) if path else given
        formals = [formal.name for formal in self.module.forward.schema.arguments[1:]]
        if isinstance(given, Mapping):
            is_by_name = set(given) == set(formals[: len(given)])
            given = [given[name] for name in formals[: len(given)]] if is_by_name else [given]
        return Model.of(self.name, self.module, given).args

    @property
    def ports(self) -> dict[str, list[Port]]:
        pairs = zip(self.call.signature.names, self.examples)
        return {"forward": [Port(name, tuple(x.shape), x.dtype) for name, x in pairs]}

    def _call(self, module: ScriptModule, inputs: Inputs) -> list[Tensor]:
        with optimized_execution(False), torch.no_grad():  # It would fuse operators into its own.
            return tensors_in(module(*self.call.arguments(inputs)[0]))

    def _find_states(self) -> dict[str, Tensor]:
        """The attributes that a call changes."""
        used, states = copy.deepcopy(self.module), {}
        versions = {name: (x, x._version) for name, x in _attributes(used).items() if isinstance(x, Tensor)}
        try:
            self._call(used, self.examples)
        except Exception as error:
            cause = f"the model fails on its input ({self.call.signature}): {_cause(error)}"
            raise InputError(f"{self.name}: {cause}. Give the arguments that it was saved for.") from error
        first = _attributes(self.module)
        for name, new in _attributes(used).items():
            old = first[name]
            if name in versions and (old.shape, old.dtype) == (new.shape, new.dtype):
                if new is not versions[name][0] or new._version != versions[name][1]:
                    states[name] = old.detach().clone()
            elif name in versions or not _are_equal(old, new):
                fix = "State must be a tensor of one shape and type, from the start."
                raise InputError(f"{self.name}: a call changes its attribute {name}, which cannot be state. {fix}")
        return states

    def first_states(self) -> dict[str, Tensor]:
        return self.states

    def run(self, method: str, inputs: Inputs, steps: Steps) -> Sequence[Tensor]:
        module = self._copy_with(steps.states)
        with _Naming(self.name, module, steps) as naming:
            try:
                outputs = self._call(module, inputs)
            except RuntimeError as error:  # The interpreter puts its own in the place of any other.
                raise naming.failure or error from None
        steps.states.update((name, x) for name, x in _attributes(module).items() if name in self.states)
        return outputs

    def _copy_with(self, states: Mapping[str, Tensor]) -> ScriptModule:
        with torch.utils._python_dispatch._disable_current_modes():
            module: ScriptModule = copy.deepcopy(self.module)
        for name, tensor in states.items():
            owner, _, attribute = name.rpartition(".")
            dict(module.named_modules())[owner]._c.setattr(attribute, tensor)
        return module

    @contextmanager
    def reference(self) -> Iterator[Reference]:
        module = copy.deepcopy(self.module)
        yield lambda inputs, _method: [y.clone() for y in self._call(module, inputs)]


class _Naming(TorchDispatchMode):
    """The interpreter does not say where it is, so an operator belongs to the layer whose weights were last read."""

    def __init__(self, name: str, module: ScriptModule, steps: Steps) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.held = _attributes(module)  # Their identities last only while Python holds them.
        self.owners = {id(x): path.rpartition(".")[0] for path, x in self.held.items() if isinstance(x, Tensor)}
        self.name, self.steps, self.layer = name, steps, "forward"
        self.failure: Exception | None = None

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self.layer = next(filter(None, (self.owners.get(id(x)) for x in tree_leaves(args))), self.layer)
        try:
            with self.steps.node(op._schema.name, self.layer):
                if is_training(op, args, kwargs or {}):
                    raise ValueError("it was traced in training mode. Call eval() on the model, and trace it again")
                if any(isinstance(x, Tensor) and x.is_complex() and not self.steps.is_constant(x) for x in args):
                    raise ValueError("it takes complex numbers. Compile the model's own code, or a .pt2 of it")
                self.steps.recorder.steps.add(op, args)
                return UNFUSED.get(op, op)(*args, **(kwargs or {}))
        except Exception as error:
            self.failure = error
            raise


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        yield from (inner for each in node.blocks() for inner in _nodes(each))


def _attributes(module: ScriptModule) -> dict[str, Any]:
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]  # type: ignore[attr-defined]
    return {name: value for name, value in found if not isinstance(value, torch.ScriptObject)}


def _are_equal(old: Any, new: Any) -> bool:
    a, b = tree_leaves(old), tree_leaves(new)
    pairs = ((x, y) for x, y in zip(a, b) if type(x) is type(y))
    same = [torch.equal(x, y) if isinstance(x, Tensor) else repr(x) == repr(y) for x, y in pairs]
    return len(a) == len(b) == sum(same)


def _cause(error: Exception) -> str:
    """The interpreter puts its stack first."""
    last = str(error).strip().splitlines()[-1] if "Traceback of TorchScript" in str(error) else first_line(error)
    return last.split(". ")[0].rstrip(".")
