"""Checks the imports in arm/ against the tables of layers.bzl."""

import ast
import graphlib
from collections.abc import Iterator
from pathlib import Path
from posixpath import dirname

from tools import store
from tools.deps import Workspace, imports, module_name

TABLES = store.literals(Path(__file__).with_name("layers.bzl"))


def violations(workspace: Workspace) -> list[str]:
    files = {module_name(file): file for file in workspace.sources}
    texts = {file: (workspace.root / file).read_text() for file in workspace.sources if file.startswith("arm/")}
    names = {file: set(imports(text, dirname(file), everything=True)) for file, text in texts.items()}
    graph = {file: {found for name in names[file] if (found := _file_of(name, files))} - {file} for file in texts}
    folders: dict[str, set[str]] = {}
    for file, imported in graph.items():
        folders.setdefault(dirname(file), set()).update({dirname(other) for other in imported} - {dirname(file)})
    public = [file for file in texts if dirname(file) in TABLES["PUBLIC_PATHS"]]
    return [
        *_wrong_imports(graph, {file: target.label for target in workspace.targets() for file in target.files}),
        *(f"a cycle of modules: {cycle}" for cycle in _cycles(graph)),
        *(f"a cycle of folders: {cycle}" for cycle in _cycles(folders)),
        *_paths_to_torch(graph, names),
        *(f"{file}:{line} does more than re-export" for file in public for line in _code_lines(file, texts[file])),
    ]


def allowed(layer: str) -> set[str]:
    rows, words = list(TABLES["LAYERS"]), TABLES["LAYERS"][layer].split()
    named = rows[: rows.index(layer)] if "*" in words else words
    return {f"arm/{name}" for name in [layer, *named] if f"-{name}" not in words}


def _file_of(name: str, files: dict[str, str]) -> str | None:
    """`from a.b import c` names either the module a.b.c or something in a.b."""
    return files.get(name) or files.get(name.rpartition(".")[0])


def _is_development(file: str) -> bool:
    return file.startswith(tuple(f"{folder}/" for folder in TABLES["DEVELOPMENT"]))


def _wrong_imports(graph: dict[str, set[str]], labels: dict[str, str]) -> Iterator[str]:
    for file, imported in graph.items():
        if _is_development(file):
            continue
        is_public, layer = dirname(file) in TABLES["PUBLIC_PATHS"], dirname(file).removeprefix("arm/")
        if not is_public and layer not in TABLES["LAYERS"]:
            yield f"{file} is in a folder that tools/layers.bzl does not list"
            continue
        for other in sorted(imported):
            if _is_development(other):
                yield f"{file} imports {other}, which is not part of the product"
            elif is_public:
                continue
            elif dirname(other) in TABLES["PUBLIC_PATHS"]:
                yield f"{file} imports {other}, which is a public path"
            elif not {dirname(other), labels.get(other, "").removeprefix("//")} & allowed(layer):
                yield f"{file} imports {other}, which its layer may not"


def _cycles(graph: dict[str, set[str]]) -> Iterator[str]:
    """Each cycle is broken once it is found, so that the next one shows."""
    edges = {node: sorted(others) for node, others in sorted(graph.items())}
    while True:
        try:
            return graphlib.TopologicalSorter(edges).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            edges[cycle[0]].remove(cycle[1])
            yield " -> ".join(cycle)


def _paths_to_torch(graph: dict[str, set[str]], names: dict[str, set[str]]) -> Iterator[str]:
    roots = tuple(f"{folder}/" for folder in TABLES["WITHOUT_TORCH"])
    paths = [[file] for file in graph if file.startswith(roots)]
    seen = {file for (file,) in paths}
    for path in paths:  # It grows as the search goes on.
        if {"torch", "torchao", "executorch"} & {name.partition(".")[0] for name in names[path[-1]]}:
            yield f"{' -> '.join(path)} imports torch"
        # An import runs the __init__.py of each package on the way. That of arm/ loads nothing until it is asked.
        packages = {f"{folder}/__init__.py" for folder in Path(path[-1]).parents[:-2]}
        following = sorted(((graph[path[-1]] | packages) & graph.keys()) - seen)
        seen.update(following)
        paths += [[*path, file] for file in following]


def _code_lines(file: str, text: str) -> Iterator[int]:
    is_lazy = file == "arm/__init__.py"
    for statement in ast.parse(text).body:
        match statement:
            case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()) | ast.Assign([ast.Name("__all__")]):
                pass
            case ast.If(test, [ast.Expr(ast.Call(ast.Name(), []))], []) if "__main__" in ast.unparse(test):
                pass
            case ast.Assign([ast.Name("_EXPORTS")]) | ast.FunctionDef("__getattr__") if is_lazy:
                pass
            case _:
                yield statement.lineno
