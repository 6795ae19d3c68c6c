"""The path by which scripts for ExecuTorch's Arm backend import these."""

from arm.compat.quantization_config import *  # noqa: F403
