"""Records the operators that run under it as nodes over immutable values, whatever they do to tensors' memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from arm.base.errors import InputError
from arm.frontend.model import Arguments
from arm.frontend.recurrent import StepCounter
from arm.frontend.trace_decompositions import CANONICAL, EXPANSIONS, decomposition_of
from arm.ir.attributes import Call, InputRef, Loop
from arm.ir.builder import inverse, with_axis
from arm.ir.graph import Node, Origin, Quant, Value

aten = torch.ops.aten
Keep = Callable[[OpOverload, tuple[Any, ...]], bool]
_KEEP_SCALES = (aten.permute.default, aten.slice.Tensor, aten.view.default, aten.clone.default)

# For each view: its parent after the view has been given new contents. The view's own arguments follow.
_WRITE_BACK: dict[OpOverload, Callable[..., Tensor]] = {
    aten.alias.default: lambda parent, new: new,
    aten.view.default: lambda parent, new, shape: new.reshape(parent.shape),
    aten.permute.default: lambda parent, new, dims: new.permute(inverse([d % new.dim() for d in dims])),
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
    aten.as_strided.default: aten.as_strided_scatter.default,
}


@dataclass(eq=False)
class _Memory:
    """What a tensor and all of its views share."""

    writes: int = 0
    constants: list[Value] = field(default_factory=list)  # Their data lies in this memory.


@dataclass(eq=False)
class _Tracked:
    tensor: Tensor
    value: Value
    memory: _Memory
    writes_seen: int = 0
    parent: _Tracked | None = None
    view: tuple[OpOverload, Arguments] | None = None  # How it is made from its parent.


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _scales(op: OpOverload, arguments: Arguments, inputs: list[Value], result: Tensor) -> Quant | None:
    """Of weights that the model dequantizes, and of their views and copies."""
    (args, kwargs), quant = arguments, inputs[0].quant if inputs else None
    with _disable_current_modes():
        if op.namespace == "quantized_decomposed" and op._opname in ("dequantize_per_tensor", "dequantize_per_channel"):
            scales = torch.as_tensor(args[1], dtype=torch.float32)
            if op._opname == "dequantize_per_channel":
                scales = scales.view(with_axis((1,) * result.dim(), args[3] % result.dim(), -1))
            return Quant.per_axis(scales.expand(result.shape)) if result.numel() else None
        if quant and result.numel() and op in _KEEP_SCALES:
            return Quant.per_axis(op(quant.of_elements(inputs[0].shape).contiguous(), *args[1:], **kwargs))
    return None


class Recorder(TorchDispatchMode):
    def __init__(self, keep: Keep) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keep = keep
        self.nodes: list[Node] = []
        self.origin = Origin()
        self.steps = StepCounter(self.refusal)
        self._tracked: dict[int, _Tracked] = {}
        self._splitting: list[OpOverload] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, and the guard against it costs an import and a call each time.

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.origin.source or self.origin.op}: {cause}.")

    def add_input(self, tensor: Tensor, dim_order: tuple[int, ...] | None = None) -> Value:
        value = Value(tuple(tensor.shape), tensor.dtype, dim_order=dim_order)
        self._tracked[id(tensor)] = _Tracked(tensor, value, _Memory())
        return value

    def add_loop(self, operands: list[Tensor], results: list[Tensor], loop: Loop) -> None:
        outputs = tuple(map(self.add_input, results))
        origin = replace(self.origin, op="while_loop")
        self.nodes.append(Node("while_loop", tuple(map(self.read, operands)), outputs, loop, origin))

    def is_constant(self, item: Any) -> bool:
        return not isinstance(item, Tensor) or self.read(item).data is not None

    def was_written(self, tensor: Tensor) -> bool:
        return self._track(tensor).memory.writes > 0

    def read(self, tensor: Tensor) -> Value:
        """The value that `tensor` holds now."""
        if not tensor.numel():
            return Value.constant(tensor)
        tracked = self._track(tensor)
        if tracked.parent and tracked.view and tracked.writes_seen != tracked.memory.writes:
            op, (args, kwargs) = tracked.view
            self._hold(tracked, self._emit(op, ((tracked.parent.tensor, *args), kwargs), [tensor])[0])
        return tracked.value

    def _track(self, tensor: Tensor) -> _Tracked:
        if id(tensor) not in self._tracked:
            value = Value.constant(tensor)
            self._tracked[id(tensor)] = _Tracked(tensor, value, _Memory(constants=[value]))
        return self._tracked[id(tensor)]

    def _hold(self, tracked: _Tracked, value: Value) -> None:
        tracked.value, tracked.writes_seen = value, tracked.memory.writes
        if value.data is tracked.tensor:
            tracked.memory.constants.append(value)

    def _emit(self, op: OpOverload, arguments: Arguments, results: list[Tensor]) -> list[Value]:
        inputs: list[Value] = []

        def operand(tensor: Tensor) -> InputRef:
            inputs.append(self.read(tensor))
            return InputRef(len(inputs) - 1)

        args, kwargs = tree_map_only(Tensor, operand, arguments)
        if all(value.data is not None for value in inputs) and torch.Tag.nondeterministic_seeded not in op.tags:
            return [Value.constant(result, _scales(op, arguments, inputs, result)) for result in results]
        if op is aten.as_strided.default and (not (base := arguments[0][0]).is_contiguous() or base.storage_offset()):
            raise self.refusal("as_strided of a view is not supported: call .clone() or .contiguous() first")
        outputs = tuple(Value(tuple(result.shape), result.dtype) for result in results)
        attrs = Call(op, args, kwargs)
        self.nodes.append(Node("call", tuple(inputs), outputs, attrs, replace(self.origin, op=str(op))))
        return list(outputs)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "assert" in op._schema.name:
            return None
        if op.namespace == "prims":  # PyTorch's decompositions end in these, and each knows its ATen form.
            return self._inside(op.impl_aten, *args, **kwargs)  # type: ignore[attr-defined]
        if op in CANONICAL and (result := self._inside(CANONICAL[op], *args, **kwargs)) is not NotImplemented:
            return result
        varies = not all(self.is_constant(tensor) for tensor in _tensors((args, kwargs)))
        is_kept = varies and self.keep(op, args)
        if varies and not is_kept and (result := self._split(EXPANSIONS.get(op), op, args, kwargs)) is not None:
            return result
        if _is_composite(op) and not is_kept:
            return self._inside(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op._schema.is_mutable:
            return self._mutate(op, args, kwargs)
        if varies and not is_kept and (result := self._split(decomposition_of(op), op, args, kwargs)) is not None:
            return result
        if varies and (torch.Tag.data_dependent_output in op.tags or self._has_varying_shape(op, args)):
            raise self.refusal(f"{op} makes shapes or control flow depend on the input: use torch.where or torch.cond")
        return self._record(op, args, kwargs)

    def _split(self, form: Callable[..., Any] | None, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if form is None or op in self._splitting:
            return None
        self._splitting.append(op)
        result = self._inside(form, *args, **kwargs)
        self._splitting.pop()
        return None if result is NotImplemented else result

    def _has_varying_shape(self, op: OpOverload, args: tuple[Any, ...]) -> bool:
        if op is aten.index.Tensor:
            return any(index.dtype == torch.bool and not self.is_constant(index) for index in _tensors(args[1]))
        return torch.Tag.dynamic_output_shape in op.tags

    def _inside(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _record(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not op.is_view:  # Some operators return their input when they have nothing to do.
            result = tree_map_only(Tensor, lambda t: t.clone() if id(t) in self._tracked else t, result)
        results = _tensors(result)
        for tensor, value in zip(results, self._emit(op, (args, kwargs), results)):
            tracked = _Tracked(tensor, value, _Memory())
            if op.is_view and tensor is not args[0]:
                parent = self._track(args[0])
                tracked = _Tracked(tensor, value, parent.memory, parent=parent, view=(op, (args[1:], kwargs)))
            self._hold(self._tracked.setdefault(id(tensor), tracked), value)
        return result

    def _mutate(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, overload = op._schema.name.split("::")[1], op._overloadname
        if op.namespace == "aten" and "out" in kwargs:
            destination, rest = kwargs["out"], {key: arg for key, arg in kwargs.items() if key != "out"}
            new = self._inside(getattr(aten, name), *args, **rest)
            destination.resize_(new.shape)
        else:
            pure_name = name.replace("__i", "__", 1) if name.startswith("__") else name.removesuffix("_")
            packet = getattr(aten, pure_name, None) if op.namespace == "aten" and pure_name != name else None
            if packet is None:
                raise self.refusal(f"{op} changes its arguments in place, and has no functional form")
            destination, pure = args[0], getattr(packet, overload, packet)
            if torch.Tag.inplace_view in op.tags:
                return self._restride(destination, lambda alias: pure(alias, *args[1:], **kwargs))
            new = self._inside(pure, *args, **kwargs)
        self._write(self._track(destination), new)
        return destination

    def _restride(self, tensor: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
        """`x.transpose_()` and the like: from here on, the tensor is a view of what it was."""
        old = self._track(tensor)
        alias = tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        for constant in old.memory.constants:
            if constant.data is tensor:
                constant.data = alias
        old.tensor, self._tracked[id(alias)] = alias, old
        new = self._inside(view, alias)
        tensor.as_strided_(new.shape, new.stride(), new.storage_offset())
        self._tracked[id(tensor)] = replace(self._track(new), tensor=tensor)
        return tensor

    def _write(self, tracked: _Tracked, new: Tensor) -> None:
        with self:
            new = new.to(tracked.tensor.dtype)
            while tracked.parent and tracked.view:
                op, (args, kwargs) = tracked.view
                if op not in _WRITE_BACK:
                    raise self.refusal(f"writing to a view made by {op} is not supported: call .clone() on it first")
                tracked = tracked.parent
                new = _WRITE_BACK[op](tracked.tensor, new, *args, **kwargs)
            value = self.read(new)
        with _disable_current_modes():
            for constant in tracked.memory.constants:
                assert constant.data is not None
                constant.data = constant.data.clone()
            tracked.tensor.copy_(new.clone())
        tracked.memory.constants.clear()
        tracked.memory.writes += 1
        self._hold(tracked, value if value.data is None else Value.constant(tracked.tensor))
