"""Lowering to TOSA through exir."""

from arm.compat.compile_spec import TosaCompileSpec, TosaSpecification
from arm.compat.partitioner import TOSAPartitioner

__all__ = ["TOSAPartitioner", "TosaCompileSpec", "TosaSpecification"]
