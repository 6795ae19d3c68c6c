"""Steps through a command stream."""

from collections import deque
from collections.abc import Sequence

from arm.simulator.commands import CommandStream
from arm.simulator.errors import SimulationError
from arm.simulator.memory import Access, Memory, Region, Strided
from arm.simulator.operations import TABLES_BYTES, Operation
from arm.simulator.registers import Registers

_KERNEL_QUEUE = 2
_TO_SHRAM = 0x100


class Npu:
    """An Ethos-U55 or U65.

    Each command is done before the next starts. The hardware runs DMA beside the other operations, so it is an error
    if one of each touch the same memory with no wait between them.
    """

    def __init__(self, stream: CommandStream, regions: Sequence[Region | None]) -> None:
        self._stream, self._config = stream, stream.config
        self._registers, self._memory = Registers(), Memory(regions, stream.config.shram_bytes)
        # The accesses of the commands that could still be running.
        self._kernels: deque[list[Access]] = deque(maxlen=_KERNEL_QUEUE)
        self._transfers: deque[list[Access]] = deque(maxlen=stream.config.dma_queue)

    def run(self) -> None:
        for offset, name, parameter in self._stream.commands():
            if not name.startswith("NPU_OP"):
                self._registers[name] = parameter
            elif name == "NPU_OP_STOP":
                return
            else:
                try:
                    self._execute(name, parameter)
                except SimulationError as error:
                    raise SimulationError(f"{name} at offset {offset:#x}: {error}.") from None
        raise SimulationError("The command stream ends without NPU_OP_STOP.")

    def _execute(self, name: str, parameter: int) -> None:
        self._memory.accesses = []
        if name in ("NPU_OP_DMA_WAIT", "NPU_OP_KERNEL_WAIT"):
            running = self._transfers if name == "NPU_OP_DMA_WAIT" else self._kernels
            while len(running) > parameter:
                running.popleft()
        elif name == "NPU_OP_DMA_START":
            self._transfer()
            self._start(self._transfers, self._kernels, "NPU_OP_KERNEL_WAIT")
        elif name not in ("NPU_OP_IRQ", "NPU_OP_PMU_MASK"):
            self._compute(name, parameter)
            self._start(self._kernels, self._transfers, "NPU_OP_DMA_WAIT")

    def _start(self, queue: deque[list[Access]], others: deque[list[Access]], wait: str) -> None:
        for access in self._memory.accesses:
            if any(access.conflicts(other) for accesses in others for other in accesses):
                where = f"bytes {access.start} to {access.end} of {access.region.name}"
                raise SimulationError(f"an earlier command may still be using {where}; {wait} is missing")
        queue.append(self._memory.accesses)

    def _compute(self, name: str, mode: int) -> None:
        operation = Operation(self._config, self._registers, self._memory)
        if name == "NPU_OP_POOL":
            operation.pool(mode)
        elif name == "NPU_OP_ELEMENTWISE":
            operation.elementwise(mode)
        else:
            operation.convolve(depthwise=name == "NPU_OP_DEPTHWISE")
        if self._config.shram_bytes <= 16 << 10 and not operation.uses_table:
            self._memory.shram.unwritten[-TABLES_BYTES:] = 0xFF  # The smallest NPUs use that room for buffers too.

    def _transfer(self) -> None:
        registers, memory = self._registers, self._memory
        source, target, size = registers["DMA0_SRC_REGION"], registers["DMA0_DST_REGION"], registers["DMA0_LEN"]
        if source > 7 or target & ~_TO_SHRAM > 7 or not size:
            raise SimulationError("only linear transfers from outside the NPU are simulated")
        region = memory.shram if target & _TO_SHRAM else memory.region(target)
        sources = memory.view("source", memory.region(source), Strided(registers["DMA0_SRC"], (size,)))
        targets = memory.view("target", region, Strided(registers["DMA0_DST"], (size,)), writes=True)
        # A copy may take in padding. What nothing wrote stays so, and is an error once it is used.
        for old, new in zip(targets, sources):
            old[...] = new
