"""Loads a model from its name, and its example inputs from wherever they are."""

import copy
import difflib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import update_wrapper
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from arm.base.errors import InputError
from arm.examples.models import MODELS
from arm.frontend.arrays import first_line, read_tensors, whole
from arm.frontend.data import DataFiles
from arm.frontend.export import is_dynamic
from arm.frontend.files import (
    MAX_MODEL_BYTES,
    ImageFormat,
    check_file,
    check_operator_count,
    data_files,
    is_variable,
    kind_of,
    split_model_name,
)
from arm.frontend.model import Model, blame
from arm.frontend.origins import noting_where_layers_are_made
from arm.frontend.samples import only_sample
from arm.frontend.signature import Signature, arrays_in, check_finite, squeezed

_SAVE_IT_WHOLE = "Write a .py file that builds the model and loads its weights, or save it with torch.export.save."


@contextmanager
def load_model(name: str, model_input: Any, images: ImageFormat, sample_rate: int | None = None) -> Iterator[Model]:
    """The model's neighbours can be imported for as long as the context lasts.

    `model_input` is a variable's name, a file, the inputs themselves, or None.
    """
    path, variable = split_model_name(name)
    if path:
        check_file(path, MAX_MODEL_BYTES)
    with _importable(path), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # A file that draws its weights or its inputs compiles the same again.
        variables: dict[str, Any] = {}
        if path is None:
            source, inputs = _built_in(name)
        elif path.suffix.lower() == ".py":
            variables = _run_file(path)
            source, inputs = _pick_model(path, variables, variable or "ModelUnderTest")
        else:
            source, inputs = _load_saved(path), None
        if not isinstance(model_input, str | os.PathLike | None):
            inputs, model_input = model_input, None
        elif isinstance(model_input, str) and is_variable(model_input):
            inputs, model_input = _variable(name, variables, model_input), None
        model = replace(as_model(name, source, inputs, required=not model_input), sample_rate=sample_rate)
        yield _with_input_file(model, data_files([Path(model_input)])[0][0], images) if model_input else model


def ordered_methods(names: Collection[str]) -> list[str]:
    """The default method comes first: `forward`, or else `decode`, or else the first that is given."""
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError('Give the methods in a dict by their names, such as {"decode": decoder}.')
    for name in names:
        is_reserved = re.fullmatch(r"method_count|(in|out)put\d+_(scale|zp)", name)  # The file's constant methods.
        is_repeated = [other.upper() for other in names].count(name.upper()) > 1
        if is_reserved or is_repeated or not (name.isascii() and name.isidentifier()):
            raise InputError(f"{name!r} cannot name a method. Give each a C identifier of its own, such as decode.")
    return sorted(names, key=lambda name: (name != "forward", name != "decode"))


def as_methods(sources: Mapping[str, Any], inputs: Any) -> dict[str, Model]:
    names, inputs = ordered_methods(sources), by_method(inputs, sources, "example_inputs")
    for name in (name for name in sources if name not in inputs and not isinstance(sources[name], ExportedProgram)):
        raise InputError(f"example_inputs has nothing for the method {name}. Give its inputs, or () if it has none.")
    return {name: as_model(name, sources[name], inputs.get(name)) for name in names}


def by_method(given: Any, methods: Collection[str], what: str) -> Mapping[str, Any]:
    """A dict by the methods' names. With one method, its own value will do."""
    is_by_name = given is None or (isinstance(given, Mapping) and set(given) <= set(methods))
    if not is_by_name and len(methods) > 1:
        raise InputError(f"{what} must be a dict whose keys are among the methods: {', '.join(methods)}.")
    return given or {} if is_by_name else dict.fromkeys(methods, given)


