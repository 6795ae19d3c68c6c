"""Recurrent operators, variables and control flow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.frontend.files import MAX_UNROLLED_STEPS
from arm.frontend.tflite.graph import Operator
from arm.frontend.tflite.running import ACTIVATIONS, Call, rounded
from arm.ir.graph import Quant

_TANH = 4
# The fixed formats of LiteRT's integer LSTM: before a gate's function, and after it.
_BEFORE, _AFTER = Quant(2.0**-12), Quant(2.0**-15)
# Of an LSTM's inputs, where each group of four starts. The gates are input, forget, cell and output, as in PyTorch.
_WEIGHTS, _RECURRENT, _BIASES, _NORMS = 1, 5, 12, 20
_PEEPHOLES, _PROJECTION, _HIDDEN, _CELL = {0: 9, 1: 10, 3: 11}, 16, 18, 19


def _over_time(call: Call, sweep: Callable[[Tensor], Tensor]) -> Tensor:
    """`sweep` has the steps first. An operator for one step has no axis for them."""
    x = call[0]
    if x.dim() == 2:
        return sweep(x[None])[0]
    is_time_major = call.op.options.get("timeMajor", True)
    return sweep(x) if is_time_major else sweep(x.transpose(0, 1)).transpose(0, 1)


def _steps(x: Tensor) -> range:
    if len(x) > MAX_UNROLLED_STEPS:
        raise ValueError(f"it has {len(x):,} steps, and at most {MAX_UNROLLED_STEPS:,} are unrolled")
    return range(len(x))


def _round_as(call: Call, at: int, x: Tensor) -> Tensor:
    slot = call.slot(at)
    return rounded(x, slot.quant, slot.dtype) if slot else x


def lstm(call: Call) -> Tensor:
    if call.kernelType or call.diagonalRecurrentTensors:
        raise ValueError("only the full kernel, with whole recurrent matrices, is supported")
    is_integer = not call.stored(_CELL).is_floating_point()
    extras = (*_PEEPHOLES.values(), _PROJECTION, _NORMS + 1)
    is_plain = call.slot(_WEIGHTS) and not any(map(call.slot, extras)) and call.fusedActivationFunction == _TANH
    sweep = _plain_lstm if is_plain and not is_integer and not call.cellClip else _unrolled_lstm

    def keeping_state(x: Tensor) -> Tensor:
        y, hidden, cell = sweep(call, x, *(call[at].reshape(x.shape[1], -1) for at in (_HIDDEN, _CELL)))
        call.machine.keep(call.slot(_HIDDEN), hidden)
        call.machine.keep(call.slot(_CELL), cell)
        return y

    return _over_time(call, keeping_state)


def _plain_lstm(call: Call, x: Tensor, hidden: Tensor, cell: Tensor) -> Sequence[Tensor]:
    """PyTorch's own, which can stay a loop."""
    groups = [torch.cat([call[first + gate] for gate in range(4)]) for first in (_WEIGHTS, _RECURRENT, _BIASES)]
    parameters = [*groups, torch.zeros_like(groups[2])]
    return torch.lstm(x, (hidden[None], cell[None]), parameters, True, 1, 0.0, False, False, False)


def _unrolled_lstm(call: Call, x: Tensor, hidden: Tensor, cell: Tensor) -> Sequence[Tensor]:
    activation, has_norms = ACTIVATIONS[call.fusedActivationFunction], call.slot(_NORMS + 1) is not None
    is_integer, gates = not call.stored(_CELL).is_floating_point(), [g for g in range(4) if call.slot(_WEIGHTS + g)]

    def fixed(x: Tensor, quant: Quant) -> Tensor:
        return rounded(x, quant, torch.int16) if is_integer else x

    def term(x: Tensor) -> Tensor:
        return x if has_norms else fixed(x, _BEFORE)

    given = {g: term(F.linear(x, call[_WEIGHTS + g], None if has_norms else call[_BIASES + g])) for g in gates}

    def gate(g: int, step: int) -> Tensor:
        total = given[g][step] + term(F.linear(hidden, call[_RECURRENT + g]))
        if g in _PEEPHOLES and call.slot(_PEEPHOLES[g]):
            total = term(total) + term(cell * call[_PEEPHOLES[g]])
        if has_norms:
            total = F.layer_norm(total, total.shape[-1:], call[_NORMS + g], call[_BIASES + g], 1e-8)
        return fixed((activation if g == 2 else torch.sigmoid)(fixed(total, _BEFORE)), _AFTER)

    results = []
    for step in _steps(x):
        keep = gate(1, step)
        admit = gate(0, step) if 0 in gates else fixed(1 - keep, _AFTER)
        cell = _round_as(call, _CELL, keep * cell) + _round_as(call, _CELL, admit * gate(2, step))
        cell = _round_as(call, _CELL, cell.clamp(-call.cellClip, call.cellClip) if call.cellClip > 0 else cell)
        hidden = gate(3, step) * fixed(activation(cell), _AFTER)
        if call.slot(_PROJECTION):
            hidden = F.linear(hidden, call[_PROJECTION], call[_PROJECTION + 1])
            hidden = hidden.clamp(-call.projClip, call.projClip) if call.projClip > 0 else hidden
        results.append(hidden := _round_as(call, _HIDDEN, hidden))
    return torch.stack(results), hidden, cell


