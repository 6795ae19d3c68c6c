"""Arithmetic on powers in int32, which saturates where TOSA's would overflow, and functions of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from arm.compiler.quantization.formats import Format
from arm.compiler.quantization.integer import Fixed, IntegerBuilder
from arm.ir.graph import Value
from arm.ir.memory import quantized

_HALF = 2**30 - 2**16  # Two terms up to this, and their rounding, fit in an int32.
_HEADROOM = 4  # Over the largest power that calibration saw.
_LOW_BITS = 16
_SHALLOW, _MAX_DEPTH = 4, 256  # Lengths of a last axis.
_NEGLIGIBLE = 2.0**-12  # An error in the smallest sum that calibration saw.
_MAX_TABLE_ERROR = 0.5  # In steps of the result, before a function gets a second table.


@dataclass(frozen=True)
class Power:
    """Integers from 0 to `most`, whatever the inputs are."""

    value: Value
    unit: float
    most: float

    def over(self, value: Value) -> "Power":
        return replace(self, value=value)

    def times(self, factor: float) -> "Power":
        return replace(self, unit=self.unit * factor)


def _unit_for(peak: float, finest: float) -> float:
    """The least of `finest` and its doublings in which a calibrated peak has its headroom."""
    return finest * 2.0 ** math.ceil(math.log2(max(1.0, _HEADROOM * peak / _HALF / finest)))


class PowerArithmetic:
    def __init__(self, b: IntegerBuilder) -> None:
        self.b = b

    def _packed(self, x: Value) -> Value:
        """For elementwise operators. An NPU pads the last axis to 16, in time and in memory."""
        depth = max(n for n in range(1, _MAX_DEPTH + 1) if x.numel % n == 0)
        return self.b.reshape(x, (1, 1, -1, depth)) if x.rank and x.shape[-1] <= _SHALLOW < depth else x

    def square(self, x: Fixed) -> Power:
        root = self._packed(x.value)
        root = root if root.dtype == torch.int16 else self.b.as_int32(Fixed(root, x.quant))
        squares = self.b.reshape(self.b.elementwise("mul", root, root, dtype=torch.int32), x.value.shape)
        return Power(squares, x.quant.scale**2, x.magnitude**2)

    def magnitude(self, x: Fixed) -> Power:
        return Power(self.b.elementwise("maximum", self.b.as_int32(x), 0), x.quant.scale, x.magnitude)

    def in_unit(self, x: Power, unit: float) -> Power:
        """At most `_HALF`."""
        b, value, ratio = self.b, x.value, x.unit / unit
        if x.most * ratio > _HALF:
            value = b.elementwise("minimum", value, int(_HALF / ratio))
        if ratio == round(ratio):
            value = b.mul(value, min(round(ratio), _HALF))
        else:
            shift = max(1, min(62, 30 - math.frexp(ratio)[1]))
            value = b.elementwise("mul", value, min(round(ratio * 2**shift), 2**31 - 1), shift=shift)
        return Power(value, unit, min(x.most * ratio, _HALF))

    def alike(self, terms: Sequence[Power], peak: float) -> list[Power]:
        unit = _unit_for(peak, min(term.unit for term in terms))
        return [self.in_unit(term, unit) for term in terms]

    def add(self, x: Power, y: Power, peak: float) -> Power:
        x, y = self.alike([x, y], peak / 2)
        return Power(self.b.add(x.value, y.value), x.unit, x.most + y.most)

    def concat(self, parts: Sequence[Power], axis: int, peak: float) -> Power:
        parts = parts if len({part.unit for part in parts}) == 1 else self.alike(parts, peak)
        return Power(self.b.concat([part.value for part in parts], axis), parts[0].unit, max(p.most for p in parts))

    def _shifted(self, x: Value, bits: int) -> Value:
        return self.b.elementwise("arithmetic_right_shift", x, bits, round=True) if bits else x

    def _halves(self, x: Power) -> tuple[Value, Value]:
        """x = high * 2**16 + low, where both fit in an int16."""
        b, whole = self.b, self._packed(x.value)
        high = self._shifted(whole, _LOW_BITS)
        return b.reshape(high, x.value.shape), b.reshape(b.sub(whole, b.mul(high, 1 << _LOW_BITS)), x.value.shape)

    def _joined(self, high: Power, low: Value, unit: float) -> Power:
        """`low` is in `unit` already, and may be negative."""
        total = self.b.add(self.in_unit(high.over(self._packed(high.value)), unit).value, self._packed(low))
        return Power(self.b.reshape(self.b.elementwise("maximum", total, 0), low.shape), unit, 2 * _HALF)

    def sum(self, x: Power, axis: int, least: float, peak: float) -> Power:
        b, count = self.b, x.value.shape[axis]
        bits = max(0, math.ceil(math.log2(x.most * count / (2 * _HALF))))
        if not bits or math.sqrt(count) * 2**bits * x.unit < _NEGLIGIBLE * least:
            total = b.reduce("reduce_sum", self._shifted(x.value, bits), [axis])
            return Power(total, x.unit * 2**bits, 2 * _HALF + count)
        high, low = (b.reduce("reduce_sum", half, [axis]) for half in self._halves(x))
        unit = _unit_for(peak, x.unit)
        low = self._shifted(low, min(31, round(math.log2(unit / x.unit))))
        return self._joined(Power(high, x.unit * 2**_LOW_BITS, x.most * count / 2**_LOW_BITS), low, unit)

    def weighted(
        self, x: Power | Fixed, convolve: Callable[[Value], Value], scales: Tensor, gains: Tensor, peak: float
    ) -> Power:
        """`convolve` sums int16 in int48. Its weights have `scales`, and add up to `gains` for each channel."""
        b, most = self.b, gains.max().item() * 2**15 or 1.0

        def summed(part: Value, step: float, unit: float) -> Power:
            """In `unit`, or in as few doublings of it as keep the worst case from overflowing."""
            unit *= 2.0 ** math.ceil(math.log2(max(1.0, most * step / unit / 2**29)))
            total = b.rescale(convolve(part), (scales * step / unit).tolist(), torch.int32)
            return Power(total, unit, most * step / unit)

        finest = gains[gains > 0].min().item() / 2 if gains.any() else 1.0
        if isinstance(x, Fixed):
            total = summed(x.value, x.quant.scale, x.quant.scale * finest / 8)
            return total.over(b.elementwise("maximum", total.value, 0))
        high, low = (b.rescale(half, [1.0], torch.int16) for half in self._halves(x))
        fine = summed(low, x.unit, _unit_for(peak, x.unit * finest))
        return self._joined(summed(high, x.unit * 2**_LOW_BITS, fine.unit), fine.value, fine.unit)

    def raised(self, x: Power, offsets: Tensor) -> Power:
        """With an offset for each channel, such as what keeps a logarithm finite."""
        if not offsets.any():
            return x
        x = self.in_unit(x, _unit_for(offsets.max().item(), x.unit))
        return Power(self.b.add(x.value, (offsets / x.unit).round()), x.unit, 2 * _HALF)

    def narrowed(self, x: Power, to: Format) -> Fixed:
        capped = self.in_unit(x, max(2 * x.unit, to.quant.scale / 2**14))
        return self.b.finish(capped.value, [capped.unit], [2**15], to)

    def function(self, x: Power, fn: Callable[[Tensor], Tensor], wanted: Format, least: float) -> Fixed:
        """By tables over the exponent and the first bits of the mantissa, so that each octave is as fine."""
        b, is_fine = self.b, wanted.dtype == torch.int16
        to = wanted if is_fine else Format.covering(wanted.range, torch.int16)
        floor = x.unit / 4 if least > 0 else 0.0  # What a zero stands for, unless the model makes true zeros.
        above_zero = b.add(self._packed(x.value), 1)
        zeros = b.elementwise("clz", above_zero)
        mantissa = b.elementwise("logical_left_shift", above_zero, b.sub(zeros, 1))

        def knots(first: int, octaves: int) -> Tensor:
            exponent, fraction = (places := torch.linspace(first, first + octaves, 513).double()).floor(), places % 1
            powers = (2**exponent * (1 + fraction) - 1) * x.unit
            return quantized(fn(powers.clamp(min=floor).float()), to.quant, to.dtype).int()

        whole = knots(0, 32)
        octaves = 16 if is_fine and whole.diff()[32:].abs().max() / 128 > _MAX_TABLE_ERROR else 32
        bits = 16 - round(math.log2(octaves))
        place = b.sub(self._shifted(mantissa, 30 - bits), b.mul(zeros, 1 << bits))  # Less 30 octaves.

        def looked_up(first: int, table: Tensor) -> Fixed:
            centred = b.add(place, ((30 - first) << bits) - 2**15)
            return Fixed(b.table16(b.rescale(centred, [1.0], torch.int16), table), to.quant)

        if octaves == 32:
            result = b.convert(looked_up(0, whole), wanted)
            return Fixed(b.reshape(result.value, x.value.shape), result.quant)
        lower, upper = (b.as_int32(looked_up(first, knots(first, 16))) for first in (0, 16))
        both = b.sub(b.add(lower, upper), int(whole[256].clamp(min=-32767)))  # One of them has stopped at this knot.
        return Fixed(b.reshape(b.rescale(both, [1.0], torch.int16), x.value.shape), to.quant)
