"""Runs a program's methods by name, with its state carried from call to call."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from arm.base.errors import InputError
from arm.engines.job import Job, Machine
from arm.engines.table import ENGINES, choose
from arm.formats.bundle import Bundle, is_bundle, read_bundle
from arm.formats.needs import needs
from arm.formats.pte_reader import read_pte
from arm.frontend.arrays import whole
from arm.frontend.files import MAX_MODEL_BYTES, check_file
from arm.frontend.samples import only_sample
from arm.frontend.signature import Signature, arrays_in
from arm.ir.memory import decoded, encoded
from arm.ir.program import Method, Program

_QUICKEST_FIRST = ("builtin", "simulator", "vulkan", "qemu")


class Runnable(Protocol):
    @property
    def job(self) -> Job: ...


class Session:
    """`program` is a .pte or .bpte file, or a Result. The default engine is the quickest that can run it."""

    def __init__(self, program: str | os.PathLike[str] | Runnable, engine: str | None = None) -> None:
        if not isinstance(program, str | os.PathLike) and not hasattr(program, "job"):
            raise InputError(f"A Session needs the path of a program, or a Result, not {type(program).__name__}.")
        job = read_job(Path(program))[0] if isinstance(program, str | os.PathLike) else program.job
        self.engine = choose(job, [engine] if engine else _QUICKEST_FIRST)
        self.methods = list(job.program.methods)
        self._program, self._machine = job.program, ENGINES[self.engine].start(job)

    @classmethod
    def on(cls, program: Program, machine: Machine) -> "Session":
        session = cls.__new__(cls)
        session.methods, session._program, session._machine = list(program.methods), program, machine
        return session

    def run(self, *inputs: Any, method: str | None = None) -> tuple[Tensor, ...]:
        """Takes and gives floats. Given the integers of a program with quantized inputs, it gives integers too."""
        called = self._program.methods[name := method_name(self._program, method)]
        given = list(map(whole, arrays_in(inputs)))
        is_raw = any(value.quant and not x.is_floating_point() for x, value in zip(given, called.inputs))
        if len(given) != len(called.inputs):
            raise InputError(f"{name} takes {len(called.inputs)} tensors, and was given {len(given)}.")
        sample = only_sample(signature_of(called, is_raw).samples(tuple(given), "the input"), "the input")
        check_tokens(self._program, called, sample)
        outputs = self._machine.run(list(map(encoded, sample, called.inputs)), name)
        return tuple(outputs if is_raw else map(decoded, outputs, called.outputs))

    def reset(self) -> None:
        """Back to the first state."""
        self._machine.reset()


def check_tokens(program: Program, method: Method, inputs: Sequence[Tensor]) -> None:
    """Of a method that gives the next token's logits. An NPU would read whatever lies past the end of a table."""
    if not (program.context and method.outputs):
        return
    tokens, count = inputs[0], inputs[1] if len(inputs) > 1 else None
    if not 0 <= tokens.min() <= tokens.max() < (size := method.outputs[0].shape[-1]):
        raise InputError(f"Tokens go from 0 to {size - 1}, and these are {tokens.flatten().tolist()}.")
    if count is not None and not 1 <= count <= tokens.numel():
        raise InputError(f"The count of tokens must be from 1 to {tokens.numel()}, not {int(count)}.")


def method_name(program: Program, name: str | None) -> str:
    if name is not None and name not in program.methods:
        raise InputError(f"The program has no method named {name}, only: {', '.join(program.methods)}.")
    return name or next(iter(program.methods))


def signature_of(method: Method, is_raw: bool) -> Signature:
    """Unless it is raw, a quantized input is a float."""
    examples = (torch.ones(v.shape, dtype=torch.float32 if v.quant and not is_raw else v.dtype) for v in method.inputs)
    return Signature(tuple(f"input_{i}" for i in range(len(method.inputs))), tuple(examples))


def read_job(path: Path) -> tuple[Job, Bundle | None]:
    check_file(path, MAX_MODEL_BYTES)
    data = path.read_bytes()
    try:
        bundle = read_bundle(data) if is_bundle(data) else None
        data = bundle.pte if bundle else data
        needs(data)  # It checks the payloads too.
        return Job(data, read_pte(data)), bundle
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
