"""Drives a runner over the pipes of runner/link.h, and plays its NPU with the simulator."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from arm.base.errors import ArmError, CheckError, InputError
from arm.simulator.run import run_driver_payload

WHOLE_STEP = 0xFFFFFFFF
_READY, _LAYER, _OUTPUTS, _NPU_CONFIG, _NPU_INVOKE = range(1, 6)
_STOP, _RUN, _PROFILE = range(3)
_TIMEOUT_SECONDS = 3600  # Every program ends, so this only bounds the wait for a kernel with a bug.


@dataclass
class Transcript:
    outputs: list[list[bytes]] = field(default_factory=list)  # Of each call.
    ticks: list[int] = field(default_factory=list)  # Of each call but one that was profiled.
    layers: list[tuple[int, int, int]] = field(default_factory=list)  # Step, layer or WHOLE_STEP, and ticks.
    console: str = ""


def converse(
    command: Sequence[str | Path], calls: Sequence[Sequence[bytes]], npu_config: int = 0, profile_first: bool = False
) -> Transcript:
    """Runs an inference for each call's inputs. `npu_config` is the CONFIG register of the board's NPU, if any."""
    transcript = Transcript()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as console:
        (runner_reads, we_write), (we_read, runner_writes) = os.pipe(), os.pipe()
        Path(folder, "arm_aot.link.in").symlink_to(f"/dev/fd/{runner_reads}")
        Path(folder, "arm_aot.link.out").symlink_to(f"/dev/fd/{runner_writes}")
        with open(we_read, "rb") as incoming, open(we_write, "wb", buffering=0) as outgoing:
            with open(runner_reads, "rb"), open(runner_writes, "wb"):
                process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env={name: value for name, value in os.environ.items() if name != "BUILD_WORKING_DIRECTORY"},
                    stdin=subprocess.DEVNULL,
                    stdout=console,
                    stderr=console,
                    pass_fds=(runner_reads, runner_writes),
                )
            watchdog = threading.Timer(_TIMEOUT_SECONDS, process.kill)
            watchdog.start()
            try:
                _serve(_Link(incoming, outgoing), calls, npu_config, profile_first, transcript)
            except (EOFError, BrokenPipeError):
                process.wait()
            finally:
                watchdog.cancel()
                process.kill()
                process.wait()
        console.seek(0)
        lines = console.read().decode(errors="replace").splitlines(keepends=True)
    transcript.console = "".join(line for line in lines if "has no peer" not in line)  # QEMU's idle network card.
    if process.returncode or len(transcript.outputs) != len(calls):
        kind = {1: CheckError, 2: InputError}.get(process.returncode, ArmError)
        raise kind(f"The firmware stopped with status {process.returncode}:\n{transcript.console.rstrip()}")
    return transcript


@dataclass(frozen=True)
class _Link:
    incoming: BinaryIO
    outgoing: BinaryIO

    def read(self, size: int) -> bytes:
        if len(data := self.incoming.read(size)) < size:
            raise EOFError
        return data

    def word(self) -> int:
        return int.from_bytes(self.read(4), "little")

    def block(self) -> bytes:
        return self.read(self.word())

    def answer(self, word: int, blocks: Sequence[bytes | bytearray] = ()) -> None:
        parts = (len(block).to_bytes(4, "little") + block for block in blocks)
        left = memoryview(b"".join([word.to_bytes(4, "little"), *parts]))
        while left:
            left = left[self.outgoing.write(left) :]


def _serve(link: _Link, calls: Sequence[Sequence[bytes]], npu_config: int, profile: bool, into: Transcript) -> None:
    """Until the runner exits, which raises EOFError."""
    while True:
        message, done = link.word(), len(into.outputs)
        profiling = profile and not done
        if message == _READY and done == len(calls):
            link.answer(_STOP)
        elif message == _READY:
            link.answer(_PROFILE if profiling else _RUN, calls[done])
        elif message == _LAYER:
            into.layers.append((link.word(), link.word(), int.from_bytes(link.block(), "little")))
        elif message == _OUTPUTS:
            ticks = int.from_bytes(link.block(), "little")
            into.ticks += [] if profiling else [ticks]
            into.outputs.append([link.block() for _ in range(link.word())])
        elif message == _NPU_CONFIG:
            link.answer(npu_config)
        elif message == _NPU_INVOKE:
            commands = link.block()
            weights, *others = (link.block() for _ in range(link.word()))
            regions = [bytearray(region) for region in others]
            run_driver_payload(commands, [weights, *regions])
            link.answer(0, regions)
        else:
            raise ArmError(f"The firmware sent the unknown message {message}.")
