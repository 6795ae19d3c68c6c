"""The path by which scripts for ExecuTorch's Arm backend import this."""

from arm.compat.compile_spec import TosaSpecification

__all__ = ["TosaSpecification"]