def _as_forward(method: Any) -> Any:
    """A module with the same layers and buffers. Export records lines only in functions that are named forward."""
    old, view = method.__func__, copy.copy(method.__self__)
    code = old.__code__.replace(co_name="forward")
    new = FunctionType(code, old.__globals__, None, old.__defaults__, old.__closure__)
    new.__kwdefaults__ = old.__kwdefaults__
    forward = MethodType(update_wrapper(new, old), method.__self__)
    vars(view).update(forward=forward, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    return view


def as_model(name: str, source: Any, inputs: Any, required: bool = True) -> Model:
    if isinstance(source, MethodType) and isinstance(source.__self__, torch.nn.Module):
        source = _as_forward(source)
    if isinstance(source, torch.jit.ScriptModule):
        raise InputError(f"{name}: this is TorchScript. Save it with torch.jit.save, and give that file alone.")
    if isinstance(source, Mapping):
        raise InputError(f"{name}: this is a state_dict or a checkpoint: weights without a model. {_SAVE_IT_WHOLE}")
    if not isinstance(source, torch.nn.Module | ExportedProgram):
        raise InputError(f"{name}: this is a {type(source).__name__}, not a torch.nn.Module. {_SAVE_IT_WHOLE}")
    if isinstance(source, ExportedProgram):
        if source.example_inputs is None:
            raise InputError("The exported program has no example inputs. Set its example_inputs before saving it.")
        model = Model(name, source, *source.example_inputs)
        if inputs is None:
            return model.with_example(model.signature.examples)
        return _with_inputs(model, inputs, f"the input of {name}")
    if inputs is None and required:
        raise InputError(f"{name}: there are no example inputs. Give --model_input, or define ModelInputs in a .py.")
    return in_model_precision(Model.of(name, source, () if inputs is None else inputs))


def _with_input_file(model: Model, path: Path, images: ImageFormat) -> Model:
    if kind_of(path) == "tensors":
        return _with_inputs(model, read_tensors(path), str(path))
    if not model.signature.examples:
        raise InputError(f"{path}: it does not record a shape, and {model.name} has no example. Give a .npy or .pt.")
    files = DataFiles([path], model.signature, images)
    return replace(model.with_example(only_sample(iter(files), str(path))), notes=tuple(files.notes))


def _with_inputs(model: Model, data: Any, where: str) -> Model:
    """`data` takes the types of the model's own example, and may bring new shapes unless those are exported."""
    old = model.signature
    if not old.examples or _is_another_call(model, data):
        model = in_model_precision(Model.of(model.name, model.source, unnamed(data)))
        for name, tensor in zip(model.signature.names, model.signature.examples):
            check_finite(tensor, f"{where}: {name}")
        return model
    arrays, _ = old.arrays(data, where)
    if isinstance(model.source, torch.nn.Module) or is_dynamic(model.source):
        old = Signature(old.names, tuple(_reshaped(e, whole(array)) for e, array in zip(old.examples, arrays)))
    return model.with_example(only_sample(old.samples(tuple(arrays), where), where))


def _is_another_call(model: Model, data: Any) -> bool:
    """Whether forward() takes `data`, and it has more or fewer tensors than the example, or constants of its own."""
    if not isinstance(model.source, torch.nn.Module) or not isinstance(data, tuple | list | dict):
        return False
    args, kwargs = ((), data) if isinstance(data, dict) else (data, {})
    try:
        inspect.signature(model.source.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return {len(tree_leaves(data)), len(arrays_in(data))} != {len(model.signature.names)}


def unnamed(data: Any) -> Any:
    """A dict whose keys say nothing about forward()'s parameters, as a list."""
    if not isinstance(data, Mapping):
        return data
    numbered = ([f"{prefix}_{i}" for i in range(len(data))] for prefix in ("input", "arr"))
    keys = next((keys for keys in numbered if set(keys) == set(data)), list(data) * (len(data) == 1))
    return [data[key] for key in keys] or data


def _reshaped(example: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    """Most files cannot record a layout, so the example's holds unless `given` has one of its own."""
    lacks_axes = given.dim() < example.dim() and squeezed(given.shape) == squeezed(example.shape)
    if given.is_contiguous() and (example.shape == given.shape or lacks_axes):
        return example
    return given.to(example.dtype)


def in_model_precision(model: Model) -> Model:
    """NumPy makes float64 unless told otherwise, and the model's weights say whether that was meant."""
    floats = [t.dtype for t in (*model.module.parameters(), *model.module.buffers()) if t.is_floating_point()]
    dtype = floats[0] if floats else torch.float32
    return model.with_example(tuple(t.to(dtype) if t.dtype == torch.float64 else t for t in model.signature.examples))


def _built_in(name: str) -> tuple[Any, ...]:
    """A model and its inputs."""
    if name in MODELS:
        return MODELS[name]()
    try:  # ExecuTorch's larger examples need packages and downloads of their own.
        examples = importlib.import_module("executorch.examples.models").MODEL_NAME_TO_MODEL  # optional
        if name in examples:
            factory = importlib.import_module("executorch.examples.models.model_factory")  # optional
            return tuple(factory.EagerModelFactory.create_model(*examples[name])[:2])
    except Exception as error:
        if getattr(error, "name", "") not in ("executorch", "executorch.examples", "executorch.examples.models"):
            cause = first_line(error)
            raise InputError(f"{name}: ExecuTorch's example did not load ({cause}). Install what it needs.") from error
    raise InputError(f"{name}: no such model. Give a .py, .pt2 or .pt file, or one of {', '.join(MODELS)}.")


def _import_root(path: Path) -> tuple[Path, str]:
    """The folder that holds the file's outermost package, and the package's dotted name."""
    root = folder = Path(os.path.abspath(path)).parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    return root, ".".join(folder.relative_to(root).parts)


@contextmanager
def _importable(path: Path | None) -> Iterator[None]:
    folders = [os.path.dirname(os.path.abspath(path)), str(_import_root(path)[0])] if path else []
    folders = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    known, argv = set(sys.modules), sys.argv
    sys.path[:0], sys.argv = folders, [str(path)]
    importlib.invalidate_caches()
    try:
        yield
    finally:  # The next model may have other neighbours of the same names.
        sys.path[:] = [folder for folder in sys.path if folder not in folders]
        sys.argv = argv
        for name in set(sys.modules) - known:
            spec = vars(sys.modules[name]).get("__spec__") if hasattr(sys.modules[name], "__dict__") else None
            stems = tuple(os.path.join(folder, name.partition(".")[0]) for folder in folders)
            if spec and (spec.origin or "").startswith(stems):
                del sys.modules[name]


def _run_file(path: Path) -> dict[str, Any]:
    package = _import_root(path)[1]
    name, location = f"{package}._arm_model".lstrip("."), os.path.abspath(path)
    loader = importlib.machinery.SourceFileLoader(name, location)
    spec = importlib.util.spec_from_file_location(name, location, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _users_code(path), noting_where_layers_are_made():
        if (source := path.read_bytes())[:2] in (b"\xff\xfe", b"\xfe\xff"):
            raise ValueError("Python cannot read UTF-16: save the file as UTF-8")
        exec(loader.source_to_code(source, location), vars(module))  # Not by way of __pycache__, which may be stale.
    return vars(module)


@contextmanager
def _users_code(path: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: it fails when it is run.\n{blame(error)}\nFix that, and try again.") from error


def _variable(where: object, variables: dict[str, Any], name: str) -> Any:
    if name not in variables:
        likely = [key for key, value in variables.items() if isinstance(value, torch.nn.Module)]
        close = difflib.get_close_matches(name, variables, n=1)
        fix = f"Did you mean {close[0]}?" if close else "Define it at the top level of a .py file."
        if likely and name == "ModelUnderTest":
            fix = f"To compile {likely[0]}, give {where}:{likely[0]}."
        raise InputError(f"{where}: it does not define {name}. {fix}")
    return variables[name]


def _pick_model(path: Path, variables: dict[str, Any], name: str) -> tuple[Any, Any]:
    """The variable is a model, or a class or a function that makes one, with or without its inputs."""
    source = _variable(path, variables, name)
    if callable(source) and not isinstance(source, torch.nn.Module | ExportedProgram):
        formals = inspect.signature(source).parameters.values()
        if needed := [p.name for p in formals if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]:
            raise InputError(f"{path}: {name} needs the arguments {', '.join(needed)}. Name a model made with them.")
        with _users_code(path), noting_where_layers_are_made():
            source = source()
    return source if isinstance(source, tuple) and len(source) == 2 else (source, variables.get("ModelInputs"))


def _load_saved(path: Path) -> Any:
    members: list[str] = []
    not_an_archive = (zipfile.BadZipFile, OSError, EOFError, NotImplementedError, zlib.error)
    with suppress(*not_an_archive), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        if sum(member.file_size for member in archive.infolist()) > MAX_MODEL_BYTES:
            raise InputError(f"{path}: unpacked, it is over the limit of {MAX_MODEL_BYTES >> 30} GiB.")
        for graph in (archive.read(name) for name in members if name.endswith((".json", ".pkl"))):
            check_operator_count(str(path), graph.count(b'"target":'))
            if b"quantized_decomposed" in graph:
                importlib.import_module("torch.ao.quantization.fx._decomposed")  # Registers those operators.
    try:
        if any(name.endswith("archive_format") for name in members):
            from torch.export.pt2_archive._package import load_pt2  # torch.export.load hides the cause of a failure.

            with path.open("rb") as file:
                return load_pt2(file).exported_programs["model"]
        return torch.load(path, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        cause = first_line(error).split(" from '")[0]
        raise InputError(f"{path}: the code of its classes is not beside it ({cause}). {_SAVE_IT_WHOLE}") from error
    except Exception as error:
        cause = first_line(error).split(". ")[0]
        raise InputError(
            f"{path}: it does not load ({cause}). If it is truncated, or from another version of PyTorch, save it "
            "again. If it has custom operators, give --so_library."
        ) from error
