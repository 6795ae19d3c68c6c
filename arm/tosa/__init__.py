"""TOSA graphs: their rules, their files, and ways to run them. Also the names for lowering to TOSA through exir."""

import importlib
from typing import Any

# Loaded when first used, as they stand on the whole compiler. Under Bazel they need //arm/tosa:compile_spec.
_MODULES = {"TosaSpecification": "specification", "TosaCompileSpec": "compile_spec", "TOSAPartitioner": "partitioner"}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
