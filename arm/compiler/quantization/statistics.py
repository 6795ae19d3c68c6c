"""What each linear layer reads, and how much noise in what it gives would change the model's choices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from arm.compiler.quantization.sensitivity import differentiable
from arm.ir.graph import Node, Value
from arm.ir.interpreter import Calls, Step, interleaved, run
from arm.ir.passes import Progress
from arm.ir.program import Program

_MAX_INPUTS = 4096  # The moments grow with its square.
_PROBED_RUNS = 8
_Run = list[tuple[str, Sequence[Tensor]]]


@dataclass(eq=False)
class Input:
    """Of the layers that read one value."""

    products: Tensor  # The sum of each pair of channels' products.
    rows: int = 0
    layers: list["Layer"] = field(default_factory=list)

    @property
    def moments(self) -> Tensor:
        return self.products / max(self.rows, 1)


@dataclass(eq=False)
class Layer:
    nodes: list[Node]
    input: Input
    slopes: Tensor  # For each output channel: noise of variance v there adds v / 2 times this to the divergence.

    @property
    def weights(self) -> Tensor:
        data = self.nodes[0].inputs[1].data
        assert data is not None
        return data.flatten(1)


def measure(program: Program, shared: Sequence[list[Node]], samples: Calls, progress: Progress) -> list[Layer]:
    """One pass forwards over the samples, and one backwards over some. The first outputs must be logits."""
    inputs, layers = dict[Value, Input](), list[Layer]()
    for nodes in shared:
        outputs, *_, depth = nodes[0].inputs[1].shape
        known = {inputs[node.inputs[0]] for node in nodes if node.inputs[0] in inputs}
        if depth <= _MAX_INPUTS and len(known) < 2:
            read = known.pop() if known else Input(torch.zeros(depth, depth))
            inputs.update((node.inputs[0], read) for node in nodes)
            layers.append(Layer(nodes, read, torch.zeros(outputs)))
            read.layers.append(layers[-1])
    runs, choices = list(_runs(program, samples)), 0
    results = {node.output: layer for layer in layers for node in layer.nodes}
    generator = torch.Generator().manual_seed(0)
    for done, calls in enumerate(runs):
        progress("measuring the layers", done, len(runs))
        is_probed = not done % -(-len(runs) // _PROBED_RUNS)
        with torch.set_grad_enabled(is_probed):
            logits, probes = _follow(program, calls, inputs, results if is_probed else {})
            if probes and logits:
                # With choices drawn from the model itself, squared slopes are the Fisher information.
                drawn = [torch.multinomial(y.detach().softmax(-1), 1, generator=generator) for y in logits]
                total = torch.cat([y.log_softmax(-1).gather(1, at) for y, at in zip(logits, drawn)])
                slopes = torch.autograd.grad(total.sum(), [probe for _, probe in probes], allow_unused=True)
                choices += len(total)
                for (layer, _), slope in zip(probes, slopes):
                    layer.slopes += 0 if slope is None else slope.square().flatten(0, -2).sum(0).nan_to_num(0.0)
    for layer in layers:
        layer.slopes /= max(choices, 1)
    return layers


def _runs(program: Program, samples: Calls) -> Iterator[_Run]:
    calls: _Run = []
    for method, sample in interleaved(samples, program):
        if calls and ((isinstance(sample, Step) and sample.restarts) or not program.states):
            yield calls
            calls = []
        calls.append((method, sample))
    yield calls


def _follow(
    program: Program, calls: _Run, inputs: dict[Value, Input], results: dict[Value, Layer]
) -> tuple[list[Tensor], list[tuple[Layer, Tensor]]]:
    """The state links the calls, so that a key's slope includes what it does to later tokens."""
    states, logits, probes = {name: each.initial.clone() for name, each in program.states.items()}, [], []

    def visit(value: Value, tensor: Tensor) -> Tensor:
        if read := inputs.get(value):
            rows = tensor.detach().flatten(0, -2)
            read.products.addmm_(rows.T, rows)
            read.rows += len(rows)
        if value in results:
            probes.append((results[value], torch.zeros_like(tensor, requires_grad=True)))
            return tensor + probes[-1][1]
        return tensor

    for name, sample in calls:
        method = program.methods[name]
        outputs = run(differentiable(method.graph), [*sample, *map(states.__getitem__, method.states)], visit)
        states.update(zip(method.states, outputs[len(method.outputs) :]))
        logits += [y.flatten(0, -2) for y in outputs[: len(method.outputs)][:1]]
    return logits, probes
