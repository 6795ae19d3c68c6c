"""Fourier transforms, complex numbers and control flow."""

import torch
from torch import fft, randn, view_as_complex, view_as_real
from torch._higher_order_ops import while_loop

from arm.testing.cases.case import Case

torch.manual_seed(0)
X, PAIRS, WAVE = randn(3, 12), randn(3, 6, 2), randn(2, 96)
NO_LOOPS = dict.fromkeys(("u55", "cortex-m"), "has no loops")
WINDOW, TURNS = torch.hann_window(16), torch.polar(torch.ones(6), torch.arange(6.0))


def _spectrum(x):
    return torch.stft(x, 16, 8, window=WINDOW, return_complex=True)


def _complex_arithmetic(x, y):
    a, b = view_as_complex(x), view_as_complex(y)
    return view_as_real(a * b.conj() + 2 * a - 1j), (a / (b + 8)).imag, a.sum(0).real, (a @ b.T).abs()


def _branches(x):
    return torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v * 2, (x,))


def _counted(x):
    return while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, v * 0.5 + 1), (torch.tensor(0), x))[1]


def _until_small(x, y):
    def body(steps, v):
        return steps + 1, v * 0.5 + y.tanh() * 0.01

    return while_loop(lambda steps, v: v.abs().amax() > 0.25, body, (torch.tensor(0, dtype=torch.int32), x))


def _layer_after_loop(x):
    steps, y = _until_small(x, x)
    return (y @ torch.linspace(-1, 1, 48).view(12, 4)).relu(), steps


CASES = [
    Case("layer_after_while_loop", _layer_after_loop, X, refused=NO_LOOPS, min_db=15),
    Case("long_linear_stretch", torch.nn.Upsample(scale_factor=4, mode="linear"), randn(1, 2, 3000)),
    Case("rfft", lambda x: (view_as_real(fft.rfft(x)), fft.rfft(x, 16, norm="ortho").abs()), X),
    Case("fft_2d", lambda x: (view_as_real(fft.fft2(x)), view_as_real(fft.rfft2(x))), X),
    Case("inverse_fft", lambda x: (fft.irfft(view_as_complex(x)), fft.ifft(view_as_complex(x)).real), PAIRS),
    Case("inverse_fft_of_reals", lambda x: (fft.irfft(x), fft.hfft(x)), X),
    Case("fft_filter", lambda x: fft.irfft2(fft.rfft2(x) * torch.linspace(1, 0, 7), x.shape), X),
    Case("stft", lambda x: (_spectrum(x).abs() ** 2, view_as_real(_spectrum(x))), WAVE),
    Case("istft", lambda x: torch.istft(_spectrum(x) * 0.5, 16, 8, window=WINDOW), WAVE),
    Case("rotary_positions", lambda x: view_as_real(view_as_complex(x) * TURNS).flatten(1), PAIRS),
    Case("complex_arithmetic", _complex_arithmetic, PAIRS, randn(3, 6, 2)),
    Case("polar", lambda r, a: (view_as_real(torch.polar(r, a)), torch.complex(r + 4, a).angle()), X, randn(3, 12)),
    Case("cond_true", _branches, X + 1),
    Case("cond_false", _branches, X - 1),
    Case("while_counted", _counted, X),
    Case("while_varying", _until_small, X / X.abs().max() * 3, randn(3, 12), min_db=15, refused=NO_LOOPS),
]
