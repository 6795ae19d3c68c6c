"""A float model with its example inputs: what is exported, and what results are compared with."""

import contextlib
import dataclasses
import inspect
import traceback
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.utils import _pytree as pytree

from arm.base.errors import InputError
from arm.frontend.arrays import StoredArray, describe, first_line, from_numpy, whole
from arm.frontend.attributes import restorers
from arm.frontend.files import MAX_INPUT_BYTES
from arm.frontend.signature import Inputs, Signature, class_count
from arm.frontend.untracked_writes import divert_new_buffers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # The args and kwargs of a call.
_LIBRARIES = (*torch.__path__, str(Path(__file__).parent), contextlib.__file__, "<")


@dataclasses.dataclass(frozen=True)
class Model:
    name: str  # As the user gave it.
    source: torch.nn.Module | torch.export.ExportedProgram
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sample_rate: int | None = None  # As the user gave it.
    notes: tuple[str, ...] = ()  # What was assumed in reading the example.

    @classmethod
    def of(cls, name: str, source: torch.nn.Module | torch.export.ExportedProgram, inputs: Any) -> "Model":
        """`inputs` is a tensor, a tuple or a list of arguments, or a dict of them by name."""
        args, kwargs = (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}
        if isinstance(inputs, Mapping):
            args = (dict(inputs),)
            with contextlib.suppress(TypeError):  # Then the dict itself is the argument.
                module = source if isinstance(source, torch.nn.Module) else source.module()
                bound = inspect.signature(module.forward).bind(**inputs)
                args, kwargs = bound.args, bound.kwargs
        return cls(name, source, *pytree.tree_map(_as_example, (args, kwargs)))

    @cached_property
    def module(self) -> torch.nn.Module:
        return self.source if isinstance(self.source, torch.nn.Module) else self.source.module(check_guards=False)

    @cached_property
    def signature(self) -> Signature:
        if isinstance(self.source, torch.jit.ScriptModule):
            names = [formal.name for formal in cast(Any, self.source).forward.schema.arguments[1:]]
        elif isinstance(self.source, torch.nn.Module):
            formals = inspect.signature(self.source.forward).parameters.values()
            names = [p.name for p in formals if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        else:
            names = self.source.module_call_graph[0].signature.forward_arg_names or []
        names = [*names, *(f"input_{i}" for i in range(len(names), len(self.args)))]
        found = [
            (str(getattr(path[-1], "key", name + pytree.keystr(path))) if path else name, leaf)
            for name, value in (*zip(names, self.args), *self.kwargs.items())
            for path, leaf in pytree.tree_leaves_with_path(value)
            if isinstance(leaf, torch.Tensor)
        ]
        rate = self.sample_rate or _stated_rate(self.source)
        return Signature(tuple(n for n, _ in found), tuple(t for _, t in found), rate, lambda: self._class_count)

    @cached_property
    def _class_count(self) -> int | None:
        with self.evaluating():
            return class_count(self(self.signature.examples))

    @property
    def roots(self) -> list[torch.nn.Module]:
        """The module, and the one that its forward() is a method of, if that is another."""
        both = (self.module, getattr(self.module.forward, "__self__", None))
        return [each for each in dict.fromkeys(both) if isinstance(each, torch.nn.Module)]

    def module_paths(self) -> list[str]:
        paths = [name for name, _ in self.module.named_modules(remove_duplicate=False)]
        nodes = () if isinstance(self.source, torch.nn.Module) else self.source.graph.nodes
        return paths + [name for node in nodes for name, _ in node.meta.get("nn_module_stack", {}).values()]

    def with_example(self, inputs: Inputs) -> "Model":
        args, kwargs = self.arguments(tuple(map(_as_example, inputs)))
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def arguments(self, inputs: Inputs) -> Arguments:
        """The example's arguments, with copies of `inputs` in the place of its tensors."""
        copies = (tensor.clone() for tensor in inputs)
        return cast(Arguments, pytree.tree_map_only(torch.Tensor, lambda _: next(copies), (self.args, self.kwargs)))

    def __call__(self, inputs: Inputs) -> list[torch.Tensor]:
        """Run it, inside `evaluating`."""
        args, kwargs = self.arguments(inputs)
        try:
            return [tensor.clone() for tensor in tensors_in(self.module(*args, **kwargs))]
        except InputError:
            raise
        except Exception as error:
            cause = f"the model fails on its input ({', '.join(map(describe, inputs))}).\n{blame(error)}"
            has_buffers = any(self.module.named_buffers())
            fix = "Give inputs of the shapes and types that it was trained on."
            fix += " If it has state, that carries over from each sample to the next." * has_buffers
            raise InputError(f"{self.name}: {cause}\n{fix}") from error

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, with no fused attention. Calls share their state, and afterwards the model is as before."""
        fast_path = torch.backends.mha.get_fastpath_enabled()
        undo = restorers(self.roots)
        try:
            torch.backends.mha.set_fastpath_enabled(False)
            with contextlib.suppress(NotImplementedError):  # An exported module has its mode built in.
                for root in self.roots:
                    root.eval()
            for layer in (layer for root in self.roots for layer in root.modules()):
                divert_new_buffers(layer)
            with torch.no_grad():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
            for restore in undo:
                restore()


def tensors_in(result: Any) -> list[torch.Tensor]:
    """The tensors of a model's result, which may be nested in tuples, lists, dicts and dataclasses."""
    tensors = []
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif isinstance(leaf, Mapping):
            tensors += tensors_in(list(leaf.values()))
        elif dataclasses.is_dataclass(leaf):
            tensors += tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return tensors


def blame(error: BaseException) -> str:
    """An error from the user's code, and the line of it that was running."""
    cause = f"  {type(error).__name__}: {first_line(error)}"
    if isinstance(error, SyntaxError) and error.filename:
        return f"  {error.filename}:{error.lineno}: {(error.text or '').strip()[:200]}\n{cause}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f"  {own[-1].filename}:{own[-1].lineno}: {own[-1].line}\n{cause}" if own else cause


def _stated_rate(source: object) -> int | None:
    """The attribute sample_rate of the model, or else of its layers if they agree. torchaudio's have one."""
    layers = list(source.modules()) if isinstance(source, torch.nn.Module) else []
    for some in (layers[:1], layers):
        stated = (vars(layer).get(name) for layer in some for name in ("sample_rate", "sampling_rate", "orig_freq"))
        if len(rates := {int(rate) for rate in stated if isinstance(rate, int | float) and rate >= 1}) == 1:
            return rates.pop()
    return None


def _as_example(value: Any) -> Any:
    """A tensor of its own, in one of the layouts that a runtime takes."""
    if isinstance(value, StoredArray):
        value = whole(value)
    elif isinstance(value, np.ndarray):
        value = from_numpy(value)
    if not isinstance(value, torch.Tensor):
        return value
    if value.nbytes > MAX_INPUT_BYTES:
        raise InputError(f"An input of {describe(value)} is over the limit of {MAX_INPUT_BYTES >> 30} GiB.")
    last = not value.is_contiguous() and value.is_contiguous(memory_format=torch.channels_last)
    return value.detach().cpu().clone(memory_format=torch.channels_last if last else torch.contiguous_format)
