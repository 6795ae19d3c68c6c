"""Command streams for tests: compiled from sketches, and then changed on purpose."""

import struct
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from arm.base.options import Options
from arm.base.target import TARGETS
from arm.formats.ethos_u_payload import pack, unpack
from arm.simulator.commands import Command, read_driver_payload
from arm.testing.sketch import Sketch, compile_graph


def as_bytes(tensors: Iterable[Tensor]) -> list[bytes]:
    return [tensor.numpy().tobytes() for tensor in tensors]


def compiled(sketch: Sketch, npu: str = "ethos-u55-128", **options: Any) -> bytes:
    return compile_graph(sketch.graph(), Options(TARGETS[npu], **options)).payload


def commands_of(payload: bytes) -> list[Command]:
    return read_driver_payload(unpack(payload).commands).commands


def with_command(payload: bytes, name: str, change: Callable[[list[int]], list[int]], which: int = 0) -> bytes:
    """With `change(words)` in place of one command of that name."""
    program = unpack(payload)
    words = list(read_driver_payload(program.commands).words)
    at = [offset for offset, found, _ in commands_of(payload) if found == name][which] // 4
    size = 2 if words[at] & 0x4000 else 1
    words[at : at + size] = change(words[at : at + size])
    header = program.commands[:28] + struct.pack("<HH", 2, len(words))
    return pack(replace(program, commands=header + struct.pack(f"<{len(words)}I", *words)))
