"""Runs a file's subgraphs as torch calls. An operator computes in float, and its results are then rounded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from arm.frontend.files import MAX_OPERATORS
from arm.frontend.imported import Steps
from arm.frontend.tflite.graph import Operator, Slot, Subgraph, limited
from arm.frontend.trace_complex import Pair
from arm.ir.graph import Quant

_OPS = torch.ops.quantized_decomposed
_MAX_DEPTH = 16
ACTIVATIONS: Sequence[Callable[[Tensor], Tensor]] = (
    lambda x: x,
    torch.relu,
    lambda x: x.clamp(-1, 1),
    lambda x: x.clamp(0, 6),
    torch.tanh,
)


def _grid(quant: Quant, dtype: Any) -> tuple[Any, ...]:
    limits = torch.iinfo(dtype)
    if not limits.min <= quant.zero_point <= limits.max:
        raise ValueError(f"the zero point {quant.zero_point} is out of range")
    return quant.scale, quant.zero_point, limits.min, limits.max, dtype


def quantized(x: Tensor, quant: Quant, dtype: torch.dtype | None) -> Tensor:
    return cast(Tensor, _OPS.quantize_per_tensor(x, *_grid(quant, dtype)))


def dequantized(x: Tensor, quant: Quant) -> Tensor:
    return cast(Tensor, _OPS.dequantize_per_tensor(x, *_grid(quant, x.dtype)))


def rounded(x: Tensor, quant: Quant | None, dtype: torch.dtype | None) -> Tensor:
    """To the nearest of the values that a quantized tensor can hold."""
    return dequantized(quantized(x, quant, dtype), quant) if quant else x


def _real(x: Any, slot: Slot) -> Any:
    """What the elements of a tensor mean."""
    if not isinstance(x, Tensor) or not slot.scales:
        return x.float() if isinstance(x, Tensor) and x.dtype == torch.float16 else x
    if slot.quant:
        return dequantized(x, slot.quant)
    if slot.data is None:
        return x
    scales, zero_points = torch.tensor(slot.scales), torch.tensor(slot.zero_points)
    if x.dtype.itemsize > 1:  # A bias.
        return ((x - zero_points).double() * scales).float().reshape(x.shape)
    return _OPS.dequantize_per_channel(x, scales, zero_points, slot.axis, *_grid(Quant(1.0), x.dtype)[2:])


class Frame:
    """The tensors of one run of a subgraph: as the file stores them, and as what they mean. Each is made on demand."""

    def __init__(self) -> None:
        self._stored: dict[Slot, Any] = {}
        self._real: dict[Slot, Any] = {}

    def stored(self, slot: Slot) -> Any:
        if slot not in self._stored and slot in self._real:
            x, quant = self._real[slot], slot.quant
            self._stored[slot] = quantized(x, quant, slot.dtype) if quant else x.to(slot.dtype)
        if slot not in self._stored and slot.data is None:
            raise ValueError(f"nothing has written the tensor {slot.name}")
        return self._stored.get(slot, slot.data)

    def real(self, slot: Slot) -> Any:
        if slot not in self._real:
            self._real[slot] = _real(self.stored(slot), slot)
        return self._real[slot]

    def write(self, slot: Slot, x: Any, is_exact: bool = False) -> None:
        """An exact result needs no rounding, which leaves the compiler free to fold it into its reader."""
        self._stored.pop(slot, None)
        self._real.pop(slot, None)
        if isinstance(x, Tensor) and x.is_floating_point() and (slot.quant or slot.dtype == torch.float16):
            self._real[slot] = x.float()
            if slot.quant and not is_exact:
                self.stored(slot)
                del self._real[slot]
        elif isinstance(x, Tensor) == (slot.dtype not in (None, torch.complex64)):
            self._stored[slot] = x.to(slot.dtype) if isinstance(x, Tensor) else x
        else:
            raise ValueError(f"the tensor {slot.name} has the wrong type")


@dataclass(frozen=True)
class Call:
    """An operator as an entry of the table sees it. `call[i]` is what its input means, or None if it is left out."""

    op: Operator
    frame: Frame
    machine: Machine
    part: str | None = None  # Of complex inputs, the real or the imaginary part.

    def __getitem__(self, at: int) -> Any:
        slot = self.slot(at)
        x = slot and self.frame.real(slot)
        return getattr(x, self.part) if self.part and isinstance(x, Pair) else x

    def __getattr__(self, option: str) -> Any:
        """As in LiteRT, the options that a file leaves out are 0."""
        return self.op.options.get(option) or 0

    @property
    def inputs(self) -> list[Any]:
        return [self[at] for at in range(len(self.op.inputs))]

    def slot(self, at: int) -> Slot | None:
        return self.op.inputs[at] if at < len(self.op.inputs) else None

    def stored(self, at: int) -> Any:
        slot = self.slot(at)
        return slot and self.frame.stored(slot)

    def offsets(self, at: int, source: int = 0) -> Any:
        """A bias. Its integers are added to the products as they are, whatever scale the file gives them."""
        x, weights, bias = self.slot(source), self.slot(1), self.stored(at)
        if bias is None or bias.is_floating_point() or not (x and x.quant and weights and weights.scales):
            return bias if bias is None else self[at].flatten()
        return (bias.flatten() * torch.tensor(weights.scales, dtype=torch.float64) * x.quant.scale).float()

    def numbers(self, at: int) -> list[Any]:
        """The elements of an input that must be constant."""
        return list(self.machine.steps.numbers(self.stored(at).flatten(), f"input {at}"))

    def number(self, at: int) -> Any:
        (only,) = self.numbers(at)
        return only


@dataclass(frozen=True)
class Form:
    """An entry of the table."""

    compute: Callable[[Call], Any]  # Gives a tensor, or a sequence of them.
    moves: bool = False  # Its results only have elements of its inputs, or zeros.
    activates: bool = False  # Its options may ask for an activation after it.
    rounds_twice: bool = False  # In LiteRT's reference kernel for integers.

    def __call__(self, call: Call) -> list[Any]:
        if self.moves and any(isinstance(x, Pair) for x in call.inputs):
            parts = (self(Call(call.op, call.frame, call.machine, part)) for part in ("real", "imag"))
            return list(map(Pair, *parts))
        result = self.compute(call)
        result = ACTIVATIONS[call.fusedActivationFunction](result) if self.activates else result
        return list(result) if isinstance(result, list | tuple) else [result]


@dataclass
class Machine:
    graphs: Sequence[Subgraph]
    table: Mapping[str, Form]
    steps: Steps
    state_names: Mapping[Slot, str]  # Of the tensors that recurrent operators write in place.
    constants: Mapping[str, Tensor] = field(default_factory=dict)  # The variables that no method writes.
    depth: int = 0
    count: int = 0

    def run(self, graph: Subgraph, inputs: Sequence[Any]) -> list[Any]:
        """Takes and gives tensors as the file stores them."""
        if self.depth > _MAX_DEPTH:
            raise ValueError("its subgraphs call each other without end")
        frame, self.depth = Frame(), self.depth + 1
        for slot, x in zip(graph.inputs, inputs, strict=True):
            frame.write(slot, x)
        for op in graph.operators:
            with self.steps.node(op.kind, op.name, self.table[op.kind].rounds_twice):
                self._apply(op, frame)
        self.depth -= 1
        return [self._output(slot, frame) for slot in graph.outputs]

    def _output(self, slot: Slot, frame: Frame) -> Any:
        with self.steps.node("output", slot.name.partition(";")[0]):
            return frame.stored(slot)

    def _apply(self, op: Operator, frame: Frame) -> None:
        self.count += 1
        if self.count > MAX_OPERATORS:
            raise ValueError(f"with its loops unrolled, the model has more than {MAX_OPERATORS:,} operators")
        for slot in (slot for slot in op.inputs if slot in self.state_names):
            assert slot is not None
            frame.write(slot, self.steps.states[self.state_names[slot]])
        form = self.table[op.kind]
        grids = {(slot.quant, slot.dtype, slot.data is None) for slot in op.inputs if slot and slot.scales}
        for slot, result in zip(op.outputs, form(Call(op, frame, self)), strict=True):
            if isinstance(result, Tensor):
                limited(result.shape)
            frame.write(slot, result, form.moves and grids == {(slot.quant, slot.dtype, True)})

    def keep(self, slot: Slot | None, x: Tensor) -> None:
        """The next value of a tensor that is a variable."""
        if slot is None or slot not in self.state_names:
            raise ValueError("its state is not a variable")
        (frame := Frame()).write(slot, x.reshape(slot.shape))
        self.steps.states[self.state_names[slot]] = frame.stored(slot)
