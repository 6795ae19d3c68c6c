"""The operations of an Ethos-U85."""

import numpy as np

from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array
from arm.simulator.operation import Operation, State, limits
from arm.simulator.scaling import DOUBLE, DOUBLE_UP, FLOOR, HALF_AWAY, NATURAL, TRUNCATE, scale
from arm.simulator.u85_elementwise import BINARY, DIV, LEAKY_RELU, LSR, MUL, SHL, SHR, UNARY
from arm.simulator.u85_feature_maps import CHAINED, NOWHERE, Input, Output
from arm.simulator.u85_weights import WeightOrder, read_weights
from arm.simulator.window import KernelWindow, Weights

_MAX, _AVERAGE, _REDUCE_SUM, _SUM, _NO_POOL, _MIN, _ARGMAX_X, _ARGMAX_Y = range(8)
_BILINEAR, _REPLICATE, _NEAREST = range(3)
_RESET, _KEEP, _FROM_IFM2 = range(3)
_SCALAR = 8  # A broadcast mode.
_ROUNDINGS = DOUBLE, NATURAL, DOUBLE_UP, HALF_AWAY, TRUNCATE, FLOOR
_MICRO_BLOCK_AREAS = 1, 2, 4, 4, 8, 16
_SCALE_RECORDS = {  # By the accumulator's bits.
    32: np.dtype([("bias", "<i4"), ("multiplier", "<i4"), ("shift", "<u2")]),
    48: np.dtype([("bias", "<u4"), ("bias_top", "<i2"), ("multiplier", "<i2"), ("shift", "<u2")]),
}
# By activation function: the types that a table takes and gives.
_TABLES = {
    function: (np.dtype(takes), np.dtype(gives))
    for function, takes, gives in (
        (1, "u1", "u1"),
        (4, "i1", "i1"),
        (5, "i1", "<i2"),
        (7, "i1", "<i4"),
        (8, "<i2", "<i2"),
        (9, "<i2", "<i4"),
    )
}


