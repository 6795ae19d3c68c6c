"""The Ethos-U backend: a TOSA graph to a command stream, by Vela."""

import struct
from dataclasses import replace
from pathlib import Path

from arm.base.errors import Unsupported
from arm.base.options import Options
from arm.base.target import Target
from arm.base.vela_config import load_config
from arm.compiler.backends.ethos_u import vela
from arm.compiler.backends.ethos_u.tuning import tuned
from arm.compiler.backends.ethos_u.vela_hazards import without_hazards
from arm.formats.ethos_u_payload import Payload, Port, pack
from arm.formats.tosa_file import serialize_with_nodes
from arm.ir.graph import Graph, Node, Origin
from arm.ir.program import Delegate, LayerCost

BACKEND = "EthosUBackend"
_SCRATCH_REGION, _DIRECT_INPUT_REGION = 1, 3


def prepared(graph: Graph, target: Target) -> Graph:
    """The same computation, in the form that Vela compiles best and rightly."""
    return without_hazards(tuned(graph, target), target)


def estimate(graph: Graph, options: Options) -> Delegate:
    """Compiles without writing a file, to compare the cycles and RAM of two forms of a graph."""
    graph = prepared(graph, options.target)
    return compile_tosa(graph, *serialize_with_nodes(graph), options)


def compile_tosa(
    graph: Graph,
    tosa: bytes,
    nodes: list[Node | None],
    options: Options,
    ram_limit: int | None = None,
    database: Path | None = None,
) -> Delegate:
    """The fastest schedule whose scratch buffers fit in `ram_limit`, or else the smallest."""
    results = []
    for more_flags in _schedules(options, ram_limit):
        results.append((vela.compile_tosa(tosa, options, more_flags, database), more_flags))
        if ram_limit is None or _ram(results[-1][0]) <= ram_limit:
            break
    result, more_flags = min(results, key=lambda pair: (_ram(pair[0]), pair[0].cycles))
    if database and result is not results[-1][0]:
        vela.compile_tosa(tosa, options, more_flags, database)
    payload = _with_every_argument(result.payload, graph, options)
    flags = [*vela.flags(options), *more_flags, f"--config={'/'.join(_short_path(options.vela_config))}"]
    specs = {
        "tosa_spec": b"TOSA-1.0+INT+int16+int4" + (b"+u55" if options.target.is_u55_like else b"+cf"),
        "compile_flags": " ".join(flags).encode(),
        "output_format": b"vela",
        "target": options.target.name.encode(),
    }
    if result.fast_scratch_bytes:  # The payload has no place for it.
        specs["fast_scratch_bytes"] = struct.pack("<I", result.fast_scratch_bytes)
    origins = {index: node.origin for index, node in enumerate(nodes) if node}
    layers = [
        LayerCost(origins.get(operation.operator, Origin()), operation.kind, operation.cycles, operation.ram_bytes)
        for operation in result.operations
        if operation.cycles  # The others are fused into the one before.
    ]
    return Delegate(
        BACKEND, graph, pack(payload), specs, payload.scratch_bytes, result.fast_scratch_bytes, result.cycles, layers
    )


def _short_path(config: str) -> tuple[str, ...]:
    """A vendor's folders stay out of the program, so that it is the same on every machine."""
    return Path(config).parts[-2 if config == Options.vela_config else -1 :]


def _ram(result: vela.Result) -> int:
    return result.payload.scratch_bytes + result.fast_scratch_bytes


def _schedules(options: Options, ram_limit: int | None) -> list[list[str]]:
    if ram_limit is None:
        return [[]]
    cache = max(0, min(ram_limit, load_config(options).cache_bytes or ram_limit))
    return [[], [f"--arena-cache-size={cache}"], ["--optimise=Size"]]


def _with_every_argument(payload: Payload, graph: Graph, options: Options) -> Payload:
    """Vela drops an input that nothing reads, but the runtime copies each one in: give it room at the end."""
    live = graph.pruned()
    read = {*live.outputs, *(value for node in live.nodes for value in node.inputs)}
    for ports, values in ((payload.inputs, [v for v in graph.inputs if v in read]), (payload.outputs, graph.outputs)):
        if [port.nbytes for port in ports] != [value.nbytes for value in values]:
            raise Unsupported("Vela changes its inputs or outputs")
    region, end = _SCRATCH_REGION, payload.scratch_bytes
    if options.direct_drive:
        region, end = _DIRECT_INPUT_REGION, max((port.offset + port.nbytes for port in payload.inputs), default=0)
    inputs = list(payload.inputs)
    for index, value in enumerate(graph.inputs):
        if value not in read:
            inputs.insert(index, Port((1, 1, 1, 1, 1, value.numel), value.dtype.itemsize, end + -end % 16, region))
            end = inputs[index].offset + value.nbytes
    return replace(payload, inputs=tuple(inputs), scratch_bytes=payload.scratch_bytes if options.direct_drive else end)
