"""Arithmetic, logic, casts and functions of one tensor."""

import torch
import torch.ao.quantization.fx._decomposed  # Registers quantized_decomposed::*.
from torch import nn, randn
from torch.nn import functional as F

from arm.testing.cases.case import Case, between, bools, distinct, integers, trained

torch.manual_seed(0)
X, Y, POSITIVE, UNIT = randn(2, 3, 8), randn(2, 3, 8), between(0.2, 4, 2, 3, 8), between(-0.95, 0.95, 2, 3, 8)
A, B = integers(-100, 100, 3, 8), integers(1, 9, 3, 8) * (2 * integers(0, 2, 3, 8) - 1)
STEPS = distinct(3, 8) + 1 / 16  # No element is near a whole number or a half.


def each(*functions):
    return lambda *inputs: [function(*inputs) for function in functions]


def _fake_quantized(x):
    ops, grid = torch.ops.quantized_decomposed, (0.03, 5, -128, 127, torch.int8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid) * 2


CASES = [
    Case("add_sub", lambda x, y: (x + y, x - y, torch.add(x, y, alpha=3), 2 - x, -x), X, Y),
    Case("add_broadcast", lambda x, y: (x + y, x * y), randn(3, 1, 4), randn(5, 1)),
    Case("add_scalars", lambda x, y: x + y + 1, torch.tensor(1.5), torch.tensor(-0.25)),
    Case("add_rank_7", lambda x, y: x + y, randn(2, 2, 2, 2, 2, 2, 3), randn(2, 1, 2, 1, 2, 1, 3)),
    Case("add_mixed_types", lambda x, a, m: x + a + m, randn(3, 8), integers(-3, 3, 3, 8), bools(3, 8)),
    Case("div", lambda x, y: (x / y, x / 3, 2 / y), X, POSITIVE),
    Case("div_signed", torch.div, X, POSITIVE * Y.sign()),
    Case("div_rounded", lambda x: (x // 0.5, torch.div(x, 0.5, rounding_mode="trunc"), x % 0.5, x.fmod(0.5)), STEPS),
    Case("remainder", lambda x, y: (x % y, x.fmod(y), x // y), STEPS, integers(1, 4, 3, 8) / 2),
    Case("extremes", lambda x, y: (x.maximum(y), x.minimum(y), x.fmax(y), x.fmin(y), x.abs()), X, Y),
    Case("clamps", lambda x, y: (x.clamp(-0.5, 1), x.clamp(min=y), x.clamp_max(0.2), x.relu(), F.relu6(4 * x)), X, Y),
    Case("fused_forms", lambda x, y, z: (x.addcmul(y, z), x.addcdiv(y, z), x.lerp(y, 0.3), x.hypot(y)), X, Y, POSITIVE),
    Case("binary_functions", lambda x, y: (y**x, x.xlogy(y), x.logaddexp(y), x.atan2(y)), UNIT, POSITIVE),
    Case("atan2_copysign", each(torch.atan2, torch.copysign), STEPS, STEPS.flip(0)),
    Case("compare", lambda x, y: (x > y, x >= y, x < 0.3, x <= y, x == y, x != y), distinct(3, 8), distinct(3, 8)),
    Case("where", lambda m, x, y: (torch.where(m, x, y), x.masked_fill(m, 2.0)), bools(3, 8), X, Y),
    Case("where_of_comparison", lambda x, y: torch.where(x > 0, y, 0.5), STEPS, randn(3, 8)),
    Case("finite", lambda x: (x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num()), X),
    Case("logic", lambda a, b: (a & b, a | b, a ^ b, ~a, a.logical_and(b), a == b, a + b), bools(3, 8), bools(1, 8)),
    Case("logic_of_numbers", each(torch.logical_or, torch.logical_xor), integers(0, 3, 3, 8), integers(0, 2, 3, 8)),
    Case("int_arithmetic", lambda a, b: (a + b, a - 3, a * b, -a, a.abs(), a.maximum(b), a**2, a.sign()), A, B),
    Case("int_clamp_compare", lambda a, b: (a.clamp(-5, 7), a > b, a == 3, torch.where(a < b, a, b)), A, B),
    Case("int8_arithmetic", lambda a, b: (a + b, a * 2, a.minimum(b)), (A // 4).to(torch.int8), B.to(torch.int8)),
    Case("int64_arithmetic", lambda a: a * 3 + torch.arange(8), A.long()),
    Case("int_divide_by_constant", lambda a: (a // 7, a % 3, a // -4, a.fmod(5), a.div(6, rounding_mode="trunc")), A),
    Case("int_divide", lambda a, b: (a // b, a % b, a.fmod(b)), A, B),
    Case("bitwise", lambda a, b: (a & b, a | b, a ^ b), A, B),
    Case("bitwise_bytes", lambda a, b: (a & b, a | b, a ^ b, ~a), A.to(torch.int8), B.to(torch.int8)),
    Case("bitwise_with_constant", lambda a: (a & 15, a | 6, a ^ 0x35, a & -8, ~a), A),
    Case("shifts", lambda a, n: (a << 2, a >> 3, a << n, a >> n), A, integers(0, 6, 3, 8)),
    Case("shifts_that_wrap", each(torch.bitwise_left_shift, torch.bitwise_right_shift), A.char(), B.abs().char() % 6),
    Case("casts_of_integers", lambda a: (a.float(), a.bool(), a.to(torch.int8), a.short(), a.long()), A),
    Case("casts_of_floats", lambda x: (x.int(), x.bool(), x.to(torch.int8), x.abs().to(torch.uint8)), 3 * STEPS),
    Case("casts_of_bytes", lambda a, m: (a / 255, a.int(), m.float(), m.int()), A.abs().byte(), bools(3, 8)),
    Case("float64", lambda x: x * 2 + 1, X.double()),
    Case("float16", lambda x, y: ((x * y + 1).tanh(), x.float(), F.gelu(x), x.sum(-1)), X.half(), Y.half()),
    Case("exponentials", each(torch.exp, torch.exp2, torch.expm1, torch.sinh, torch.cosh, torch.tanh), X),
    Case("logarithms", each(torch.log, torch.log2, torch.log10, torch.log1p), POSITIVE),
    Case("roots", each(torch.sqrt, torch.rsqrt, torch.reciprocal, lambda x: x**-1.5, lambda x: 2**x), POSITIVE),
    Case("powers", lambda x: (x**2, x**3, x**0, x.square(), (x.abs() + 1) ** -2), X),
    Case("trigonometry", each(torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.sinc), UNIT),
    Case("inverse_functions", each(torch.atan, torch.asinh, lambda x: torch.acosh(x.abs() + 1)), 5 * X),
    Case("poles", each(torch.atanh, torch.erfinv, lambda x: torch.logit(x.abs(), eps=0.05)), UNIT),
    Case("error_functions", each(torch.erf, torch.erfc, torch.sigmoid, torch.special.ndtr), X),
    Case("rounding", each(torch.floor, torch.ceil, torch.round, torch.trunc, torch.frac, torch.sign), 3 * STEPS),
    Case("round_to_even", torch.round, torch.tensor([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 63.5, -64.0])),
    Case("activations", each(F.silu, F.hardswish, F.hardsigmoid, F.mish, F.softplus, F.softsign, F.logsigmoid), 3 * X),
    Case("gelu", each(F.gelu, nn.GELU("tanh")), 2 * X),
    Case("elu", each(F.elu, F.selu, nn.CELU(0.5), nn.LeakyReLU(0.1), nn.RReLU().eval(), F.hardtanh), X),
    Case("shrinks", each(F.hardshrink, F.softshrink, F.tanhshrink, nn.Threshold(0.25, -1.0)), STEPS),
    Case("prelu", trained(nn.PReLU(3)), X),
    Case("quantized_by_the_model", _fake_quantized, X, on_cpu={"float": "no activations quantized"}),
    Case("glu", nn.GLU(), X),
]
