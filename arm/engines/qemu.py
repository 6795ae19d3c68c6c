"""Our firmware on QEMU, with the simulator as its NPU."""

import tempfile
from pathlib import Path

from arm.base.installed import find_program
from arm.base.target import Family
from arm.engines import embed, firmware
from arm.engines.job import Job, Run
from arm.engines.link import WHOLE_STEP, Runner
from arm.formats.needs import Needs, Step, needs
from arm.formats.tensors import from_bytes, to_bytes

_NPU_HOST = "cortex-m55"
_U85 = 2  # In the top four bits of the NPU's CONFIG register.


def available() -> bool:
    return all(map(find_program, (firmware.CROSS_COMPILER, firmware.QEMU)))


def refusal(job: Job) -> str | None:
    found = needs(job.pte)
    if found.npu_config >> 28 == _U85:
        return "the simulator that stands in for the NPU has no Ethos-U85"
    if not firmware.has_room(core := _core(job, found), len(job.pte), found.arena_bytes + found.fast_scratch_bytes):
        return f"the file and its arena do not fit in the memory of QEMU's board for {core}"
    return embed.refusal(job.pte)


def run(job: Job) -> Run:
    found, graph = needs(job.pte), job.program.graph
    core = _core(job, found)
    calls = [[to_bytes(tensor, value) for tensor, value in zip(call, graph.inputs)] for call in job.calls]
    with tempfile.TemporaryDirectory() as folder:
        elf = job.firmware or Path(folder, "firmware.elf")
        firmware.build(job.pte, core, elf)
        # Profiling adds instructions, so the total is of another inference.
        repeated = calls * 2 if len(calls) == 1 else calls
        method, steps = next(iter(found.steps.items()))
        with Runner(firmware.qemu_command(core, elf), found.npu_config) as runner:
            runs = [runner.run(method, call, profile=not index) for index, call in enumerate(repeated)]
    outputs = [list(map(from_bytes, run.outputs, graph.outputs)) for run in runs[: len(calls)]]
    return Run(outputs, runs[1].ticks if runs else None, job.firmware, _named(runs[0].layers, steps) if runs else [])


def _core(job: Job, found: Needs) -> str:
    return job.target.name if job.target and job.target.family is Family.CORTEX_M else found.core or _NPU_HOST


def _named(layers: list[tuple[int, int, int]], steps: list[Step]) -> list[tuple[str, int]]:
    return [
        (steps[step].name if layer == WHOLE_STEP else steps[step].layers[layer], ticks)
        for step, layer, ticks in layers
        if layer != WHOLE_STEP or not steps[step].layers  # After a delegate's last layer there is only its return.
    ]
