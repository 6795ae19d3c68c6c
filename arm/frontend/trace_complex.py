"""Complex tensors as pairs of real ones, and Fourier transforms as products and convolutions with constant weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from arm.frontend.trace_recorder import Recorder

aten = torch.ops.aten
_MAX_POINTS = 4096  # A transform's weights grow with the square of this.
_SAME_ON_BOTH_PARTS = """
    _unsafe_view alias cat chunk clone contiguous cumsum detach detach_ expand flatten flip fft_fftshift fft_ifftshift
    index index_select lift_fresh_copy mean movedim mT narrow neg numpy_T permute repeat reshape resolve_conj roll
    select slice split split_with_sizes squeeze stack sum t transpose unbind unflatten unfold unsqueeze view
    add sub rsub copy_ add_ sub_ zero_
"""


@dataclass(frozen=True)
class Pair:
    real: Tensor
    imag: Tensor


def _is_complex(item: Any) -> bool:
    return isinstance(item, Pair | complex) or (isinstance(item, Tensor) and item.is_complex())


def _parts(x: Any) -> Pair:
    if isinstance(x, Pair):
        return x
    if not _is_complex(x):
        return Pair(x, torch.zeros_like(x) if isinstance(x, Tensor) else 0.0)  # type: ignore[arg-type]
    with _disable_current_modes():  # It is a constant.
        return Pair(x.real.clone(), x.imag.clone()) if isinstance(x, Tensor) else Pair(x.real, x.imag)


def _product(multiply: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Pair:
    if not _is_complex(x):
        return Pair(multiply(x, _parts(y).real), multiply(x, _parts(y).imag))
    x = _parts(x)
    if not _is_complex(y):
        return Pair(multiply(x.real, y), multiply(x.imag, y))
    y = _parts(y)
    real = multiply(x.real, y.real) - multiply(x.imag, y.imag)
    return Pair(real, multiply(x.real, y.imag) + multiply(x.imag, y.real))


def _conjugate(x: Pair) -> Pair:
    return Pair(x.real, -x.imag)


def _power(x: Pair) -> Tensor:
    return x.real * x.real + x.imag * x.imag


def _divide(x: Any, y: Any) -> Pair:
    if _is_complex(y):
        x, y = _product(torch.mul, x, _conjugate(_parts(y))), _power(_parts(y))
    return Pair(_parts(x).real / y, _parts(x).imag / y)


def _polar(size: Tensor, angle: Tensor) -> Pair:
    return Pair(size * angle.cos(), size * angle.sin())


def _matrix(transform: Callable[[Tensor], Tensor], size: int, of_complex: bool) -> Any:
    """What a transform along the last axis makes of each real part, then of each imaginary one."""
    if size > _MAX_POINTS:
        raise NotImplementedError(f"with more than {_MAX_POINTS} points")
    with _disable_current_modes():
        impulses = torch.eye(size, dtype=torch.float64)
        matrix = transform(torch.cat([impulses, impulses * 1j]) if of_complex else impulses)
        return _parts(matrix.to(torch.complex64)) if matrix.is_complex() else matrix.float()


def _fourier(transform: Any, x: Any, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    parts = [_parts(x).real, _parts(x).imag] if _is_complex(x) else [x]
    rows = torch.cat([part.movedim(dim, -1) for part in parts], -1)
    matrix = _matrix(lambda z: transform(z, n, -1, norm), parts[0].shape[dim], len(parts) > 1)

    def times(weights: Tensor) -> Tensor:
        return (rows @ weights.to(rows.dtype)).movedim(-1, dim)

    return Pair(times(matrix.real), times(matrix.imag)) if isinstance(matrix, Pair) else times(matrix)


def _over_axes(kind: str, default_dims: Sequence[int] | None) -> Callable[..., Any]:
    """A real transform is along the last of its axes, and the others are complex."""

    def transform(x: Any, s: Any = None, dim: Any = default_dims, norm: str | None = None) -> Any:
        dim = dim or range(-(len(s) if s else _parts(x).real.dim()), 0)
        other = torch.fft.ifft if kind.startswith("i") else torch.fft.fft
        steps = [(other, None if n == -1 else n, axis) for n, axis in zip(s or [None] * len(dim), dim)]
        steps[-1] = (getattr(torch.fft, kind), *steps[-1][1:])
        for step, n, axis in steps if kind == "irfft" else reversed(steps):
            x = _fourier(step, x, n, axis, norm)
        return x

    return transform


def _window(window: Tensor | None, length: int | None, points: int) -> Tensor:
    window = torch.ones(length or points) if window is None else window
    before = (points - len(window)) // 2
    return F.pad(window, (before, points - len(window) - before))


def _stft(x: Any, points: int, hop: Any, length: Any, window: Any, normalized: bool, onesided: Any, *rest: Any) -> Any:
    if _is_complex(x):
        raise NotImplementedError("of a complex signal")
    transform, norm = torch.fft.fft if onesided is False else torch.fft.rfft, "ortho" if normalized else None
    basis, window = _matrix(lambda z: transform(z, norm=norm), points, False), _window(window, length, points)
    kernels = ((part.T * window)[:, None].to(x.dtype) for part in (basis.real, basis.imag))
    real, imag = (F.conv1d(x[..., None, :], kernel, stride=hop or points // 4) for kernel in kernels)
    return Pair(real, imag) if rest[0] else torch.stack([real, imag], -1)


def _centered_stft(x: Any, points: int, hop: Any, length: Any, window: Any, center: bool, mode: str, *rest: Any) -> Any:
    padded = F.pad(x[..., None, :], (points // 2,) * 2, mode)[..., 0, :] if center else x
    return _stft(padded, points, hop, length, window, *rest)


def _istft(x: Any, points: int, hop: Any, length: Any, window: Any, center: bool, normalized: bool, *rest: Any) -> Any:
    x, (_, count, is_complex), hop = _parts(x), rest, hop or points // 4
    if is_complex:
        raise NotImplementedError("to a complex signal")
    (bins, frames), window = x.real.shape[-2:], _window(window, length, points)
    norm = "ortho" if normalized else None
    basis = _matrix(lambda z: torch.fft.irfft(z, points, norm=norm), bins, True)
    signal = F.conv_transpose1d(torch.cat([x.real, x.imag], -2), (basis * window)[:, None], stride=hop)
    overlap = F.conv_transpose1d(torch.ones(1, frames), window.square().view(1, 1, -1), stride=hop)
    start = points // 2 * center
    kept = slice(start, start + count if count else signal.shape[-1] - start)
    signal = signal[..., 0, kept] / overlap[0, kept]
    return F.pad(signal, (0, count - signal.shape[-1])) if count else signal


_NORMS = (None, "ortho", "forward")  # As the core operators number them: by nothing, the root, or the length.
_INVERSE_NORMS = ("forward", "ortho", None)
# Each gets every argument of the schema, in order.
_FORMS: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imag: Pair(*(part.clone() for part in torch.broadcast_tensors(real, imag))),
    "polar": _polar,
    "view_as_complex": lambda x: Pair(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: torch.stack([x.real, x.imag], -1),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "abs": lambda x: _power(x).sqrt(),
    "angle": lambda x: x.imag.atan2(x.real),
    "exp": lambda x: _polar(x.real.exp(), x.imag),
    "div": _divide,
    "square": lambda x: _product(torch.mul, x, x),
    **dict.fromkeys(("conj", "_conj", "conj_physical", "_conj_physical"), _conjugate),
    "stft": _stft,
    "stft.center": _centered_stft,
    "istft": _istft,
    "_fft_r2c": lambda x, dim, norm, half: _over_axes("rfft" if half else "fft", dim)(x, norm=_NORMS[norm]),
    "_fft_c2c": lambda x, dim, norm, forward: _over_axes("fft" if forward else "ifft", dim)(
        x, norm=(_NORMS if forward else _INVERSE_NORMS)[norm]
    ),
    "_fft_c2r": lambda x, dim, norm, n: _over_axes("irfft", dim)(
        x, [-1] * (len(dim) - 1) + [n], norm=_INVERSE_NORMS[norm]
    ),
}
for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _FORMS[f"fft_{_kind}"] = lambda *args, kind=_kind: _fourier(getattr(torch.fft, kind), *args)
for _kind in ("fft", "ifft", "rfft", "irfft"):
    _FORMS[f"fft_{_kind}2"] = _FORMS[f"fft_{_kind}n"] = _over_axes(_kind, None)
TRANSFORMS = sorted({name.partition(".")[0] for name in _FORMS if "ft" in name and name[0] != "_"})


def involves_complex(op: Any, result: Any, args: Any) -> bool:
    """`result` is what the exported graph says that the call gives."""
    if not isinstance(op, OpOverload):
        return False
    return op._opname in TRANSFORMS or any(map(_is_complex, tree_leaves((result, args))))


def _on_both_parts(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def split(item: Any) -> Any:
        return _parts(item) if _is_complex(item) or (isinstance(item, Tensor) and item.is_floating_point()) else item

    terms = 2 if op._opname.strip("_r") in ("add", "sub") else 0  # A real number there is no imaginary part.
    args = (*map(_parts, args[:terms]), *tree_map(split, args[terms:]))
    real, imag = (op(*tree_map_only(Pair, lambda x: getattr(x, part), args), **kwargs) for part in ("real", "imag"))  # noqa: B023
    return tree_map(Pair, real, imag)


def _varying(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = op._opname
    if form := _FORMS.get(f"{name}.{op._overloadname}") or _FORMS.get(name):
        rest = (kwargs.get(formal.name, formal.default_value) for formal in op._schema.arguments[len(args) :])
        return form(*args, *rest)
    if name in _SAME_ON_BOTH_PARTS.split() and op is not aten.view.dtype:
        return _on_both_parts(op, args, kwargs)
    if name == "einsum" and len(args[1]) == 2:
        return _product(lambda x, y: torch.einsum(args[0], x, y), *args[1])
    if name in ("mul", "matmul", "mm", "bmm"):
        return _product(op.overloadpacket, *args)
    if name in ("mul_", "div_"):
        result = _varying(getattr(aten, name[:-1]).Tensor, args, kwargs)
        return _on_both_parts(aten.copy_.default, (args[0], result), {})
    if name in ("to", "_to_copy", "type_as"):
        stays = all(item.is_complex for item in (*args, *kwargs.values()) if isinstance(item, torch.dtype))
        return _parts(args[0]) if stays and not any(map(torch.is_tensor, args[1:])) else None
    return None


def call_with_complex(recorder: Recorder, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "assert" in op._opname:
        return None
    leaves = [part for x in tree_leaves((args, kwargs)) for part in ((x.real, x.imag) if isinstance(x, Pair) else (x,))]
    is_constant = all(map(recorder.is_constant, leaves))
    if is_constant and not (op.is_view or op._schema.is_mutable):
        with _disable_current_modes():
            args, kwargs = tree_map_only(Pair, lambda x: torch.complex(x.real, x.imag), (args, kwargs))
            return tree_map(lambda y: _parts(y) if _is_complex(y) else y, op(*args, **kwargs))
    try:
        result = _varying(op, tree_map(lambda x: _parts(x) if _is_complex(x) else x, args), kwargs)
    except NotImplementedError as limit:
        raise recorder.refusal(f"{op} {limit} is not supported") from None
    if result is None:
        raise recorder.refusal(f"{op} of complex numbers is not supported: work on .real and .imag")
    return result
