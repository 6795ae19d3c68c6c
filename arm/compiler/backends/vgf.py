"""The VGF backend: a TOSA graph to a Vulkan graph file, by Arm's model converter."""

import subprocess
import tempfile
from pathlib import Path

from arm.base.errors import InputError, Unsupported
from arm.base.installed import needing
from arm.compiler.backends.backend import Backend
from arm.formats.tosa_file import serialize
from arm.ir.builder import Builder
from arm.ir.graph import Graph, Value
from arm.ir.passes import PassRunner, rebuild
from arm.ir.program import Delegate

_FOLDABLE = ("clamp", "concat", "identity", "pad", "reshape", "reverse", "slice", "tile", "transpose")


def _with_distinct_outputs(graph: Graph, b: Builder) -> Graph:
    """The converter folds plain copies, and the emulation layer then writes only the last of two equal outputs."""
    roots: dict[Value, Value] = {}
    for node in graph.nodes:
        if node.op in _FOLDABLE and node.inputs[0].numel == node.output.numel:
            roots[node.output] = roots.get(node.inputs[0], node.inputs[0])
    copy, seen = rebuild(graph, b, None), set()
    for at, value in enumerate(graph.outputs):
        if (root := roots.get(value, value)) in seen:
            twice = b.tile(b.emit("reshape", copy.outputs[at], shape=(value.numel,)), (2,))
            copy.outputs[at] = b.emit("reshape", b.slice(twice, 0, value.numel, 2 * value.numel), shape=value.shape)
        seen.add(root)
    return b.graph(copy.inputs, copy.outputs)


class VgfBackend(Backend):
    """The payload is the .vgf file."""

    def compile(self, graph: Graph, runner: PassRunner, room: int | None = None) -> Delegate:
        graph = runner.run("distinct_outputs", _with_distinct_outputs, graph, Builder(self.target, simplify=False))
        flags = [word for flag in self.options.extra_flags for word in flag.split()]
        specs = {"tosa_spec": b"TOSA-1.0+INT+FP+int16+int4", "output_format": b"vgf"}
        specs |= {"compile_flags": " ".join(flags).encode()} if flags else {}
        tosa = serialize(graph, self.options.debug_mode == "tosa")
        return Delegate("VgfBackend", graph, _convert(tosa, flags), specs)


def _convert(tosa: bytes, flags: list[str]) -> bytes:
    with needing("The target vgf", "arm-aot[vgf]"):
        import model_converter  # optional

    converter = Path(model_converter.__file__).parent / "binaries/bin/model-converter"
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "graph.tosa"), Path(folder, "graph.vgf")
        source.write_bytes(tosa)
        done = subprocess.run([converter, *flags, "-i", source, "-o", result], capture_output=True, check=False)
        log = (done.stdout + done.stderr).decode(errors="replace").replace(f"{folder}/", "")
        if done.returncode or not result.exists():
            lines = [line for line in log.splitlines() if not line.startswith(("WARNING: Different", "INFO:"))]
            if "Unknown argument" in log or done.returncode == 127:  # It did not get as far as the graph.
                raise InputError(f"The model converter does not run with the flags {flags}: {_first_cause(lines)}")
            raise Unsupported(f"the model converter refuses it: {_first_cause(lines) or f'status {done.returncode}'}")
        return result.read_bytes()


def _first_cause(lines: list[str]) -> str:
    causes = [line for line in lines if "error" in line.lower().split("[")[0] or line.startswith("Unknown")]
    return next(iter(causes or lines), "")[:500]
