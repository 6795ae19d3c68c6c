#!/usr/bin/env python3
"""Fixes the BUILD files: gives each Python file a target, and each target exactly the `deps` that it imports.

An import counts wherever it stands, unless its line ends in `# optional` or only type checkers see it. A module's
name counts as an import in `import_module("...")`, and anywhere in a file that loads its exports by `__getattr__`.
"""

import argparse
import ast
import graphlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools import store

PROGRAMS = ("py_binary", "py_program_test")
RULES = (*PROGRAMS, "py_library", "py_test")
MACROS = "//tools:macros.bzl"
# Python files that are input to a program, or that belong to another workspace.
NOT_SOURCES = re.compile(r"(^|/)testdata/|^tests/(models|consumer|faults)/|^tools/pytest_main\.py$")
GENERATED = re.compile(r"\..*|__pycache__|bazel-.*|build|dist|.*\.egg-info")


@dataclass
class Target:
    package: str
    call: ast.Call

    def attribute(self, name: str) -> ast.keyword | None:
        return next((keyword for keyword in self.call.keywords if keyword.arg == name), None)

    def strings(self, name: str) -> list[str]:
        keyword = self.attribute(name)
        nodes = ast.walk(keyword) if keyword else ()
        return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]

    @property
    def rule(self) -> str:
        return ast.unparse(self.call.func)

    @property
    def label(self) -> str:
        return f"//{self.package}:{self.strings('name')[0]}"

    @property
    def files(self) -> list[str]:
        return [os.path.join(self.package, file) for file in self.strings("srcs") if ":" not in file]

    def labels(self, name: str) -> set[str]:
        absolute = (f"//{self.package}{label}" if label[0] == ":" else label for label in self.strings(name))
        return {label if ":" in label else f"{label}:{label.rpartition('/')[2]}" for label in absolute}

    def shorten(self, label: str) -> str:
        package, _, name = label.rpartition(":")
        return f":{name}" if package == f"//{self.package}" else package if package.endswith(f"/{name}") else label


def module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imports(source: str, package: str, everything: bool = False) -> Iterator[str]:
    """Dotted names, each of which starts with a module that the source needs, or with `everything` that it names."""
    tree, lines = ast.parse(source), source.splitlines()
    lazy_exports = any(isinstance(node, ast.FunctionDef) and node.name == "__getattr__" for node in tree.body)
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        is_optional = isinstance(node, ast.stmt | ast.expr) and re.search(r"# optional\b", lines[node.lineno - 1])
        if is_optional and not everything:
            continue
        match node:
            case ast.If(test=test) if ast.unparse(test).endswith("TYPE_CHECKING") and not everything:
                pending += node.orelse
                continue
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                parts = package.split("/")
                base = parts[: len(parts) + 1 - node.level] if node.level else []
                yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
            case ast.Call(args=[ast.Constant(str(name))]) if ast.unparse(node.func).endswith("import_module"):
                yield name
            case ast.Constant(str(name)) if lazy_exports and re.fullmatch(r"arm(\.\w+)+", name):
                yield name
        pending += ast.iter_child_nodes(node)


