"""Makes a source of whatever a user gives as a model."""

import difflib
import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from arm.api.request import Request
from arm.base.errors import InputError
from arm.base.installed import needing
from arm.frontend import torchscript
from arm.frontend.files import IMPORTERS, MAX_MODEL_BYTES, check_file, is_pretrained
from arm.frontend.imported import ImportedFile, ImportedSource
from arm.frontend.models import as_methods, as_model, load_model
from arm.frontend.pretrained.hub import load_pretrained
from arm.frontend.torch_source import TorchSource


@contextmanager
def opened(model: Any, inputs: Any, request: Request) -> Iterator[TorchSource | ImportedSource]:
    """A model file's neighbours can be imported for as long as the context lasts."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if name and is_pretrained(name):
        if request.options.quantize and request.calibration_data is None and inputs is None:
            raise InputError(f"{name}: give --calibration_data, with texts, sound or images like those it will meet.")
        yield _for_request(load_pretrained(name, inputs, request.options.context), request)
    elif request.options.context:
        raise InputError("--context is for a Hugging Face model. Leave it out: this model's shapes are its example's.")
    elif name and (kind := IMPORTERS.get(Path(name).suffix.lower())):
        yield _imported(name, _read(Path(name), kind), inputs, request)
    elif isinstance(model, torch.jit.ScriptModule) or (name and torchscript.is_torchscript(Path(name))):
        module, name = torchscript.load(Path(name)) if name else model, name or model.original_name
        file = torchscript.TorchScriptFile(name, module, inputs)
        yield _imported(name, file, file.examples, request)
    elif name is not None:
        with load_model(name, inputs, request.images, request.sample_rate) as loaded:
            yield _for_request(TorchSource({"forward": loaded}), request)
    elif isinstance(model, Mapping) and not any(map(torch.is_tensor, model.values())):
        yield _for_request(TorchSource(as_methods(model, inputs)), request)
    else:
        only = as_model(type(getattr(model, "__self__", model)).__name__, model, inputs)
        yield _for_request(TorchSource({"forward": only}), request)


def _read(path: Path, kind: str) -> ImportedFile:
    check_file(path, MAX_MODEL_BYTES)
    with needing(f"A {path.suffix} file", f"arm-aot[{kind}]", f"//arm:aot_compiler_{kind} or //arm:run_{kind}"):
        importer = importlib.import_module(f"arm.frontend.{kind}.file")
    file: ImportedFile = importer.read(path)
    return file


def _imported(name: str, file: ImportedFile, inputs: Any, request: Request) -> ImportedSource:
    source = ImportedSource(name, file, inputs, request.images, request.sample_rate)
    _check_modules(request, source.module_paths, "Give the name of a node, as the report has it.")
    return source


def _check_modules(request: Request, paths: Callable[[], list[str]], fix: str) -> None:
    known = paths() if request.options.module_precision else []
    for path in (path for path in request.options.module_precision if path not in known):
        close = "".join(f"Did you mean {name}?" for name in difflib.get_close_matches(path, known, n=1))
        raise InputError(f"The model has no module {path}. {close or fix}")


def _for_request(source: TorchSource, request: Request) -> TorchSource:
    options, models, fix = request.options, source.models, "Give a path from named_modules()."
    _check_modules(request, lambda: [path for model in models.values() for path in model.module_paths()], fix)
    channels_last = options.target.channels_last and options.quantize and not request.explicit_layout
    models = {name: replace(model, sample_rate=request.sample_rate) for name, model in models.items()}
    return replace(source, models=models, try_strict=request.try_strict, channels_last=channels_last)
