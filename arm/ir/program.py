"""A whole model as the runtime sees it: named methods over shared state, and the delegates in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from arm.ir.graph import Attributes, Graph, Node, Origin, Quant, Value

NOT_DELEGATED = "delegation is off"  # The reason of each call then.
CONVERTS_UNITS = "it converts units at a delegate's edge"  # Such a call is no operator of the model.


@dataclass(frozen=True)
class LayerCost:
    """A backend's estimate for one of the operations that it emits."""

    origin: Origin
    op: str
    cycles: int
    ram_bytes: int = 0  # In use while it runs.


@dataclass(frozen=True)
class Placement:
    """Where an operator of the model runs, and in which types."""

    method: str
    backend: str  # A target's, or "cpu".
    precision: str
    has_weights: bool = False


@dataclass(eq=False)
class Delegate:
    backend: str  # The id that the runtime knows it by.
    graph: Graph | None  # Its TOSA graph. None if it was read from a file whose payload does not hold one.
    payload: bytes
    compile_specs: dict[str, bytes] = field(default_factory=dict)
    scratch_bytes: int = 0
    fast_scratch_bytes: int = 0
    cycles: int | None = None  # In a loop, these and its layers' are of all trips.
    layers: list[LayerCost] = field(default_factory=list)
    may_overwrite: Callable[[int, int], bool] = lambda output, input: False  # Whether the two may be one buffer.
    debug_database: str = ""

    @property
    def ram_bytes(self) -> int:
        return self.scratch_bytes + self.fast_scratch_bytes

    def __str__(self) -> str:
        return f"{self.backend}, {len(self.payload):,} bytes {self.graph or ''}"


class DelegateCall(Attributes):
    delegate: Delegate


@dataclass(frozen=True, eq=False)
class State:
    """A tensor that keeps its value from call to call. All methods have it in one type and one scale."""

    name: str
    initial: Tensor  # Also gives the type.
    quant: Quant | None = None
    limit: int | None = None  # Of an int32 that counts the tokens in a cache. A call that takes it further fails.


@dataclass(frozen=True, eq=False)
class Method:
    """To the passes, a state is one more input of the graph, and its next value one more output."""

    graph: Graph
    states: tuple[str, ...] = ()
    output_dim_orders: tuple[tuple[int, ...] | None, ...] = ()  # As traced, for lowering to keep.
    probabilities: tuple[int, ...] = ()  # The outputs that lowering found to be such, for the check.

    @property
    def inputs(self) -> list[Value]:
        """Those that the caller gives."""
        return self.graph.inputs[: len(self.graph.inputs) - len(self.states)]

    @property
    def outputs(self) -> list[Value]:
        return self.graph.outputs[: len(self.graph.outputs) - len(self.states)]

    @property
    def loads(self) -> dict[str, Value]:
        return dict(zip(self.states, self.graph.inputs[len(self.inputs) :]))

    @property
    def stores(self) -> dict[str, Value]:
        return dict(zip(self.states, self.graph.outputs[len(self.outputs) :]))

    @property
    def only_reads_state(self) -> bool:
        return bool(self.states) and self.loads == self.stores

    @property
    def borrowed_states(self) -> int:
        """How many it reads but leaves to other methods to write."""
        read = {*self.graph.users(), *self.outputs}
        return sum(load is store and load in read for load, store in zip(self.loads.values(), self.stores.values()))


@dataclass(frozen=True, eq=False)
class Program:
    methods: dict[str, Method]  # The first is the default.
    states: dict[str, State] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: Graph) -> Program:
        return cls({"forward": Method(graph)})

    @property
    def default(self) -> Method:
        return next(iter(self.methods.values()))

    @property
    def context(self) -> int | None:
        """How many tokens its cache holds, if it has one."""
        return next((state.limit for state in self.states.values() if state.limit), None)

    def mapped(self, rewrite: Callable[[Graph], Graph]) -> Program:
        return replace(self, methods={name: replace(m, graph=rewrite(m.graph)) for name, m in self.methods.items()})

    def union(self) -> Graph:
        """All methods side by side, for an analysis."""
        graphs = [method.graph for method in self.methods.values()]
        inputs, outputs = [x for g in graphs for x in g.inputs], [y for g in graphs for y in g.outputs]
        return Graph(inputs, [node for graph in graphs for node in graph.nodes], outputs)

    def delegates(self) -> list[Delegate]:
        return [node.attrs.delegate for node in self.union().walk() if node.op == "delegate"]

    def values_of(self, state: str) -> Iterator[Value]:
        """The state before and after each method that has it."""
        return (side[state] for m in self.methods.values() if state in m.states for side in (m.loads, m.stores))

    def states_apart_from(self, is_avoided: Callable[[Node], bool]) -> list[str]:
        """The states that no such node reads or writes."""
        touched = {value for node in self.union().nodes if is_avoided(node) for value in (*node.inputs, *node.outputs)}
        return [name for name in self.states if touched.isdisjoint(self.values_of(name))]

    def __str__(self) -> str:
        states = [f"state {name}: {Value.constant(state.initial, state.quant)}" for name, state in self.states.items()]
        heads = (f"method {name}" + f" with {list(m.states)}" * bool(m.states) for name, m in self.methods.items())
        return "\n".join(states + [f"{head} = {method.graph}" for head, method in zip(heads, self.methods.values())])
