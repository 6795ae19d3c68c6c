"""LSTM, GRU and plain RNN, as layers and as cells.

A short layer is unrolled, and a long one is a loop of one step. Its inputs are projected for all steps at once, so
those weights are fetched once, and gates that share a function share a product and a table. The terms of a new state
stay wide until they are summed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from arm.base.errors import Unsupported
from arm.compiler.lowering.rules import Lowering, aten, data_of, rule
from arm.ir.builder import Builder
from arm.ir.graph import Value
from arm.ir.loops import repeat

State = tuple[Value, ...]
_MAX_PROJECTED_BYTES = 1 << 16  # Past that, a loop saves the RAM, and projects each step's input as it comes to it.


@dataclass(frozen=True)
class _Cell:
    gates: Sequence[Sequence[int]]  # PyTorch's gates, in the groups that are computed together.
    step: Callable[[Builder, Sequence[Value], Sequence[Value], State], State]


def _wide_sum(b: Builder, x: Value, y: Value) -> Value:
    with b.wide():
        return b.add(x, y)


def _parts(b: Builder, x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [b.slice(x, -1, at, at + width) for at in range(0, x.shape[-1], width)]


def _lstm_step(b: Builder, given: Sequence[Value], fed_back: Sequence[Value], state: State) -> State:
    admit, keep, show = _parts(b, b.elementwise("sigmoid", b.add(given[0], fed_back[0])), 3)
    news = b.elementwise("tanh", b.add(given[1], fed_back[1]))
    cell = _wide_sum(b, b.mul(keep, state[1]), b.mul(admit, news))
    return b.mul(show, b.elementwise("tanh", cell)), cell


def _gru_step(b: Builder, given: Sequence[Value], fed_back: Sequence[Value], state: State) -> State:
    reset, keep = _parts(b, b.elementwise("sigmoid", b.add(given[0], fed_back[0])), 2)
    news = b.elementwise("tanh", b.add(given[1], b.mul(reset, fed_back[1])))
    return (_wide_sum(b, b.mul(keep, state[0]), b.mul(b.sub(1, keep), news)),)


_CELLS = {
    "lstm": _Cell([(0, 1, 3), (2,)], _lstm_step),
    "gru": _Cell([(0, 1), (2,)], _gru_step),
    "rnn_tanh": _Cell([(0,)], lambda b, x, h, _: (b.elementwise("tanh", b.add(x[0], h[0])),)),
    "rnn_relu": _Cell([(0,)], lambda b, x, h, _: (b.clamp(b.add(x[0], h[0]), low=0.0),)),
}


def _projection(b: Builder, cell: _Cell, weight: Value, bias: Value | None) -> Callable[[Value], list[Value]]:
    rows = data_of(weight, "weights")
    offsets = torch.zeros(len(rows), dtype=rows.dtype) if bias is None else data_of(bias, "biases")

    def grouped(tensor: Tensor) -> list[Tensor]:
        gates = tensor.chunk(sum(map(len, cell.gates)))
        return [torch.cat([gates[gate] for gate in group]) for group in cell.gates]

    groups = list(zip(grouped(rows), grouped(offsets)))
    return lambda x: [b.linear(x, *group) for group in groups]


def _one_step(cell: _Cell) -> Callable[..., State]:
    def lower(b: Lowering, x: Value, state: Any, w_in: Value, w_back: Value, b_in: Any, b_back: Any) -> State:
        state = (state,) if isinstance(state, Value) else tuple(state)
        return cell.step(b, _projection(b, cell, w_in, b_in)(x), _projection(b, cell, w_back, b_back)(state[0]), state)

    return lower


def _sweep(
    b: Builder, cell: _Cell, x: Value, state: State, parameters: Sequence[Value], has_biases: bool, backwards: bool
) -> tuple[Value, State]:
    """One direction of one layer, over x of (steps, batch, features)."""
    biases = parameters[2:4] if has_biases else (None, None)
    project, feed_back = (_projection(b, cell, *pair) for pair in zip(parameters[:2], biases))

    def advance(state: Sequence[Value], given: Sequence[Value]) -> tuple[State, State]:
        state = cell.step(b, given, feed_back(state[0]), tuple(state))
        if len(parameters) % 2:  # An LSTM with a projection.
            state = (b.linear(state[0], data_of(parameters[-1], "weights")), *state[1:])
        return state, state[:1]

    if x.shape[0] > b.target.max_unrolled_steps:
        projected = x.shape[0] * x.shape[1] * parameters[0].shape[0]
        if projected <= x.numel or projected * (1 if b.quantized else x.dtype.itemsize) <= _MAX_PROJECTED_BYTES:
            final, (y,) = repeat(b, advance, state, project(x), backwards)
        else:
            final, (y,) = repeat(b, lambda state, parts: advance(state, project(parts[0])), state, [x], backwards)
        return y, tuple(final)
    given, steps, results = project(x), range(x.shape[0]), {}
    for step in reversed(steps) if backwards else steps:
        state, (results[step],) = advance(state, [b.slice(group, 0, step, step + 1) for group in given])
    return b.concat([results[step] for step in steps], 0), state


def _layers(cell: _Cell) -> Callable[..., State]:
    def lower(
        b: Lowering,
        x: Value,
        initial: Any,
        parameters: Sequence[Value],
        has_biases: bool,
        layers: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> State:
        if training and dropout:
            raise Unsupported("it has dropout: call model.eval() before exporting")
        initial, directions = [initial] if isinstance(initial, Value) else initial, 1 + bidirectional
        count, finals = len(parameters) // (layers * directions), list[State]()
        x = b.move_axis(x, 1, 0) if batch_first else x
        for _ in range(layers):
            outputs = []
            for direction in range(directions):
                at = len(finals)
                state = tuple(b.slice(part, 0, at, at + 1) for part in initial)
                y, final = _sweep(b, cell, x, state, parameters[at * count :][:count], has_biases, direction == 1)
                outputs.append(y)
                finals.append(final)
            x = b.concat(outputs, 2)
        return (b.move_axis(x, 0, 1) if batch_first else x, *(b.concat(parts, 0) for parts in zip(*finals)))

    return lower


for _name, _cell in _CELLS.items():
    rule(getattr(aten, _name).input)(_layers(_cell))
    rule(getattr(aten, f"{_name}_cell").default)(_one_step(_cell))
