"""The compiler neither loads the TOSA reference model nor depends on whether it is there."""

import importlib.util
import subprocess
import sys

from arm import aot_compiler

MODULE = "tosa_reference_model"


def test_it_is_there_unless_no_reference_is_given():
    assert bool(importlib.util.find_spec(MODULE)) != bool(importlib.util.find_spec("tools.allow_skips"))


def test_the_import_is_lazy_and_changes_nothing(tmp_path):
    def compile_with(name, before, after):
        main = f"{aot_compiler.__name__}.main(['-m', 'digits', '-q', '-d', '-o', '{name}'])"
        script = f"import sys\n{before}\nimport {aot_compiler.__name__}\nassert {main} == 0\n{after}"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        return (tmp_path / name).read_bytes()

    present = compile_with("present.pte", "import arm.engines.reference", f"assert {MODULE!r} not in sys.modules")
    assert present == compile_with("absent.pte", f"sys.modules[{MODULE!r}] = None", "")
