"""Hands a partition's TOSA graph to the backend of the target."""

import json
from pathlib import Path

from arm.base.errors import InputError
from arm.base.options import Options
from arm.base.target import Family
from arm.compiler.backends import vgf
from arm.compiler.backends.ethos_u import backend as ethos_u
from arm.formats.tosa_file import serialize_with_nodes
from arm.ir.graph import Graph, Node
from arm.ir.program import Delegate


def compile_partition(graph: Graph, options: Options, name: str, ram_limit: int | None = None) -> Delegate:
    """Raises `Unsupported` if the backend refuses. An Ethos-U trades cycles for scratch to reach `ram_limit`."""
    folder, target = options.intermediates, options.target
    if options.debug_mode and not folder:
        raise InputError("--enable_debug_mode needs a folder for its files. Give --intermediates DIR.")
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    if target.is_ethos_u:
        graph = ethos_u.prepared(graph, target)
    elif target.family is Family.VGF:
        graph = vgf.with_distinct_outputs(graph)
    tosa, nodes = serialize_with_nodes(graph, options.debug_mode == "tosa")
    if target.is_ethos_u:
        database = folder / name if folder and options.debug_mode else None
        delegate = ethos_u.compile_tosa(graph, tosa, nodes, options, ram_limit, database)
    elif target.family is Family.VGF:
        delegate = vgf.compile_tosa(graph, tosa, options)
    elif target.family is Family.CORTEX_M:
        from arm.compiler.backends.cortex_m.backend import compile_partition as compile_for_core

        delegate = compile_for_core(graph, target)
    else:
        delegate = Delegate("TOSABackend", graph, tosa, {"tosa_spec": target.name.encode(), "output_format": b"tosa"})
    if folder:  # Only now, so that a refused partition leaves no file.
        _dump(folder / name, tosa, nodes, options)
    return delegate


def _dump(stem: Path, tosa: bytes, nodes: list[Node | None], options: Options) -> None:
    Path(f"{stem}.tosa").write_bytes(tosa)
    if options.debug_mode == "json":
        operators = [
            {"operator": index, "tosa": node.op.upper(), "origin": vars(node.origin)}
            for index, node in enumerate(nodes)
            if node
        ]
        Path(f"{stem}_debug.json").write_text(json.dumps({"version": 1, "operators": operators}, indent=1))
