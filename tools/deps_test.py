import os
from pathlib import Path

import pytest

from tools.deps import Workspace, imports


def mended(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    workspace = Workspace(root)
    workspace.mend()
    return workspace


def library(name, file, *deps):
    return f'py_library(\n    name = "{name}",\n    srcs = ["{file}"],\n    deps = {list(deps)},\n)\n'


def test_each_target_names_exactly_what_it_imports():
    workspace = Workspace(Path(__file__).resolve().parent.parent)  # The checkout, not the runfiles.
    workspace.mend()
    assert "arm/aot_compiler.py" in workspace.sources
    assert not workspace.errors + workspace.faults, "Run tools/deps.py"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f():\n    import torch", ["torch"]),
        ("def f():\n    import torch  # optional", []),
        ("if TYPE_CHECKING:\n    import torch\nelse:\n    import numpy", ["numpy"]),
        ("from . import b\nfrom ..c import d", ["arm.a.b", "arm.c.d"]),
        ("importlib.import_module('numpy')", ["numpy"]),
        ("NAMES = ['arm.api.compile']", []),
        ("NAMES = ['arm.api.compile']\ndef __getattr__(name): ...", ["arm.api.compile"]),
    ],
)
def test_what_counts_as_an_import(source, expected):
    assert sorted(imports(source, "arm/a")) == expected


def test_missing_and_unused_deps_are_named_and_mended(tmp_path):
    files = {"p/a.py": "from p.b import f\nimport os", "p/b.py": "import executorch.devtools.etrecord"}
    build = library("a", "a.py", "//third_party:numpy") + library("b", "b.py") + library("gone", "gone.py")
    workspace = mended(tmp_path, files | {"p/BUILD.bazel": build, "p/a_test.py": "import pytest, p.a"})
    assert workspace.faults == [
        "//p:gone names what does not exist: p/gone.py",
        "p/a_test.py is in no target",
        "//p:a lacks //p:b",
        "//p:a does not use //third_party:numpy",
        "//p:b lacks //third_party:executorch_devtools",
        "//p:a_test lacks //p:a",
    ]
    again = mended(tmp_path, {os.path.join(p, "BUILD.bazel"): text for p, text in workspace.builds.items()})
    assert again.faults == again.errors == [] and again.builds == workspace.builds


def test_cycles_and_unknown_modules_are_errors(tmp_path):
    files = {"p/a.py": "import q.b\nimport scipy", "p/c.py": "", "q/b.py": "import p.c"}
    unknown, cycle = mended(tmp_path, files).errors
    assert "p/a.py imports scipy" in unknown and "//p:p" in cycle and "//q:q" in cycle
    workspace = Workspace(tmp_path)
    workspace.split(["p/c.py"])
    workspace.mend()
    assert workspace.errors == [unknown]
