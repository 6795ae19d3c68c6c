"""An ahead-of-time compiler from PyTorch to Arm microcontrollers and NPUs."""

import importlib
from typing import Any

# Each is imported when first used: the commands check their flags before they pay for torch.
_EXPORTS = {
    "arm.api.compile": ("compile",),
    "arm.api.result": ("Result",),
    "arm.api.session": ("Session",),
    "arm.base.errors": ("ArmError", "CheckError", "InputError"),
    "arm.frontend.files": ("ImageFormat",),
    "arm.ethosu": ("EthosUCompileSpec", "EthosUPartitioner", "VelaExternalBlockPlacements"),
    "arm.vgf": ("VgfCompileSpec", "VgfPartitioner"),
    "arm.quantizer": (
        "EthosUQuantizer",
        "VgfQuantizer",
        "get_symmetric_quantization_config",
        "get_symmetric_a16w8_quantization_config",
    ),
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'arm' has no attribute {name!r}")
