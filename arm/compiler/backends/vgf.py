"""The VGF backend: a TOSA graph to a Vulkan graph file, by Arm's model converter."""

import subprocess
import tempfile
from pathlib import Path

from arm.base.errors import InputError, Unsupported
from arm.base.installed import needing
from arm.base.options import Options
from arm.ir.graph import Graph, Node, Value
from arm.ir.program import Delegate

BACKEND = "VgfBackend"
_FOLDABLE = ("clamp", "concat", "identity", "pad", "reshape", "reverse", "slice", "tile", "transpose")


def with_distinct_outputs(graph: Graph) -> Graph:
    """The converter folds plain copies, and the emulation layer then writes only the last of two equal outputs."""
    roots: dict[Value, Value] = {}
    for node in graph.nodes:
        if node.op in _FOLDABLE and node.inputs[0].numel == node.output.numel:
            roots[node.output] = roots.get(node.inputs[0], node.inputs[0])
    nodes, outputs, seen = list(graph.nodes), [], set()
    for value in graph.outputs:
        root, size = roots.get(value, value), value.numel
        copy = [
            ("reshape", (size,), {}),
            ("tile", (2 * size,), {"multiples": (2,)}),
            ("slice", (size,), {"start": (size,)}),
            ("reshape", value.shape, {}),
        ]
        for op, shape, attrs in copy if root in seen else ():
            nodes.append(Node(op, (value,), (Value(shape, value.dtype, value.quant),), attrs))
            value = nodes[-1].output
        seen.add(root)
        outputs.append(value)
    return Graph(graph.inputs, nodes, outputs)


def compile_tosa(graph: Graph, tosa: bytes, options: Options) -> Delegate:
    """The payload is the .vgf file."""
    with needing("The target vgf", "arm-aot[vgf]"):
        import model_converter  # optional

    converter = Path(model_converter.__file__).parent / "binaries/bin/model-converter"
    flags = [word for flag in options.extra_flags for word in flag.split()]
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
        payload = result.read_bytes()
    specs = {"tosa_spec": b"TOSA-1.0+INT+FP+int16+int4", "output_format": b"vgf"}
    return Delegate(BACKEND, graph, payload, specs | ({"compile_flags": " ".join(flags).encode()} if flags else {}))


def _first_cause(lines: list[str]) -> str:
    causes = [line for line in lines if "error" in line.lower().split("[")[0] or line.startswith("Unknown")]
    return next(iter(causes or lines), "")[:500]
