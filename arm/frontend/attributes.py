"""What a model holds in plain Python attributes: which of them a call changes, and how to put them back."""

import dis
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

_MAX_DEPTH = 4  # Below an attribute. A model may hold a whole data set or a trainer.
_TORCHS_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs", "forward", "register_buffer"}
_PLAIN = (int, float, complex, str, bytes, np.generic)


@dataclass(frozen=True)
class Attribute:
    """Of a layer or its class, or a global or enclosing variable that a function of theirs names."""

    label: str = field(compare=False)
    owner: Any = field(compare=False)  # A dict of variables, a class or a closure's cell.
    key: str
    home: int  # The identity of `owner`.

    def get(self) -> Any:
        try:
            return self.owner[self.key] if isinstance(self.owner, dict) else getattr(self.owner, self.key)
        except (KeyError, ValueError):  # It has no value yet.
            return None

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.key] = value
        elif self.get() is not value:
            setattr(self.owner, self.key, value)


def attributes(roots: list[nn.Module]) -> list[Attribute]:
    found, classes, functions = [], dict[type, None](), []
    for path, layer in (pair for root in roots for pair in root.named_modules(prefix="self")):
        names = vars(layer)
        found += [Attribute(f"{path}.{key}", names, key, id(names)) for key in names if key not in _TORCHS_OWN]
        classes |= dict.fromkeys(type(layer).__mro__)
        functions += [getattr(layer.forward, "__func__", layer.forward), *names.values()]
    for kind in (kind for kind in classes if _is_users(kind)):
        keys = (key for key, value in vars(kind).items() if key[:2] != "__" and not hasattr(value, "__get__"))
        found += [Attribute(f"{kind.__name__}.{key}", kind, key, id(kind)) for key in keys]
    for function in dict.fromkeys(each for each in functions if isinstance(each, FunctionType) and _is_users(each)):
        names, cells = function.__globals__, zip(function.__code__.co_freevars, function.__closure__ or ())
        keys = (key for key in _globals(function.__code__) if key in names)
        found += [Attribute(f"the global {key}", names, key, id(names)) for key in keys]
        found += [Attribute(f"the variable {name}", cell, "cell_contents", id(cell)) for name, cell in cells]
    return list(dict.fromkeys(found))


def _is_users(definition: type | FunctionType) -> bool:
    package = str(definition.__module__).partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names


@cache
def _globals(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]


def contents(value: Any, depth: int = 0) -> Iterator[Any]:
    """The value and all that it holds."""
    yield value
    parts = _parts(value)
    if parts is not None and depth < _MAX_DEPTH:
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from contents(part, depth + 1)


def _parts(value: Any) -> Any:
    if isinstance(value, dict | list | tuple | set | deque):
        return value
    is_users = _is_users(type(value)) and not isinstance(value, nn.Module | ModuleType | type)
    return getattr(value, "__dict__", None) if is_users or isinstance(value, SimpleNamespace) else None


def snapshot(value: Any) -> list[Any]:
    """Arrays are copied. Tensors are not: the tracer sees writes to those."""
    return [item.copy() if isinstance(item, np.ndarray) else item for item in contents(value)]


def is_same(old: list[Any], new: list[Any], by_value: bool = False) -> bool:
    """Of two snapshots. Tensors are compared by identity, unless `by_value`."""

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return a is b or (by_value and a.shape == b.shape and bool(((a == b) | (a != a)).all()))
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            return a.tobytes() == b.tobytes()
        return a is b or (type(a) is type(b) and (not isinstance(a, _PLAIN) or bool(a == b)))

    return len(old) == len(new) and all(map(same, old, new))


def restorers(roots: list[nn.Module]) -> list[Callable[[], object]]:
    """Functions that put back what the attributes hold now."""
    layers = dict.fromkeys(layer for root in roots for layer in root.modules())
    held = [item for each in attributes(roots) for item in contents(each.get())]
    held += [item for layer in layers for item in (vars(layer), layer._buffers, *layer._buffers.values())]
    undo: list[Callable[[], object]] = [partial(each.set, each.get()) for each in attributes(roots)]
    for item in {id(item): item for item in held}.values():
        if isinstance(item, Tensor) and not (item.is_inference() or item.is_sparse or isinstance(item, nn.Parameter)):
            undo.append(partial(_restore_tensor, item, item.clone(), item._version, item.detach()))
        elif isinstance(item, np.ndarray) and item.flags.writeable:
            undo.append(partial(np.copyto, item, item.copy()))
        elif type(parts := _parts(item)) is not tuple and hasattr(parts, "clear"):
            undo.append(partial(_refill, parts, dict(parts) if isinstance(parts, dict) else list(parts)))
    return undo


def _restore_tensor(tensor: Tensor, data: Tensor, version: int, memory: Tensor) -> None:
    if tensor.data_ptr() != memory.data_ptr():
        tensor.data = memory
    if tensor._version != version or not tensor.equal(data):  # A write through .data leaves the version as it is.
        tensor.detach().copy_(data)


def _refill(container: Any, items: Any) -> None:
    now, then = ([*each, *each.values()] if isinstance(each, dict) else list(each) for each in (container, items))
    if list(map(id, now)) != list(map(id, then)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(items)
