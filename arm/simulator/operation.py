"""What the operations of all the NPUs have in common."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from arm.simulator.commands import TABLES_BYTES, Config
from arm.simulator.errors import SimulationError
from arm.simulator.memory import Array, Memory, Strided
from arm.simulator.registers import Registers
from arm.simulator.window import Weights

DecodedWeights = dict[tuple[Hashable, ...], Weights]  # By the order and the streams.
Order = TypeVar("Order", bound=Hashable)


@dataclass
class State:
    """What the NPU keeps from one command to the next."""

    config: Config
    memory: Memory
    decoded: DecodedWeights
    registers: Registers = field(default_factory=Registers)
    unused_tables: Array = field(default_factory=lambda: np.zeros(TABLES_BYTES, bool))  # Loaded, and not yet read.
    # Only a U85 has the rest.
    chain: dict[int, Array] = field(default_factory=dict)  # The buffers of a chain that has not ended.
    chain_length: int = 0
    accumulators: Array | None = None
    result_flag: bool | None = None


class Operation:
    """One NPU_OP_* command on whole feature maps, with the registers as they are when it starts."""

    def __init__(self, state: State) -> None:
        self.state, self.config, self.registers, self.memory = state, state.config, state.registers, state.memory
        self.shape = self.registers.output_shape

    def run(self, name: str, mode: int) -> None:
        raise NotImplementedError

    def weights(self, read: Callable[[Sequence[bytes], Order], Array], streams: list[str], order: Order) -> Weights:
        # The key holds the bytes, not their address, because DMA brings many layers' weights to one buffer.
        data = tuple(self._stream("WEIGHT", prefix).tobytes() for prefix in streams)
        if (weights := self.state.decoded.get((order, data))) is None:
            weights = self.state.decoded[order, data] = Weights.of(read(data, order))
        return weights

    def scale_records(self, prefix: str, channels: int, record: np.dtype[Any]) -> Array:
        if len(stream := self._stream("SCALE", prefix)) < channels * record.itemsize:
            raise SimulationError(f"{len(stream)} bytes cannot hold the scales of {channels} channels")
        return stream[: channels * record.itemsize].view(record)

    def check_accumulators(self, sums: Array, bits: int) -> None:
        if int(sums.min()) < -(1 << bits - 1) or int(sums.max()) >= 1 << bits - 1:
            raise SimulationError(f"a sum overflows the {bits}-bit accumulator")

    def activation_limits(self, dtype: np.dtype[Any]) -> tuple[int, int]:
        low, high = self.registers.number("ACTIVATION_MIN", dtype), self.registers.number("ACTIVATION_MAX", dtype)
        if not limits(dtype)[0] <= low <= high <= limits(dtype)[1]:
            raise SimulationError(f"the activation's limits {low, high} are not a range of the OFM's type")
        return low, high

    def table(self, offset: int, entries: int, dtype: np.dtype[Any]) -> Array:
        self.state.unused_tables[offset : offset + entries * dtype.itemsize] = False
        at = Strided(self.config.shram_bytes - TABLES_BYTES + offset, (entries,), (dtype.itemsize,), dtype)
        return self.memory.read("table", self.memory.shram, at)

    def interpolate(self, offset: int, values: Array) -> Array:
        """Looks up int16 values in 512 pairs of base and slope. The result has 7 more bits."""
        base, slope = self.table(offset, 1024, np.dtype("<i2")).astype(np.int32).reshape(512, 2).T
        index = (values >> 7) + 256
        return np.asarray((base.take(index) << 7) + slope.take(index) * (values & 127))

    def _stream(self, kind: str, prefix: str) -> Array:
        if not (length := self.registers[f"{prefix}_LENGTH"]):
            return np.empty(0, np.uint8)
        if (base := self.registers[f"{prefix}_BASE"]) % 16:
            raise SimulationError(f"the {prefix} stream is not aligned to 16 bytes")
        region = self.memory.region(self.registers[f"{kind}_REGION"])
        return self.memory.read(f"{prefix} stream", region, Strided(base, (length,)))


@functools.cache
def limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max
