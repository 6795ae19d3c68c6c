"""The path by which scripts for ExecuTorch's Arm backend import this."""

from arm.compat.partitioner import TOSAPartitioner

__all__ = ["TOSAPartitioner"]