class U85Operation(Operation):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.ifm, self.ofm = Input("IFM", state), Output(state)
        self.accumulator_bits = 48 if self.registers.bits("ACC_FORMAT", 0) else 32

    def run(self, name: str, mode: int) -> None:
        if name == "NPU_OP_ELEMENTWISE":
            self._finish(np.broadcast_to(self._elementwise(mode), self.shape))
        elif name == "NPU_OP_RESIZE":
            self._finish(self._scaled(self._resize(mode), "OFM_SCALE"))
        elif name == "NPU_OP_POOL":
            self._accumulate(self._pool(mode))
        else:
            self._accumulate(self._convolve(depthwise=name == "NPU_OP_DEPTHWISE", weights_in_ifm2=bool(mode)))

    def _convolve(self, depthwise: bool, weights_in_ifm2: bool) -> Array:
        if self.ifm.bits > 16:
            raise SimulationError(f"a convolution cannot take a {self.ifm.bits}-bit IFM")
        window = KernelWindow(self.registers)
        inputs = self.shape[2] if depthwise else self.registers["IFM_DEPTH_M1"] + 1
        values = window.read(self.ifm, inputs)
        if not weights_in_ifm2:
            return window.convolve(values, self._weights(window, 0 if depthwise else inputs), depthwise)
        ifm2 = Input("IFM2", self.state)
        if window.size != (1, 1) or ifm2.bits != self.ifm.bits:
            raise SimulationError("a matrix product needs a 1x1 kernel, and an IFM2 of the IFM's precision")
        return window.convolve(values, Weights.of(ifm2.read((1, self.shape[2], inputs))[0, :, None, None]), False)

    def _weights(self, window: KernelWindow, inputs: int) -> Weights:
        registers, config = self.registers, self.config
        is_fast, is_sparse = (bool(registers.bits("WEIGHT_FORMAT", bit)) for bit in (0, 4))
        micro_block = registers.bits("ACC_FORMAT", 8, 3)
        depth = config.macs // 8 // _MICRO_BLOCK_AREAS[micro_block] if micro_block < len(_MICRO_BLOCK_AREAS) else 0
        if depth < max(8, 4 * config.cores):
            raise SimulationError(f"this NPU has no micro block {micro_block}")
        if not inputs and (is_fast or is_sparse):
            raise SimulationError("depthwise weights cannot be fast or sparse")
        order = WeightOrder(
            self.shape[2],
            window.taps,
            inputs,
            window.part,
            window.stride,
            part_kernel_first=window.part_first,
            is_wide=self.ifm.bits == 16,
            is_sparse=is_sparse,
            is_fast=is_fast,
            block_depth=self.ofm.block[2],
            micro_block_depth=depth,
            macs=config.macs,
            cores=config.cores,
        )
        streams = ["WEIGHT", "WEIGHT1", "WEIGHT2", "WEIGHT3"][: 1 if is_fast else config.cores]
        return self.weights(read_weights, streams, order)

    def _pool(self, mode: int) -> Array:
        if mode == _NO_POOL:  # A copy of wide values, which come in as the accumulators' start.
            return np.zeros((1, 1, 1), np.int64)
        if self.ifm.bits > (32 if mode in (_MAX, _MIN, _REDUCE_SUM) else 16):
            raise SimulationError(f"there is no pooling mode {mode} for a {self.ifm.bits}-bit IFM")
        window = KernelWindow(self.registers)
        if mode == _REDUCE_SUM:
            if self.shape[2] != 1:
                raise SimulationError("REDUCE_SUM needs one output channel")
            values = window.read(self.ifm, self.registers["IFM_DEPTH_M1"] + 1).sum(2, np.int64, keepdims=True)
            return window.reduce(np.add, window.pad(values))
        values = window.read(self.ifm, self.shape[2]).astype(np.int64, copy=False)
        if mode == _AVERAGE:
            return window.average(values)
        if mode in (_ARGMAX_X, _ARGMAX_Y):
            axis = int(mode == _ARGMAX_X)
            if window.padded or window.size[1 - axis] > 1 or self.shape[axis] > 1:
                raise SimulationError("only an argmax over one whole axis is simulated")
            if self.registers.scale("OFM_SCALE") != (1, 16):
                raise SimulationError("the low 16 bits of an argmax are not known")
            indices = values.argmax(axis, keepdims=True)[:: window.stride[0], :: window.stride[1]]
            return np.asarray((indices << 16).astype(np.uint32), np.int64)
        combine, fill = {_SUM: (np.add, 0), _MAX: (np.maximum, -1 << 62), _MIN: (np.minimum, 1 << 62)}[mode]
        return window.reduce(combine, window.pad(values, fill))

    def _accumulate(self, sums: Array) -> None:
        registers, state = self.registers, self.state
        start, has_output = registers.bits("ACC_FORMAT", 4, 2), not registers.bits("ACC_FORMAT", 6)
        if (start == _KEEP or not has_output) and any(size > block for size, block in zip(self.shape, self.ofm.block)):
            raise SimulationError("the accumulators hold one block, and the OFM that is kept in them is larger")
        if start == _KEEP:
            if state.accumulators is None or state.accumulators.shape != self.shape:
                raise SimulationError("no operation has left accumulators of this shape")
            sums = sums + state.accumulators
        elif start == _FROM_IFM2:
            sums = sums + Input("IFM2", state).read(self.shape)
        elif start != _RESET:
            raise SimulationError(f"there is no accumulator input {start}")
        state.accumulators = sums = np.broadcast_to(sums, self.shape)
        self.check_accumulators(sums, self.accumulator_bits)
        if not has_output:
            return
        if registers.bits("OFM_PRECISION", 8):
            return self._finish(self._scaled(sums, "OFM_SCALE"))
        records = self.scale_records("SCALE", self.shape[2], _SCALE_RECORDS[self.accumulator_bits])
        if records["multiplier"].min() < 0 or records["shift"].max() > 63:
            raise SimulationError("a channel's scale sets reserved bits")
        bias = records["bias"].astype(np.int64)
        if self.accumulator_bits == 48:
            bias += records["bias_top"].astype(np.int64) << 32
        self._finish(scale(sums + bias, records["multiplier"], records["shift"], *self._rounding("OFM_SCALE")))

    def _elementwise(self, mode: int) -> Array:
        registers = self.registers
        if mode not in (*UNARY, *BINARY, LEAKY_RELU, SHR, SHL, LSR) or self.ifm.bits > 32 or registers["IFM_UPSCALE"]:
            raise SimulationError(f"there is no elementwise mode {mode} for this {self.ifm.bits}-bit IFM")
        a = self._operand(self.ifm)
        if mode == LEAKY_RELU:
            slopes = np.where(a < 0, self._scaled(a, "IFM2_SCALE"), self._scaled(a, "IFM_SCALE"))
            return self._scaled(slopes, "OFM_SCALE")
        if mode in UNARY:
            return self._scaled(UNARY[mode](self._scaled(a, "IFM_SCALE")), "OFM_SCALE")
        if (ifm2 := Input("IFM2", self.state)).bits != self.ifm.bits:
            raise SimulationError("the IFM and the IFM2 differ in precision")
        unscaled = ["IFM_SCALE", "IFM2_SCALE"] * (mode in (MUL, DIV)) + ["OFM_SCALE"] * (mode in (DIV, SHR, SHL))
        for name in unscaled:
            if (found := registers.scale(name))[0] != 1 << found[1]:
                raise SimulationError(f"the effect of {name} on elementwise mode {mode} is not known")
        a, b = self._scaled(a, "IFM_SCALE"), self._scaled(self._operand(ifm2), "IFM2_SCALE")
        if mode == MUL and self.ifm.bits == 32:  # Only the shift applies.
            return scale(a * b, 1, registers.scale("OFM_SCALE")[1], *self._rounding("OFM_SCALE"))
        if mode in BINARY:
            return self._scaled(BINARY[mode](a, b), "OFM_SCALE")
        if b.min() < 0 or b.max() > (63 if mode == SHR else 31):
            raise SimulationError("a shift is out of range")
        if mode == SHR:
            return scale(np.broadcast_to(a, self.shape), 1, b, *self._rounding("OFM_SCALE"))
        return self._scaled(a << b if mode == SHL else (a & (1 << self.ifm.bits) - 1) >> b, "OFM_SCALE")

    def _operand(self, source: Input) -> Array:
        broadcast = self.registers[f"{source.name}_BROADCAST"]
        if broadcast > _SCALAR or (broadcast == _SCALAR) != (source.storage == NOWHERE):
            raise SimulationError(f"broadcast mode {broadcast} does not suit the {source.name}")
        broadcast = 7 if broadcast == _SCALAR else 0 if source.storage == CHAINED else broadcast
        height, width, depth = (1 if broadcast >> axis & 1 else size for axis, size in enumerate(self.shape))
        return source.read((height, width, depth)).astype(np.int64, copy=False)

    def _resize(self, mode: int) -> Array:
        """TOSA's interpolation, with 16 more bits. The kernel's registers hold the size of the IFM."""
        registers = self.registers
        if mode > _NEAREST or self.ifm.bits > 16 or registers["IFM_UPSCALE"]:
            raise SimulationError(f"there is no resize mode {mode} for this {self.ifm.bits}-bit IFM")
        values = self.ifm.read((registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1, self.shape[2]))
        for axis, name in enumerate(("RESIZE_Y", "RESIZE_X")):
            unit, steps = registers[f"{name}_SCALE_N_M1"] + 1, f"{name}_STEP"
            step = registers.bits(steps, 32, 4) * unit + registers.bits(steps, 0, 11)
            if registers.bits(steps, 36, 11) * unit + registers.bits(steps, 16, 11) != step * (
                self.ofm.block[axis] - 1
            ):
                raise SimulationError(f"the two steps of {steps} do not agree with the size of a block")
            index, part = np.divmod(np.arange(self.shape[axis]) * step + registers.signed(f"{name}_OFFSET", 12), unit)
            if mode == _BILINEAR:
                part = part.reshape((-1, 1, 1)[: 3 - axis])
                before, after = values.take(index, axis, mode="clip"), values.take(index + 1, axis, mode="clip")
                values = before * (unit - part) + after * part
            else:
                values = values.take(index + (2 * part >= unit) * (mode == _NEAREST), axis, mode="clip")
        return values.astype(np.int64) << 16

    def _scaled(self, values: Array, register: str) -> Array:
        return scale(values, *self.registers.scale(register), *self._rounding(register))

    def _rounding(self, register: str) -> tuple[int, int]:
        """The mode, and the shift after which a double rounding first rounds."""
        if (mode := self.registers.bits(register, 45, 3)) >= len(_ROUNDINGS):
            raise SimulationError(f"there is no rounding mode {mode}")
        return _ROUNDINGS[mode], 31 - self.registers.bits(register, 38, 5)

    def _finish(self, values: Array) -> None:
        """Adds the zero point, clips, looks up the table if there is one, and writes the low bits to the OFM."""
        registers, function = self.registers, self.registers.bits("ACTIVATION", 0, 5)
        takes, gives = _TABLES.get(function, (self.ofm.dtype, self.ofm.dtype))
        if (function and function not in _TABLES) or gives != self.ofm.dtype:
            raise SimulationError(f"activation function {function} is not simulated for this {self.ofm.bits}-bit OFM")
        if self.ofm.zero_point:
            values = values + self.ofm.zero_point
        if not registers.bits("ACTIVATION", 12):
            values = values.clip(*self.activation_limits(takes))
        if function:
            low, high = limits(takes)
            if values.min() < low or values.max() > high:
                raise SimulationError("a value is outside its table")
            number = registers.bits("ACTIVATION", 5, 3)
            if takes.itemsize == 1:
                values = self.table(number * 256 * gives.itemsize, 256, gives).take(values - low)
            else:
                values = self.interpolate(number * 2048, values)
                values = (values + 64 >> 7).clip(low, high) if gives == takes else values
        self.ofm.write(values)
