"""Lowering to VGF through exir."""

from arm.compat.compile_spec import VgfCompileSpec
from arm.compat.partitioner import VgfPartitioner

__all__ = ["VgfCompileSpec", "VgfPartitioner"]
