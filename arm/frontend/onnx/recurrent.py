"""ONNX's LSTM, GRU and RNN: PyTorch's layers where those compute the same, or else step by step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from arm.frontend.files import MAX_UNROLLED_STEPS
from arm.frontend.onnx.elementwise import ELEMENTWISE
from arm.frontend.onnx.entries import Entry, is_constant, require

Function = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]

# By the activations that each of PyTorch's layers has: the layer, and ONNX's gates in its order.
_LAYERS: dict[tuple[str, ...], tuple[Any, tuple[int, ...]]] = {
    ("sigmoid", "tanh", "tanh"): (torch.lstm, (0, 2, 3, 1)),
    ("sigmoid", "tanh"): (torch.gru, (1, 0, 2)),
    ("tanh",): (torch.rnn_tanh, (0,)),
    ("relu",): (torch.rnn_relu, (0,)),
}
# How many of alpha and beta each activation takes.
_ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0}
_ACTIVATIONS |= {"Elu": 1, "LeakyRelu": 1, "ThresholdedRelu": 1, "HardSigmoid": 2}


def _activation(name: str, alphas: list[float], betas: list[float]) -> Function:
    known = {each.lower(): each for each in _ACTIVATIONS}
    require(name in known, f"the activation {name} is not supported")
    taken = (("alpha", alphas), ("beta", betas))[: _ACTIVATIONS[known[name]]]
    attributes = {key: values.pop(0) for key, values in taken if values}
    return lambda x: ELEMENTWISE[known[name]](x, **attributes)


def _step(x: Tensor, state: State, r: Tensor, bias: Tensor, peep: Any, f: Sequence[Function], limit: Any) -> State:
    """`x` is projected already. A GRU comes with `peep` as its linear_before_reset."""
    h, width = state[0], r.shape[1]
    if len(f) == 1:
        return (f[0](limit(x + F.linear(h, r, bias))),)
    if len(f) == 2:
        (r_gates, r_new), (b_gates, b_new), (x_gates, x_new) = (
            r.split(2 * width),
            bias.split(2 * width),
            x.split(2 * width, 1),
        )
        keep, reset = f[0](limit(x_gates + F.linear(h, r_gates, b_gates))).chunk(2, 1)
        fed_back = reset * F.linear(h, r_new, b_new) if peep else F.linear(reset * h, r_new, b_new)
        return (keep * h + (1 - keep) * f[1](limit(x_new + fed_back)),)
    admit, show, keep, new = (x + F.linear(h, r, bias)).chunk(4, 1)

    def gate(total: Tensor, at: int, cell: Tensor) -> Tensor:
        return f[0](limit(total if peep is None else total + peep.chunk(3)[at] * cell))

    cell = gate(keep, 2, state[1]) * state[1] + gate(admit, 0, state[1]) * f[1](limit(new))
    return gate(show, 1, cell) * f[2](cell), cell


def _layer(
    usual: Sequence[str],
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    peepholes: Any,
    is_usual: bool,
    /,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> State:
    x, w, r, bias, lengths = tensors
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    require(len(w) == len(backwards) and hidden_size in (0, r.shape[2]), "its weights do not fit its attributes")
    x, *given = (each.transpose(0, 1) if layout and each is not None else each for each in (x, *initial))  # type: ignore[assignment]
    states = [x.new_zeros(len(w), x.shape[1], r.shape[2]) if each is None else each for each in given]
    parameters = (w, r, *(x.new_zeros(len(w), 2 * w.shape[1]) if bias is None else bias).chunk(2, 1))
    names = [name.lower() for name in activations or list(usual) * len(w)][: len(usual) * len(w)]
    lengths = None if lengths is None or (is_constant(lengths) and bool((lengths == len(x)).all())) else lengths
    layer, order = _LAYERS.get(kind := tuple(names[: len(usual)]), (None, ()))
    if layer and is_usual and clip is None and lengths is None and names == list(kind) * len(w):
        flat = [
            torch.cat([p[at].chunk(len(order))[gate] for gate in order]) for at in range(len(w)) for p in parameters
        ]
        x, state = x.flip(0) if backwards[0] else x, states if len(states) > 1 else states[0]
        y, *finals = layer(x, state, flat, True, 1, 0.0, False, len(w) == 2, False)
        y = (y.flip(0) if backwards[0] else y).unflatten(2, (len(w), -1)).transpose(1, 2)
    else:
        require(len(x) <= MAX_UNROLLED_STEPS, f"PyTorch has no such layer, and it has over {MAX_UNROLLED_STEPS} steps")
        alphas, betas, sweeps, ends = list(activation_alpha), list(activation_beta), [], []
        limit = (lambda total: total) if clip is None else (lambda total: total.clamp(-clip, clip))
        for at, is_backwards in enumerate(backwards):
            functions = [_activation(name, alphas, betas) for name in names[at * len(usual) :][: len(usual)]]
            projected, now, rows = F.linear(x, w[at], parameters[2][at]), tuple(each[at] for each in states), {}
            peep = peepholes[at] if isinstance(peepholes, Tensor) else peepholes
            for step in range(len(x))[:: -1 if is_backwards else 1]:
                new = _step(projected[step], now, r[at], parameters[3][at], peep, functions, limit)
                counts = None if lengths is None else (lengths > step)[:, None]
                now = new if counts is None else tuple(torch.where(counts, *pair) for pair in zip(new, now))
                rows[step] = new[0] if counts is None else new[0] * counts
            sweeps.append(torch.stack([rows[step] for step in range(len(x))]))
            ends.append(now)
        y, finals = torch.stack(sweeps, 1), [torch.stack(each) for each in zip(*ends)]
    return (y.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in finals)) if layout else (y, *finals)


def _lstm(*tensors: Any, input_forget: int = 0, **attributes: Any) -> State:
    x, w, r, bias, lengths, h, c, peepholes = list(tensors) + [None] * (8 - len(tensors))
    require(not input_forget, "input_forget is not supported")
    is_usual = peepholes is None or (is_constant(peepholes) and not peepholes.any())
    return _layer(("sigmoid", "tanh", "tanh"), (x, w, r, bias, lengths), (h, c), peepholes, is_usual, **attributes)


def _gru(*tensors: Any, linear_before_reset: int = 0, **attributes: Any) -> State:
    x, w, r, bias, lengths, h = list(tensors) + [None] * (6 - len(tensors))
    is_usual = bool(linear_before_reset)
    return _layer(("sigmoid", "tanh"), (x, w, r, bias, lengths), (h,), is_usual, is_usual, **attributes)


def _rnn(*tensors: Any, **attributes: Any) -> State:
    x, w, r, bias, lengths, h = list(tensors) + [None] * (6 - len(tensors))
    return _layer(("tanh",), (x, w, r, bias, lengths), (h,), None, True, **attributes)


RECURRENT: dict[str, Entry] = {"GRU": _gru, "LSTM": _lstm, "RNN": _rnn}
