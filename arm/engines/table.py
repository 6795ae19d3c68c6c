"""The engines, in order of preference, and the choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from arm.base.errors import InputError
from arm.base.target import Family
from arm.engines import qemu, reference, vulkan
from arm.engines.executor import Executor
from arm.engines.host import RunGraph, delegates, graph_executor
from arm.engines.job import Job, Run
from arm.ir import builtin
from arm.ir.graph import Value
from arm.ir.program import Delegate
from arm.simulator.run import run_payload


@dataclass(frozen=True)
class Engine:
    available: Callable[[], bool]
    refusal: Callable[[Job], str | None]  # Why it cannot run a program.
    run: Callable[[Job], Run]
    needs: str = ""  # What to install.


def run_job(job: Job, name: str | None = None) -> tuple[str, Run]:
    """Run on the engine named, or on the first that is installed and can."""
    if name is not None and name not in ENGINES:
        raise InputError(f"Unknown engine {name!r}. The engines are: {', '.join(ENGINES)}.")
    reasons = []
    for candidate in [name] if name else ENGINES:
        engine = ENGINES[candidate]
        reason = engine.refusal(job) if engine.available() else f"it is not installed; it needs {engine.needs}"
        if reason is None:
            return candidate, engine.run(job)
        reasons.append(f"  {candidate}: {reason}")
    raise InputError("\n".join([f"{'That engine cannot' if name else 'No engine can'} run this program.", *reasons]))


def _run_calls(executor: Executor, job: Job) -> Run:
    return Run([executor.run(inputs) for inputs in job.calls])


def _by_graphs(run_graph: RunGraph) -> Callable[[Job], Run]:
    return lambda job: _run_calls(graph_executor(job.program, run_graph), job)


def _lacks_graphs(job: Job) -> str | None:
    for delegate in delegates(job.program):
        if delegate.graph is None:
            return f"it runs TOSA, which a file does not keep for {delegate.backend}; give the model with --model_name"
    return None


def _other_backends(job: Job, backend: str) -> str | None:
    found = {delegate.backend for delegate in delegates(job.program)}
    if found == {backend}:
        return None
    return f"it runs only {backend} delegates, and the program has {', '.join(sorted(found - {backend})) or 'none'}"


def _simulator_refusal(job: Job) -> str | None:
    flags = b"".join(spec for delegate in delegates(job.program) for spec in delegate.compile_specs.values())
    is_u85 = job.target.family is Family.U85 if job.target else b"ethos-u85" in flags
    return _other_backends(job, "EthosUBackend") or ("it does not model the Ethos-U85" if is_u85 else None)


def _simulate(delegate: Delegate, inputs: list[torch.Tensor], outputs: Sequence[Value]) -> list[torch.Tensor]:
    memory = [tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in inputs]
    results = run_payload(delegate.payload, memory)
    return [torch.frombuffer(bytearray(data), dtype=value.dtype) for data, value in zip(results, outputs, strict=True)]


ENGINES = {
    "qemu": Engine(qemu.available, qemu.refusal, qemu.run, "qemu-system-arm and arm-none-eabi-g++"),
    "simulator": Engine(
        lambda: True, _simulator_refusal, lambda job: _run_calls(Executor(job.program, _simulate), job)
    ),
    "vulkan": Engine(
        vulkan.available,
        lambda job: _other_backends(job, "VgfBackend"),
        lambda job: _run_calls(Executor(job.program, vulkan.run_delegate), job),
        "arm-aot[vgf] and a Vulkan driver such as lavapipe",
    ),
    "builtin": Engine(lambda: True, _lacks_graphs, _by_graphs(builtin.run)),
    "reference": Engine(reference.available, _lacks_graphs, _by_graphs(reference.run), "tosa-tools' reference model"),
}
