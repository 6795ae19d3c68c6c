"""The operations of an Ethos-U55 or U65."""

from typing import Any

import numpy as np

from arm.simulator.commands import TABLES_BYTES
from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array
from arm.simulator.operation import Operation, State, limits
from arm.simulator.registers import FeatureMap
from arm.simulator.scaling import NATURAL, TRUNCATE, scale
from arm.simulator.u55_weights import SCALE_RECORD, WeightOrder, read_scales, read_weights
from arm.simulator.window import KernelWindow, Weights

_BANK_BYTES, _OUTPUT_BANKS = 1024, 2
_MAX, _AVERAGE, _REDUCE_SUM = range(3)
_MUL, _ADD, _SUB, _MIN, _MAXIMUM, _LEAKY_RELU, _ABS, _CLZ, _SHR, _SHL = range(10)
_FIRST_TABLE, _FORCE_INT8 = 16, 3
_INT8, _INT16, _INT32 = np.dtype("i1"), np.dtype("<i2"), np.dtype("<i4")


class U55Operation(Operation):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        registers, config = self.registers, self.config
        self.ifm, self.ofm = FeatureMap("IFM", registers, self.memory), FeatureMap("OFM", registers, self.memory)
        if 64 in (self.ifm.bits, self.ofm.bits):
            raise SimulationError("a feature map has 64-bit elements")
        self.ofm.check_fits(self.shape)
        self.rounding = registers.bits("OFM_PRECISION", 14, 2)
        if self.rounding > NATURAL:
            raise SimulationError(f"there is no rounding mode {self.rounding}")
        self.global_scale = registers.bits("OFM_PRECISION", 8)
        self.uses_table = registers.bits("ACTIVATION", 0, 5) >= _FIRST_TABLE
        banks = (config.shram_bytes - TABLES_BYTES * self.uses_table) // _BANK_BYTES
        if not _OUTPUT_BANKS < registers["IFM_IB_END"] <= registers["AB_START"] <= banks:
            raise SimulationError("the input buffer and the accumulators do not fit in the shared RAM")

    def run(self, name: str, mode: int) -> None:
        if name == "NPU_OP_POOL":
            self._pool(mode)
        elif name == "NPU_OP_ELEMENTWISE":
            self._elementwise(mode)
        else:
            self._convolve(depthwise=name == "NPU_OP_DEPTHWISE")
        if self.config.shram_bytes <= 16 << 10 and not self.uses_table:
            self.memory.shram.unwritten[-TABLES_BYTES:] = 0xFF  # The smallest NPUs use that room for buffers too.

    def _convolve(self, depthwise: bool) -> None:
        if self.ifm.bits == 32:
            raise SimulationError("a convolution cannot take a 32-bit IFM")
        window = KernelWindow(self.registers)
        inputs = self.shape[2] if depthwise else self.registers["IFM_DEPTH_M1"] + 1
        values = window.read(self.ifm, inputs)
        weights = self._weights(window, 0 if depthwise else inputs)
        self._finish(self._scale_sums(window.convolve(values, weights, depthwise)))

    def _pool(self, mode: int) -> None:
        window = KernelWindow(self.registers)
        if mode > _REDUCE_SUM or (self.ifm.bits == 32 and mode != _REDUCE_SUM):
            raise SimulationError(f"there is no pooling mode {mode} for a {self.ifm.bits}-bit IFM")
        if mode == _REDUCE_SUM:
            if self.shape[2] != 1 or window.size != (1, 1):
                raise SimulationError("REDUCE_SUM needs a 1x1 kernel and one output channel")
            values = window.read(self.ifm, self.registers["IFM_DEPTH_M1"] + 1).sum(2, np.int64, keepdims=True)
            return self._finish(self._scale_sums(window.reduce(np.add, window.pad(values))))
        values = window.read(self.ifm, self.shape[2])
        if mode == _MAX:
            multiplier, shift = self.registers.scale("OFM_SCALE") if self.global_scale else (1, 0)
            if multiplier != 1 << shift:
                raise SimulationError("the effect of a scale on a max pool is not known")
            return self._finish(window.reduce(np.maximum, window.pad(values, -(1 << 30))))
        if not window.padded:
            return self._finish(self._scale_sums(window.reduce(np.add, values.astype(np.int64))))
        if self.rounding == TRUNCATE:
            raise SimulationError("the result of this padded average is not known")
        self._finish(window.average(values))  # With padding, the hardware divides and does not scale.

    def _elementwise(self, mode: int) -> None:
        if mode > _SHL or (mode in (_CLZ, _SHR, _SHL) and self.ifm.bits != 32) or self.registers["IFM_UPSCALE"]:
            raise SimulationError(f"there is no elementwise mode {mode} for this {self.ifm.bits}-bit IFM")
        a = self.ifm.read(self.shape).astype(np.int64, copy=False)
        if mode == _CLZ:
            return self._finish(32 - np.frexp(a & 0xFFFF_FFFF)[1])
        if mode == _ABS:
            return self._finish(self._scale_elements(np.abs(a)))
        if mode == _LEAKY_RELU:
            return self._finish(np.where(a < 0, self._scale_elements(a), a))
        b = self._second_input()
        if self.registers.bits("IFM2_BROADCAST", 6):
            a, b = b, a
        if mode in (_MIN, _MAXIMUM):
            return self._finish(np.minimum(a, b) if mode == _MIN else np.maximum(a, b))
        if mode in (_SHR, _SHL):
            if b.min() < 0 or b.max() > 31:
                raise SimulationError("a shift is not in 0 to 31")
            return self._finish(a << b if mode == _SHL else scale(np.broadcast_to(a, self.shape), 1, b, self.rounding))
        if mode == _MUL:
            return self._finish(self._scale_elements(a * b))
        a, b = self._scale_operands(a, b)
        self._finish(self._scale_elements(a + b if mode == _ADD else a - b))

    def _second_input(self) -> Array:
        registers, ifm2 = self.registers, FeatureMap("IFM2", self.registers, self.memory)
        if ifm2.bits != self.ifm.bits:
            raise SimulationError("the IFM and the IFM2 differ in precision")
        if registers.bits("IFM2_BROADCAST", 7):
            return np.full((1, 1, 1), registers.number("IFM2_SCALAR", ifm2.dtype) - ifm2.zero_point)
        height, width, depth = (1 if registers.bits("IFM2_BROADCAST", i) else n for i, n in enumerate(self.shape))
        return ifm2.read((height, width, depth)).astype(np.int64, copy=False)

    def _scale_operands(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Both by 16-bit multipliers, or one by a 32-bit scale and the other by a fixed left shift."""
        mode, (multiplier, shift) = self.registers.bits("IFM_PRECISION", 8, 2), self.registers.scale("OPA_SCALE")
        if mode == 0 and self.ifm.bits == 32:
            return a, b
        if mode == 0:
            return a * (multiplier & 0xFFFF), b * self.registers["OPB_SCALE"]
        if mode == 3 or self.ifm.bits == 32:
            raise SimulationError(f"there is no operand scaling mode {mode} for a {self.ifm.bits}-bit IFM")
        headroom, rounding = 20 if self.ifm.bits == 8 else 15, self.registers.bits("IFM_PRECISION", 14, 2)
        if rounding > NATURAL:
            raise SimulationError(f"there is no rounding mode {rounding}")
        scaled = scale(a if mode == 1 else b, multiplier, shift, rounding, 31 - headroom)
        return (scaled, b << headroom - 1) if mode == 1 else (a << headroom - 1, scaled)

    def _scale_elements(self, values: Array) -> Array:
        multiplier, shift = self.registers.scale("OFM_SCALE")
        if self.ifm.bits == 32:
            multiplier = 1  # Only the shift applies.
        elif self.ofm.bits == 32 and not self.uses_table and multiplier != 1:
            raise SimulationError("the effect of a multiplier on a 32-bit OFM is not known")
        return scale(values, multiplier, shift, self.rounding)

    def _scale_sums(self, sums: Array) -> Array:
        bits = {0: 32, 1: 40}.get(self.registers["ACC_FORMAT"])
        if bits is None:
            raise SimulationError("only integer accumulators are simulated")
        self.check_accumulators(sums, bits)
        if self.global_scale:
            return scale(sums, *self.registers.scale("OFM_SCALE"), self.rounding)
        bias, multiplier, shift = scales = np.empty((3, self.shape[2]), np.int64)
        for core, prefix in enumerate(self._streams("SCALE")):
            of_core = scales[:, core :: self._cores]
            of_core[...] = read_scales(self.scale_records(prefix, of_core.shape[1], SCALE_RECORD))
        return scale(sums + bias, multiplier, shift, self.rounding)

    def _weights(self, window: KernelWindow, inputs: int) -> Weights:
        micro_block_depth = 4 if self.config.macs == 32 else 8
        block_depth = -(-(self.registers["OFM_BLK_DEPTH_M1"] + 1) // self._cores)
        part_first = bool(inputs) and window.part_first
        order = WeightOrder(
            self.shape[2], window.taps, inputs, window.part, part_first, self.ifm.bits, block_depth, micro_block_depth
        )
        return self.weights(read_weights, self._streams("WEIGHT"), order)

    @property
    def _cores(self) -> int:
        cores = 1 + self.registers.get("PARALLEL_MODE", 0)
        if cores > self.config.cores:
            raise SimulationError("PARALLEL_MODE asks for a second core, and the NPU has one")
        return cores

    def _streams(self, name: str) -> list[str]:
        """The cores take the output channels in turn, and each has a stream."""
        return [name, f"{name}1"][: min(self._cores, self.shape[2])]

    def _finish(self, values: Array) -> None:
        """Adds the zero point, clips, looks up the table if there is one, and writes the OFM."""
        registers, dtype = self.registers, self.ofm.dtype
        function, clip_range = registers.bits("ACTIVATION", 0, 5), registers.bits("ACTIVATION", 12, 3)
        if function and not _FIRST_TABLE <= function < _FIRST_TABLE + 8:
            raise SimulationError(f"activation function {function} is not simulated")
        if clip_range == _FORCE_INT8 and self.uses_table and dtype == _INT32:
            dtype = _INT8
        elif clip_range or (self.uses_table and dtype.itemsize > 1 and dtype != _INT16):
            raise SimulationError(f"clip range {clip_range} is not simulated for this {self.ofm.bits}-bit OFM")
        low, high = limits(dtype)
        if dtype.itemsize < 4:  # A plain 32-bit output has neither a zero point nor an activation's limits.
            values = values + self.ofm.zero_point
            low, high = self.activation_limits(dtype)
        values = values.clip(low, high)
        self.ofm.write(self._look_up(values, dtype, function - _FIRST_TABLE) if self.uses_table else values)

    def _look_up(self, values: Array, dtype: np.dtype[Any], slot: int) -> Array:
        if dtype.itemsize == 1:
            return np.asarray(self.table(256 * slot, 256, self.ofm.dtype).take(values - limits(dtype)[0]))
        return np.asarray(self.interpolate(256 * slot, values) + 64 >> 7).clip(*limits(dtype))