def rnn(call: Call) -> Tensor:
    def sweep(x: Tensor) -> Tensor:
        given, results = F.linear(x, call[1], call[3]), [call[4]]
        for step in _steps(x):
            results.append(ACTIVATIONS[call.fusedActivationFunction](given[step] + F.linear(results[-1], call[2])))
        call.machine.keep(call.slot(4), results[-1])
        return torch.stack(results[1:])

    return _over_time(call, sweep)


def svdf(call: Call) -> Tensor:
    """Each filter keeps its last features, and weighs them by their age. A unit is the sum of `rank` filters."""
    x, feature_weights, time_weights, bias, state = call.inputs
    features = _round_as(call, 4, F.linear(x, feature_weights))
    memory = torch.cat([state.reshape(len(x), *time_weights.shape)[..., 1:], features[..., None]], -1)
    call.machine.keep(call.slot(4), memory)
    weights = time_weights.reshape(len(time_weights) // call.rank, 1, -1)
    return F.conv1d(memory.reshape(len(x), len(weights), -1), weights, bias, groups=len(weights))[..., 0]


def variable_name(op: Operator) -> str:
    parts = (op.options.get(key) for key in ("container", "sharedName"))
    return "/".join(part.decode(errors="replace") for part in parts if part)


def read_variable(call: Call) -> Tensor:
    variables = {**call.machine.constants, **call.machine.steps.states}
    if call[0] not in variables:
        raise ValueError(f"the variable {call[0]} has no first value")
    return variables[call[0]]


def assign_variable(call: Call) -> tuple[()]:
    states, new = call.machine.steps.states, call.stored(1)
    old = states.get(call[0], new)
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise ValueError(f"it changes the shape or the type of the variable {call[0]}")
    states[call[0]] = new
    return ()


def subgraph(call: Call, index: int, inputs: Sequence[Any] | None = None, skipped: int = 0) -> list[Any]:
    if not 0 <= index < len(call.machine.graphs):
        raise ValueError(f"there is no subgraph {index}")
    inputs = [call.stored(at) for at in range(skipped, len(call.op.inputs))] if inputs is None else inputs
    return call.machine.run(call.machine.graphs[index], inputs)


def branch(call: Call) -> list[Any]:
    """Unless the choice is constant, both branches are computed, as for torch.cond."""
    steps, indices = call.machine.steps, (call.thenSubgraphIndex, call.elseSubgraphIndex)
    if steps.is_constant(call[0]):
        return subgraph(call, indices[not call.number(0)], skipped=1)
    before, sides = dict(steps.states), []
    for index in indices:
        steps.states.update(before)
        sides.append([*subgraph(call, index, skipped=1), *map(steps.states.__getitem__, before)])
    chosen = [a if a is b else torch.where(call[0].reshape(()), a, b) for a, b in zip(*sides, strict=True)]
    steps.states.update(zip(before, chosen[len(call.op.outputs) :]))
    return chosen[: len(call.op.outputs)]


def loop(call: Call) -> list[Any]:
    carried = [call.stored(at) for at in range(len(call.op.inputs))]
    for _ in range(MAX_UNROLLED_STEPS + 1):
        (goes_on,) = subgraph(call, call.condSubgraphIndex, carried)
        if not call.machine.steps.numbers(goes_on.reshape(()), "number of steps"):
            return carried
        carried = subgraph(call, call.bodySubgraphIndex, carried)
    raise ValueError(f"it takes more than {MAX_UNROLLED_STEPS:,} steps")
