"""What passes are written with, and the one runner that names, verifies and dumps them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import TypeVar

from arm.base.errors import Unsupported, blaming
from arm.base.target import Target
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Node, Origin, Value
from arm.ir.program import Program
from arm.ir.verifier import verify

Pass = Callable[[Graph, Builder], Graph]
Rewrite = Callable[..., Value | list[Value] | None]
Progress = Callable[..., None]  # Is told of each long stage: its name and, if it counts, how much of what is done.
IR = TypeVar("IR", Graph, Program)


def silent(*_: object) -> None:
    """The Progress that tells nobody."""


class Refused(Unsupported):
    """A stage cannot take these operators. They go to the CPU, and the rest is lowered again around them."""

    def __init__(self, reasons: dict[Origin, str]) -> None:
        super().__init__(next(iter(reasons.values())))
        self.reasons = reasons


@dataclass
class PassRunner:
    progress: Progress = silent
    prints: bool = False
    dumps: list[tuple[str, str]] = field(default_factory=list)  # If it prints: each pass's name and the IR after it.
    prefix: str = ""

    def run(self, name: str, step: Callable[..., IR], *arguments: object) -> IR:
        """An unforeseen exception or invalid IR is an InternalError that names the pass."""
        with blaming(f"the pass {name}"):
            ir = step(*arguments)
            if self.prints:
                self.dumps.append((self.prefix + name, f"{ir}\n"))
            verify(ir)
        return ir

    def run_all(self, passes: Iterable[Pass], program: Program, target: Target, quantized: bool) -> Program:
        """Each pass on each method, and on the bodies of its loops."""

        def apply(graph: Graph) -> Graph:
            for loop in (node for node in graph.nodes if node.op == "while_loop"):
                loop.attrs = type(loop.attrs)(*map(apply, loop.attrs.graphs()))
            return each(graph, Builder(target, quantized))

        for each in passes:
            program = self.run(getattr(each, "func", each).__name__, program.mapped, apply)
        return program


def rebuild(graph: Graph, b: Builder, rewrite: Rewrite | None, new: dict[Value, Value] | None = None) -> Graph:
    """The loop that most passes are. `rewrite(b, node, *inputs)` gets the inputs as the new graph has them, and
    gives its results, or None to keep the node. `new` is filled with the new value for each old one as the pass goes.
    """
    new = {} if new is None else new
    new |= {x: replace(x) for x in graph.inputs if x.node and x not in new}  # A part of a larger graph has such.
    for node in graph.nodes:
        b.origin = node.origin
        inputs = [new.get(value, value) for value in node.inputs]
        result = rewrite(b, node, *inputs) if rewrite else None
        results = [result] if isinstance(result, Value) else result or b.copy(node, inputs)
        for old, value in zip(node.outputs, results):
            assert value.shape == old.shape, f"{node.op} changed from {old.shape} to {value.shape}"
            new[old] = value
    return b.graph(*([new.get(value, value) for value in side] for side in (graph.inputs, graph.outputs)))


def rewrites(*ops: str) -> Callable[[Rewrite], Pass]:
    """Makes a pass of a rewrite that needs to see only one node of these operators at a time."""

    def as_pass(rewrite: Rewrite) -> Pass:
        @wraps(rewrite)
        def run(graph: Graph, b: Builder) -> Graph:
            return rebuild(graph, b, lambda b, node, *inputs: rewrite(b, node, *inputs) if node.op in ops else None)

        return run

    return as_pass


def sole_readers(graph: Graph) -> dict[Value, Node]:
    """The values that are read exactly once and are not outputs, each with its reader."""
    outputs = set(graph.outputs)
    return {value: nodes[0] for value, nodes in graph.users().items() if len(nodes) == 1 and value not in outputs}