class Workspace:
    """The BUILD files of a checkout, fixed in memory."""

    def __init__(self, root: Path, folders: tuple[str, ...] = ()) -> None:
        self.root, self.folders = root, folders
        self.sources: list[str] = []
        self.builds: dict[str, str] = {}
        self.faults: list[str] = []  # Fixed in `builds`.
        self.errors: list[str] = []  # These need a person.
        for folder, children, files in os.walk(root):
            children[:] = sorted(name for name in children if not GENERATED.fullmatch(name))
            package = os.path.relpath(folder, root).removeprefix(".")
            if "BUILD.bazel" in files and not NOT_SOURCES.search(package + "/"):
                self.builds[package] = Path(folder, "BUILD.bazel").read_text()
            paths = (os.path.join(package, name) for name in sorted(files) if name.endswith(".py"))
            self.sources += [path for path in paths if not NOT_SOURCES.search(path)]
        self.original = dict(self.builds)

    def fix(self) -> None:
        self._drop_missing_files()
        self._adopt_new_files()
        self._fix_deps()
        for package in filter(self._selected, self.builds):
            self._fix_load(package)
        try:
            graphlib.TopologicalSorter({target.label: target.labels("deps") for target in self.targets()}).prepare()
        except graphlib.CycleError as error:
            self.errors.append(
                f"a cycle, so use --split on one of these targets: {' -> '.join(reversed(error.args[1]))}"
            )

    def split(self, files: list[str]) -> None:
        """Moves files of one folder to a new library, which is named after the first."""
        package, names = os.path.dirname(files[0]), [os.path.basename(file) for file in files]
        for target in self.targets(package):
            if target.rule == "py_library" and set(files) & set(target.files):
                self._set(target, "srcs", [name for name in target.strings("srcs") if name not in names])
        self._add(package, "py_library", names[0].removesuffix(".py"), names)

    def targets(self, package: str | None = None) -> list[Target]:
        return [
            Target(name, statement.value)
            for name in (self.builds if package is None else [package])
            for statement in ast.parse(self.builds.get(name, "")).body
            if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
            if ast.unparse(statement.value.func) in RULES
        ]

    def _selected(self, package: str) -> bool:
        return not self.folders or package in self.folders

    def _drop_missing_files(self) -> None:
        for target in self.targets():
            missing = [file for file in target.files if not (self.root / file).exists()]
            if missing and self._selected(target.package):
                self.faults.append(f"{target.label} names what does not exist: {', '.join(missing)}")
                kept = [name for name in target.strings("srcs") if os.path.join(target.package, name) not in missing]
                self._set(target, "srcs", kept) if kept else self._set(target, None, [])

    def _adopt_new_files(self) -> None:
        owned = {file for target in self.targets() for file in target.files}
        for file in self.sources:
            package, name = os.path.split(file)
            if file in owned or not self._selected(package):
                continue
            self.faults.append(f"{file} is in no target")
            rule, owner = ("py_test", name[:-3]) if name.endswith("_test.py") else ("py_library", Path(package).name)
            if package == "arm" or name == "testing.py":  # Both ends of the import graph are in arm/.
                owner = name[:-3]
            if library := next((t for t in self.targets(package) if t.strings("name") == [owner]), None):
                self._set(library, "srcs", [*library.strings("srcs"), name])
            else:
                self._add(package, rule, owner, [name])

    def _add(self, package: str, rule: str, name: str, files: list[str]) -> None:
        self.builds[package] = self.builds.get(package, "") + f'\n{rule}(\n    name = "{name}",\n)\n'
        self._set(self.targets(package)[-1], "srcs", files)

    def _fix_deps(self) -> None:
        targets = self.targets()
        owners = {
            module: f"//third_party:{name}"
            for package, entry in store.manifest()["WHEELS"].items()
            for name, part in {package: entry, **entry.get("parts", {})}.items()
            for module in part.get("modules", [])
        }
        for target in sorted(targets, key=lambda target: target.rule == "py_library"):  # A library wins.
            for file in target.files:
                owners[module_name(file)] = target.label
        for target in targets:
            if not self._selected(target.package):
                continue
            needed = {self._owner(name, file, owners) for file in target.files for name in self._imports(file)}
            needed -= {"", target.label, *(["//third_party:pytest"] if target.rule == "py_test" else [])}
            if target.rule in PROGRAMS:  # One whose source is also in a library needs only that library.
                needed = {t.label for t in targets if t.rule == "py_library" and target.files[0] in t.files} or needed
            declared = target.labels("deps")
            self.faults += [f"{target.label} lacks {label}" for label in sorted(needed - declared)]
            self.faults += [f"{target.label} does not use {label}" for label in sorted(declared - needed)]
            if needed != declared:
                self._set(target, "deps", [target.shorten(label) for label in needed])

    def _imports(self, file: str) -> list[str]:
        try:
            return list(imports((self.root / file).read_text(), os.path.dirname(file)))
        except SyntaxError as error:
            self.errors.append(f"{file}:{error.lineno}: {error.msg}")
            return []

    def _owner(self, name: str, file: str, owners: dict[str, str]) -> str:
        parts = name.split(".")
        # `from a.b import c` needs a.b.c or a.b. In other packages, it is enough to know the start.
        shortest = len(parts) - 1 if (self.root / parts[0]).is_dir() else 1
        for length in range(len(parts), max(shortest, 1) - 1, -1):
            if label := owners.get(".".join(parts[:length])):
                return label
        if parts[0] not in sys.stdlib_module_names:
            self.errors.append(f"{file} imports {name}, which no target or entry of packages.bzl provides")
        return ""

    def _set(self, target: Target, attribute: str | None, values: list[str]) -> None:
        """Rewrites a list as buildifier would, or with no attribute deletes the target."""
        target = next(t for t in self.targets(target.package) if t.label == target.label)  # Lines have moved.
        node = target.attribute(attribute) if attribute else target.call
        assert target.call.end_lineno
        start, end = (node.lineno - 1, node.end_lineno) if node else (target.call.end_lineno - 1,) * 2
        if attribute and target.call.lineno == target.call.end_lineno:
            self.errors.append(f"{target.label} is on one line: run buildifier")
            return
        quoted = [f'"{value}"' for value in sorted(values, key=lambda v: (v[0] == "/", re.split("[.:]", v)))]
        items = quoted[0] if len(quoted) == 1 else "".join(f"\n        {item}," for item in quoted) + "\n    "
        lines = self.builds[target.package].splitlines(keepends=True)
        lines[start:end] = [f"    {attribute} = [{items}],\n"] if values else []
        self.builds[target.package] = re.sub(r"\n{3,}", "\n\n", "".join(lines)).rstrip("\n") + "\n"

    def _fix_load(self, package: str) -> None:
        text = self.builds[package]
        old = re.search(rf'^load\(\s*"{MACROS}",([^)]*)\)\n', text, re.MULTILINE)
        names = {*re.findall(r'"(\w+)"', old[1] if old else ""), *RULES}
        used = ", ".join(f'"{name}"' for name in sorted(names) if re.search(rf"\b{name}\(", text))
        new = f'load("{MACROS}", {used})\n' if used else ""
        if not old or set(re.findall(r'"(\w+)"', used)) != set(re.findall(r'"(\w+)"', old[1])):
            self.builds[package] = text.replace(old[0], new) if old else new + text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="fix only these folders' BUILD files")
    parser.add_argument("--split", nargs="+", type=Path, default=[], help="first move these files to a new library")
    arguments, root = parser.parse_args(), Path(__file__).resolve().parent.parent
    workspace = Workspace(root, tuple(str(folder.resolve().relative_to(root)) for folder in arguments.folders))
    if arguments.split:
        workspace.split([str(file.resolve().relative_to(root)) for file in arguments.split])
    workspace.fix()
    for package, text in workspace.builds.items():
        if text != workspace.original.get(package):
            (root / package / "BUILD.bazel").write_text(text)
            print("fixed", os.path.join(package, "BUILD.bazel"))
    for error in dict.fromkeys(workspace.errors):
        print("error:", error, file=sys.stderr)
    return bool(workspace.errors)


if __name__ == "__main__":
    sys.exit(main())
