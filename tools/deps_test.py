import os
import re
from pathlib import Path

import pytest

from tools import layers
from tools.deps import Workspace, imports

CHECKOUT = Path(__file__).resolve().parent.parent  # Not the runfiles.


def fixed(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    workspace = Workspace(root)
    workspace.fix()
    return workspace


def library(name, file, *deps):
    return f'py_library(\n    name = "{name}",\n    srcs = ["{file}"],\n    deps = {list(deps)},\n)\n'


def test_each_target_names_exactly_what_it_imports():
    workspace = Workspace(CHECKOUT)
    workspace.fix()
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


def test_missing_and_unused_deps_are_named_and_fixed(tmp_path):
    files = {"p/a.py": "from p.b import f\nimport os", "p/b.py": "import executorch.devtools.etrecord"}
    build = library("a", "a.py", "//third_party:numpy") + library("b", "b.py") + library("gone", "gone.py")
    workspace = fixed(tmp_path, files | {"p/BUILD.bazel": build, "p/a_test.py": "import pytest, p.a"})
    assert workspace.faults == [
        "//p:gone names what does not exist: p/gone.py",
        "p/a_test.py is in no target",
        "//p:a lacks //p:b",
        "//p:a does not use //third_party:numpy",
        "//p:b lacks //third_party:executorch_devtools",
        "//p:a_test lacks //p:a",
    ]
    again = fixed(tmp_path, {os.path.join(p, "BUILD.bazel"): text for p, text in workspace.builds.items()})
    assert again.faults == again.errors == [] and again.builds == workspace.builds


def test_cycles_and_unknown_modules_are_errors(tmp_path):
    files = {"p/a.py": "import q.b\nimport scipy", "p/c.py": "", "q/b.py": "import p.c"}
    unknown, cycle = fixed(tmp_path, files).errors
    assert "p/a.py imports scipy" in unknown and "//p:p" in cycle and "//q:q" in cycle
    workspace = Workspace(tmp_path)
    workspace.split(["p/c.py"])
    workspace.fix()
    assert workspace.errors == [unknown]


def test_the_code_keeps_to_its_layers():
    found = layers.violations(Workspace(CHECKOUT))
    assert not found, "\n".join(found)


def test_only_the_backends_and_the_target_table_ask_which_target_they_have():
    asking = re.compile(r"\.family\b|target\.backend (==|!=|in|not in)|target\.name(\.| ==| !=| in)|in \S*target\.name")
    sources = (path for path in Workspace(CHECKOUT).sources if not path.startswith(("arm/test", "tests", "tools")))
    found = {path for path in sources if asking.search((CHECKOUT / path).read_text())}
    assert {path for path in found if not path.startswith("arm/compiler/backends/")} == {"arm/base/target.py"}


def test_each_layer_exists_and_names_only_those_above_it():
    above = set()
    for layer in layers.TABLES["LAYERS"]:
        above.add(f"arm/{layer}")
        assert (CHECKOUT / "arm" / layer / "BUILD.bazel").exists()
        assert {name.partition(":")[0] for name in layers.allowed(layer)} <= above


GOOD_TREE = {
    "__init__.py": "_EXPORTS = {'arm.ethosu': ('E',)}\ndef __getattr__(name): ...",
    "api/a.py": "import torch, arm.compiler.a, arm.compiler.backends.ethos_u.a",
    "base/a.py": "",
    "base/b.py": "",
    "cli/a.py": "from arm.api import a",
    "compat/a.py": "from arm.api.a import E",
    "compiler/a.py": "import arm.compiler.backends.a",
    "compiler/backends/a.py": "",
    "compiler/backends/ethos_u/a.py": "from .. import a",
    "ethosu/__init__.py": "'Text.'\nfrom arm.compat.a import E\n__all__ = ['E']",
    "formats/BUILD.bazel": library("payloads", "payload.py"),
    "formats/__init__.py": "",
    "formats/a.py": "import torch",
    "formats/payload.py": "",
    "ir/a.py": "import torch, arm.base.a",
    "run.py": "from arm.cli.a import command\nif __name__ == '__main__':\n    command()",
    "runtime/needs.py": "from arm.formats.a import needs",
    "simulator/a.py": "import arm.formats.payload",
    "testing/a.py": "import arm.base.b",
    "tests/a_test.py": "import arm, arm.ethosu, arm.testing.a",
}


def violations(root, changes):
    files = {f"arm/{name}": text for name, text in (GOOD_TREE | changes).items()}
    return layers.violations(fixed(root, files))


def test_a_good_tree_has_no_violation(tmp_path):
    assert violations(tmp_path, {}) == []


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        ("report/a.py", "import arm.compiler.a", "imports arm/compiler/a.py, which its layer may not"),
        ("report/a.py", "def f():\n    from ..api import a  # optional", "arm/api/a.py, which its layer may not"),
        ("report/a.py", "if TYPE_CHECKING:\n    from arm.api.a import E", "arm/api/a.py, which its layer may not"),
        ("report/a.py", "importlib.import_module('arm.api.a')", "arm/api/a.py, which its layer may not"),
        ("cli/a.py", "import arm.compat.a", "which its layer may not"),
        ("compat/a.py", "import arm.cli.a", "which its layer may not"),
        ("compiler/backends/b.py", "import arm.compiler.backends.ethos_u.a", "which its layer may not"),
        ("simulator/a.py", "import arm.formats.a", "which its layer may not"),
        ("ir/more/a.py", "", "a folder that tools/layers.bzl does not list"),
        ("cli/a.py", "import arm", "arm/__init__.py, which is a public path"),
        ("cli/a.py", "from arm import E", "arm/__init__.py, which is a public path"),
        ("cli/a.py", "from arm.ethosu import E", "which is a public path"),
        ("cli/a.py", "from arm.runtime.needs import needs", "which is a public path"),
        ("cli/a.py", "import arm.testing.a", "which is not part of the product"),
        ("run.py", "from arm.tests import a_test", "which is not part of the product"),
        ("base/a.py", "def f():\n    import torch.nn", "arm/base/a.py imports torch"),
        ("formats/payload.py", "from . import a", "a.py -> arm/formats/payload.py -> arm/formats/a.py imports torch"),
        ("formats/__init__.py", "import torch", "arm/formats/__init__.py imports torch"),
        ("ethosu/__init__.py", "class E: ...", "arm/ethosu/__init__.py:1 does more than re-export"),
        ("runtime/needs.py", "import os\nneeds = os.getcwd()", "arm/runtime/needs.py:2 does more than re-export"),
        ("run.py", "def __getattr__(name): ...", "does more than re-export"),
        ("run.py", "if __name__ == '__main__':\n    a()\n    b()", "does more than re-export"),
    ],
)
def test_a_violation_is_named(tmp_path, file, text, expected):
    assert expected in "\n".join(violations(tmp_path, {file: text}))


@pytest.mark.parametrize("back", ["def f():\n    import arm.base.a", "if TYPE_CHECKING:\n    from .a import A"])
def test_a_cycle_of_modules_in_one_folder(tmp_path, back):
    found = violations(tmp_path, {"base/a.py": "import arm.base.b", "base/b.py": back})
    assert found == ["a cycle of modules: arm/base/a.py -> arm/base/b.py -> arm/base/a.py"]


def test_a_cycle_of_a_folder_and_its_sub_folder(tmp_path):
    changes = {"testing/b.py": "import arm.testing.cases.a", "testing/cases/a.py": "import arm.testing.a"}
    (found,) = violations(tmp_path, changes)
    assert found.startswith("a cycle of folders: ") and "arm/testing -> arm/testing/cases" in found
