"""The engines, in order of preference, and the choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from arm.base.errors import InputError
from arm.engines import qemu, reference, simulator, vulkan
from arm.engines.job import Job, Machine
from arm.ir.interpreter import Executor, RunDelegate, evaluate
from arm.ir.program import Delegate


@dataclass(frozen=True)
class Engine:
    refusal: Callable[[Job], str | None]  # Why it cannot run a program.
    start: Callable[[Job], Machine]
    available: Callable[[], bool] = lambda: True
    needs: str = ""  # What to install.


def choose(job: Job, candidates: Sequence[str]) -> str:
    """The first of these engines that is installed and can run the program."""
    reasons = []
    for name in candidates:
        if (engine := ENGINES.get(name)) is None:
            raise InputError(f"Unknown engine {name!r}. The engines are: {', '.join(ENGINES)}.")
        reason = engine.refusal(job) if engine.available() else f"it is not installed; it needs {engine.needs}"
        if reason is None:
            return name
        reasons.append(f"  {name}: {reason}")
    raise InputError(
        "\n".join([f"{'No engine can' if reasons[1:] else 'That engine cannot'} run this program.", *reasons])
    )


def _on_host(run_delegate: RunDelegate | None = None) -> Callable[[Job], Machine]:
    return lambda job: Executor(job.program, partial(evaluate, run_delegate=run_delegate))


def _for_each_delegate(
    refusal: Callable[[Delegate], str | None], may_have_none: bool = False
) -> Callable[[Job], str | None]:
    def first(job: Job) -> str | None:
        if not (delegates := job.program.delegates()) and not may_have_none:
            return "the program has no delegate for it"
        return next(filter(None, map(refusal, delegates)), None)

    return first


def _lacks_graph(delegate: Delegate) -> str | None:
    return (
        None
        if delegate.graph
        else f"it runs TOSA, which a file does not keep for {delegate.backend}; give the model with --model_name"
    )


ENGINES = {
    "qemu": Engine(qemu.refusal, qemu.Board, qemu.available, "qemu-system-arm and arm-none-eabi-g++"),
    "simulator": Engine(_for_each_delegate(simulator.refusal), _on_host(simulator.run_delegate)),
    "vulkan": Engine(
        _for_each_delegate(lambda each: None if each.backend == "VgfBackend" else f"it does not run {each.backend}"),
        _on_host(vulkan.run_delegate),
        vulkan.available,
        "arm-aot[vgf] and a Vulkan driver such as lavapipe",
    ),
    "builtin": Engine(_for_each_delegate(_lacks_graph, may_have_none=True), _on_host()),
    "reference": Engine(
        _for_each_delegate(_lacks_graph, may_have_none=True),
        _on_host(reference.run_delegate),
        reference.available,
        "tosa-tools' reference model",
    ),
}
