"""Steps through a command stream."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

from arm.simulator import dma
from arm.simulator.commands import CommandStream
from arm.simulator.errors import SimulationError
from arm.simulator.memory import Access, Memory, Region
from arm.simulator.operation import DecodedWeights, State
from arm.simulator.u55_operations import U55Operation
from arm.simulator.u85_operations import U85Operation

_KERNEL_QUEUE = 2
_MAX_BRANCHES = 200_000  # Two for each step of a loop.
_Running = deque[list[Access]]  # The accesses of the commands that could still be running.


class Npu:
    """One run of a command stream.

    Each command is done before the next starts. The hardware runs DMA beside the other operations, so it is an error
    if one of each touch the same memory with no wait between them. A U85 also runs its transfers beside each other.
    """

    def __init__(self, stream: CommandStream, regions: Sequence[Region | None], decoded: DecodedWeights) -> None:
        config, self._commands = stream.config, stream.commands
        self._state = State(config, Memory(regions, config.shram_bytes), decoded)
        self._operation = U85Operation if config.is_u85 else U55Operation
        self._kernels: _Running = deque(maxlen=_KERNEL_QUEUE)
        self._transfers: _Running = deque(maxlen=config.dma_queue)
        self._next = self._branches = 0

    def run(self) -> None:
        commands, registers = self._commands, self._state.registers
        while self._next < len(commands):
            offset, name, parameter = commands[self._next]
            self._next += 1
            if not name.startswith("NPU_OP"):
                registers[name] = parameter
                continue
            try:
                self._execute(name, parameter)
            except SimulationError as error:
                raise SimulationError(f"{name} at offset {offset:#x}: {error}.") from None
            if name == "NPU_OP_STOP":
                return
        raise SimulationError("The command stream ends without NPU_OP_STOP.")

    def _execute(self, name: str, parameter: int) -> None:
        state, in_chain = self._state, bool(self._state.chain)
        state.memory.accesses = []
        if in_chain and name not in ("NPU_OP_ELEMENTWISE", "NPU_OP_DMA_WAIT"):
            raise SimulationError("a chain has not ended, and only an elementwise operation can continue it")
        if name in ("NPU_OP_DMA_WAIT", "NPU_OP_KERNEL_WAIT"):
            running = self._transfers if name == "NPU_OP_DMA_WAIT" else self._kernels
            while len(running) > parameter:
                running.popleft()
        elif name == "NPU_OP_BRANCH":
            self._branch(*divmod(parameter, 1 << 32))
        elif name == "NPU_OP_DMA_START":
            dma.transfer(state)
            self._check_against(self._kernels, "NPU_OP_KERNEL_WAIT")
            if state.config.is_u85:
                self._check_against(self._transfers, "NPU_OP_DMA_WAIT")
            self._transfers.append(state.memory.accesses)
        elif name not in ("NPU_OP_STOP", "NPU_OP_IRQ", "NPU_OP_PMU_MASK"):
            self._operation(state).run(name, parameter)
            self._check_against(self._transfers, "NPU_OP_DMA_WAIT")
            if not in_chain:  # A chain is one entry of the queue.
                self._kernels.append([])
            self._kernels[-1] += state.memory.accesses

    def _check_against(self, running: _Running, wait: str) -> None:
        for access in self._state.memory.accesses:
            if any(access.conflicts(other) for accesses in running for other in accesses):
                where = f"bytes {access.start} to {access.end} of {access.region.name}"
                raise SimulationError(f"an earlier command may still be using {where}; {wait} is missing")

    def _branch(self, is_conditional: int, target: int) -> None:
        if is_conditional and self._kernels:
            raise SimulationError("an operation may still be setting the result flag; NPU_OP_KERNEL_WAIT is missing")
        if is_conditional and self._state.result_flag is None:
            raise SimulationError("the result flag is not defined, as the last OFM did not have exactly one element")
        if is_conditional and not self._state.result_flag:
            return
        self._next = bisect_left(self._commands, target, key=lambda command: command.offset)
        if self._next == len(self._commands) or self._commands[self._next].offset != target:
            raise SimulationError(f"no command starts at {target:#x}")
        self._branches += 1
        if self._branches > _MAX_BRANCHES:
            raise SimulationError(f"the stream has not stopped after {_MAX_BRANCHES:,} branches")
