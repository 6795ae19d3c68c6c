"""Counts the steps of recurrent layers, and keeps torch.export from going through them one by one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from arm.base.errors import InputError
from arm.frontend.files import MAX_RECURRENT_STEPS, MAX_UNROLLED_STEPS

_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LAYERS = {getattr(torch.ops.aten, kind).input: kind for kind in _KINDS}
_CELLS = {getattr(torch.ops.aten, f"{kind}_cell").default: f"{kind}_cell" for kind in _KINDS}
_OPERATORS = {getattr(torch, name): op for op, name in (_LAYERS | _CELLS).items()}
_STEPS_SPARED = 8  # Export takes about 15 ms for each step, and the operator counter counts ten operators.


def steps_of(op: OpOverload, args: Sequence[Any]) -> int:
    """The length of a recurrent layer's sequence, 1 for a cell, and 0 for any other operator."""
    return int(args[0].shape[1 if args[8] else 0] if op in _LAYERS else op in _CELLS)


class StepCounter:
    """Calibration and the check run each step, and the compiler has to translate each call."""

    def __init__(self, refusal: Callable[[str], InputError]) -> None:
        self.refusal, self.calls, self.steps = refusal, 0, 0

    def add(self, op: OpOverload, args: Sequence[Any]) -> None:
        if not (steps := steps_of(op, args)):
            return
        sweeps = args[4] * (1 + args[7]) if op in _LAYERS else 1
        self.calls, self.steps = self.calls + sweeps, self.steps + steps * sweeps
        if self.calls > MAX_UNROLLED_STEPS:
            raise self.refusal(
                f"the model calls recurrent cells or layers more than {MAX_UNROLLED_STEPS:,} times, and export unrolls "
                "a Python loop. Give the whole sequence to an nn.LSTM, nn.GRU or nn.RNN, which stays a loop, or "
                "compile one step and keep its state in buffers"
            )
        if self.steps > MAX_RECURRENT_STEPS:
            raise self.refusal(
                f"its recurrent layers take {self.steps:,} steps in one call, over the limit of {MAX_RECURRENT_STEPS:,}"
                ". Give each call a part of the sequence, and keep the state between calls in buffers"
            )


def _operator(function: Any, args: Sequence[Any]) -> OpOverload | None:
    """A layer over a packed sequence has a tensor in the place of `has_biases`, or a list."""
    op = function if function in _LAYERS or function in _CELLS else _OPERATORS.get(function)
    return None if op in _LAYERS and not (len(args) == 9 and isinstance(args[3], bool)) else op


class CountingSteps(TorchFunctionMode):
    """For a run of the model under a dispatch mode, from which it hides what a long layer does inside."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.counter, self.longest = StepCounter(lambda cause: InputError(f"{name}: {cause}.")), 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op := _operator(func, args):
            self.counter.add(op, args)
            self.longest = max(self.longest, steps_of(op, args))
            if steps_of(op, args) > _STEPS_SPARED:
                with _disable_current_modes():
                    return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    @property
    def found_long_layer(self) -> bool:
        return self.longest > _STEPS_SPARED


def _shapes(op: OpOverload, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Those of one step, with the sequence's length. As in PyTorch, the result is stored step by step."""
    axis = int(args[7])
    y, *state = op(x.narrow(axis, 0, 1), *args)
    return y.new_empty(x.shape[axis], y.shape[1 - axis], y.shape[2]).transpose(0, axis), *state


def _stand_in(op: OpOverload, kind: str) -> OpOverload:
    schema = str(op._schema)
    torch.library.define(f"arm_aot::{kind}", schema[schema.index("(") :])
    torch.library.impl(f"arm_aot::{kind}", "CPU", op)
    torch.library.register_fake(f"arm_aot::{kind}", partial(_shapes, op))
    stand_in: OpOverload = getattr(torch.ops.arm_aot, kind).default
    return stand_in


_STAND_INS = {op: _stand_in(op, kind) for op, kind in _LAYERS.items()}


class WithStandIns(TorchFunctionMode):
    """Export finds the shapes of a layer's results by running every step. Of a stand-in it asks only for the shapes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = _operator(func, args)
        return (_STAND_INS[op] if op in _LAYERS else func)(*args, **(kwargs or {}))


def remove_stand_ins(exported: ExportedProgram) -> None:
    for module in (each for each in exported.graph_module.modules() if isinstance(each, GraphModule)):
        for op, stand_in in _STAND_INS.items():
            for node in module.graph.find_nodes(op="call_function", target=stand_in):
                node.target = op
        module.recompile()
