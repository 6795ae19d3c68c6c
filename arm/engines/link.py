"""Drives a runner over the pipes of runner/link.h, and plays its NPU with the simulator."""

import os
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from struct import pack
from typing import Self

from arm.base.errors import ArmError, CheckError, InputError, cache_full
from arm.simulator.run import Simulator

WHOLE_STEP = 0xFFFFFFFF
_READY, _LAYER, _OUTPUTS, _NPU_CONFIG, _NPU_INVOKE, _METHOD, _CACHE_FULL = range(1, 8)
_RESET, _RUN, _PROFILE = range(3)
_TIMEOUT_SECONDS = 3600  # Every program ends, so this only bounds the wait for a kernel with a bug.


@dataclass
class Inference:
    outputs: list[bytes] = field(default_factory=list)
    ticks: int = 0  # Profiling adds instructions, so this stays 0 with it.
    layers: list[tuple[int, int, int]] = field(default_factory=list)  # Step, layer or WHOLE_STEP, and ticks.


class Firmware:
    """A process, and the NPU that it may call. `npu_config` is that NPU's CONFIG register, if there is one."""

    def __init__(self, command: Sequence[str | Path], npu_config: int = 0) -> None:
        self._npu, self._npu_config, held = Simulator(), npu_config, ExitStack()
        self.close = weakref.finalize(self, held.close)
        self._folder = Path(held.enter_context(tempfile.TemporaryDirectory()))
        (runner_reads, we_write), (we_read, runner_writes) = os.pipe(), os.pipe()
        (self._folder / "arm_aot.link.in").symlink_to(f"/dev/fd/{runner_reads}")
        (self._folder / "arm_aot.link.out").symlink_to(f"/dev/fd/{runner_writes}")
        self._incoming = held.enter_context(os.fdopen(we_read, "rb"))
        self._outgoing = held.enter_context(os.fdopen(we_write, "wb", buffering=0))
        env, ends = os.environ | {"BUILD_WORKING_DIRECTORY": str(self._folder)}, (runner_reads, runner_writes)
        with open(runner_reads, "rb"), open(runner_writes, "wb"), open(self._folder / "console", "wb") as log:
            self._process = subprocess.Popen(
                command, cwd=self._folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=ends
            )
        held.callback(held.enter_context(self._process).kill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def finish(self) -> int:
        """Plays the NPU until the firmware exits, and gives its status."""
        with self._talking():
            while self._incoming.peek(1):
                self._play_npu(self._word())
            return self._process.wait()

    def console(self) -> str:
        lines = (self._folder / "console").read_text(errors="replace").splitlines()
        return "\n".join(line for line in lines if "has no peer" not in line)  # QEMU's idle network card.

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if not self.close.alive:
            raise ArmError("The firmware has stopped.")
        (watchdog := threading.Timer(_TIMEOUT_SECONDS, self._process.kill)).start()
        try:
            yield
        except BaseException:
            self.close()  # The link would be out of step.
            raise
        finally:
            watchdog.cancel()

    def _play_npu(self, message: int) -> None:
        if message == _NPU_CONFIG:
            self._send(self._npu_config)
        elif message == _NPU_INVOKE:
            commands = self._read(self._word())
            weights, *others = (self._read(self._word()) for _ in range(self._word()))
            regions = [bytearray(region) for region in others]
            self._npu.run_driver_payload(commands, [weights, *regions])
            self._send(0, *regions)
        else:
            raise ArmError(f"The firmware sent the unknown message {message}.")

    def _word(self, size: int = 4) -> int:
        return int.from_bytes(self._read(size), "little")

    def _read(self, size: int) -> bytes:
        if len(data := self._incoming.read(size)) < size:
            kind = {1: CheckError, 2: InputError}.get(status := self._process.wait(), ArmError)
            raise kind(f"The firmware stopped with status {status}:\n{self.console()}")
        return data

    def _send(self, *items: int | bytes | bytearray) -> None:
        parts = (pack("<I", item) if isinstance(item, int) else pack("<I", len(item)) + item for item in items)
        left = memoryview(b"".join(parts))
        with suppress(BrokenPipeError):  # The next read says why.
            while left:
                left = left[self._outgoing.write(left) :]


class Runner(Firmware):
    """runner/runner.cc, which keeps its state until it is closed or fails. A full cache does not end it."""

    def __init__(self, command: Sequence[str | Path], npu_config: int = 0) -> None:
        super().__init__(command, npu_config)
        self._methods: list[str] = []
        self._request()

    def run(self, method: str, inputs: Sequence[bytes], profile: bool = False) -> Inference:
        if method not in self._methods:
            raise InputError(f"The program has no method named {method}, only: {', '.join(self._methods)}.")
        return self._request(_PROFILE if profile else _RUN, self._methods.index(method), len(inputs), *inputs)

    def reset(self) -> None:
        self._request(_RESET)

    def _request(self, *items: int | bytes) -> Inference:
        inference, exceeded_limit = Inference(), None
        with self._talking():
            self._send(*items)
            while (message := self._word()) != _READY:
                if message == _METHOD:
                    self._methods.append(self._read(self._word()).decode())
                elif message == _LAYER:
                    inference.layers.append((self._word(), self._word(), self._word(8)))
                elif message == _OUTPUTS:
                    inference.ticks = self._word(8)
                    inference.outputs = [self._read(self._word()) for _ in range(self._word())]
                elif message == _CACHE_FULL:
                    exceeded_limit = self._word()
                else:
                    self._play_npu(message)
        if exceeded_limit is not None:
            raise cache_full(exceeded_limit)
        return inference
