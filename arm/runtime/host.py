"""Our delegates for the stock ExecuTorch runtime, on the host."""

from arm.engines.host_library import register_with_executorch

__all__ = ["register_with_executorch"]
