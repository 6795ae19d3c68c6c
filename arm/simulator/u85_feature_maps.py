"""A U85's feature maps, which may be a scalar or a buffer of a chain, and may be written in another order."""

import math

import numpy as np

from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array
from arm.simulator.operation import State
from arm.simulator.registers import FeatureMap, Shape

TILES, _THREE_ROWS, CHAINED, NOWHERE = range(4)
_MAX_CHAIN_LENGTH = 4
_TRANSPOSES = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
_BRICK = 16


class _Stored(FeatureMap):
    def __init__(self, name: str, state: State) -> None:
        super().__init__(name, state.registers, state.memory)
        self._state, self.storage = state, state.registers.bits(f"{name}_PRECISION", 14, 2)
        if self.storage == _THREE_ROWS:
            raise SimulationError(f"the {name} is in three rows of tiles, which is not simulated")


class Input(_Stored):
    def _load(self, shape: Shape, dtype: type) -> Array:
        if self.storage == TILES:
            return super()._load(shape, dtype)
        if self.storage == NOWHERE:
            if shape != (1, 1, 1):
                raise SimulationError(f"the {self.name} has no storage, and is not a scalar")
            return np.full(shape, self._registers.signed("OP_SCALAR", 32)).astype(self.dtype).astype(dtype)
        if (values := self._state.chain.get(number := self._registers[f"{self.name}_REGION"])) is None:
            raise SimulationError(f"the {self.name} is chain buffer {number}, which nothing in this chain wrote")
        if values.size != math.prod(shape) or values.itemsize != self.dtype.itemsize:
            raise SimulationError(f"the {self.name} does not have the size of chain buffer {number}")
        return values.view(self.dtype).reshape(shape).astype(dtype)


class Output(_Stored):
    def __init__(self, state: State) -> None:
        super().__init__("OFM", state)
        registers = self._registers
        self._reverse, transpose = registers.bits("OFM_PRECISION", 9, 2), registers.bits("OFM_PRECISION", 11, 3)
        if transpose not in _TRANSPOSES or bool(self._reverse) + bool(transpose) + (self.storage == CHAINED) > 1:
            raise SimulationError(
                "the OFM's transpose is unknown, or it is more than one of chained, reversed and transposed"
            )
        self._axes = _TRANSPOSES[transpose]
        self.block = [registers[f"OFM_BLK_{axis}_M1"] + 1 for axis in ("HEIGHT", "WIDTH", "DEPTH")]
        if self.storage == TILES:
            self.check_fits(registers.output_shape)
        self._check_block()

    def write(self, values: Array) -> None:
        state = self._state
        state.chain_length += 1
        state.result_flag = bool(values.item() & 1) if values.size == 1 else None
        if self.storage == CHAINED:
            if state.chain_length == _MAX_CHAIN_LENGTH:
                raise SimulationError(f"a chain has more than {_MAX_CHAIN_LENGTH} operations")
            state.chain[self._registers["OFM_REGION"]] = values.astype(self.dtype, order="C")
            return
        state.chain, state.chain_length = {}, 0
        if self.storage == NOWHERE:
            raise SimulationError("the operation has a result, and the OFM has no storage")
        super().write(np.flip(values, self._reverse - 1) if self._reverse else values.transpose(self._axes))

    def _check_block(self) -> None:
        """The NPU works a block at a time, and faults on one that ends inside a brick of 16 channels."""
        in_bricks = self.storage == TILES and self._registers.bits("OFM_PRECISION", 6)
        for axis in {2, self._axes[2] if in_bricks else 2}:
            size, block = self._registers.output_shape[axis], self.block[axis]
            if block < size and block % _BRICK:
                raise SimulationError(f"blocks of {block} cut the OFM's {size} channels inside a brick of {_BRICK}")
