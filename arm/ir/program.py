"""A whole model as the runtime sees it, and what a backend makes of one partition."""

from dataclasses import dataclass, field

import torch

from arm.ir.graph import Graph, Origin


@dataclass(frozen=True)
class LayerCost:
    """A backend's estimate for one of the operations that it emits."""

    origin: Origin
    op: str
    cycles: int
    ram_bytes: int = 0  # In use while it runs.


@dataclass(eq=False)
class Delegate:
    backend: str  # The id that the runtime knows it by.
    graph: Graph | None  # Its TOSA graph. None if it was read from a file whose payload does not hold one.
    payload: bytes
    compile_specs: dict[str, bytes] = field(default_factory=dict)
    scratch_bytes: int = 0
    fast_scratch_bytes: int = 0
    cycles: int | None = None
    layers: list[LayerCost] = field(default_factory=list)


@dataclass(eq=False)
class Program:
    """A graph whose last `len(states)` inputs are buffers, and whose last outputs are their next values."""

    graph: Graph
    states: list[torch.Tensor] = field(default_factory=list)  # What each buffer holds before the first call.
    output_dim_orders: list[tuple[int, ...] | None] = field(default_factory=list)  # As traced, for lowering to keep.
