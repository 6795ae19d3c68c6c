"""The compiler's files in the folder of --intermediates: the IR after each pass, and each delegate's TOSA graph."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from arm.base.files import write_files
from arm.base.options import Options
from arm.formats.tosa_file import serialize_with_nodes
from arm.ir.passes import PassRunner, Progress, silent
from arm.ir.program import Delegate

_OURS = re.compile(r"[0-9]{2,}_\w+\.ir|delegate_[0-9]+(\.tosa|_debug\.json|_debug\.xml)")


@contextmanager
def dumping(options: Options, progress: Progress = silent) -> Iterator[tuple[PassRunner, list[Delegate]]]:
    """Gives the runner, and a list for the final delegates. A compile that fails leaves its passes so far."""
    runner, delegates = PassRunner(progress, prints=options.intermediates is not None), list[Delegate]()
    try:
        yield runner, delegates
    finally:
        if folder := options.intermediates:
            files = dict[str, bytes | str]((f"{at:02}_{name}.ir", ir) for at, (name, ir) in enumerate(runner.dumps, 1))
            for number, delegate in enumerate(delegates):
                files |= {f"delegate_{number}{end}": data for end, data in _files_of(delegate, options)}
            write_files({folder / name: data for name, data in files.items()})
            for path in folder.glob("*"):  # An earlier compile may have had more passes or more delegates.
                if _OURS.fullmatch(path.name) and path.name not in files:
                    path.unlink()


def _files_of(delegate: Delegate, options: Options) -> Iterator[tuple[str, bytes | str]]:
    assert delegate.graph
    tosa, nodes = serialize_with_nodes(delegate.graph, options.debug_mode == "tosa")
    yield ".tosa", tosa
    if delegate.debug_database:
        yield "_debug.xml", delegate.debug_database
    if options.debug_mode == "json":
        listed = [{"operator": at, "tosa": n.op.upper(), "origin": vars(n.origin)} for at, n in enumerate(nodes) if n]
        yield "_debug.json", json.dumps({"version": 1, "operators": listed}, indent=1)
