"""The runtime as a shared library on the host, with the simulator as its NPU."""

import ctypes
import importlib
import sys
import tempfile
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from arm.base.errors import ArmError, cache_full
from arm.engines import firmware
from arm.simulator.run import Simulator

SOURCES = (*firmware.LIBRARY, "runner/all_kernels.cc", "ethos_u/simulated/settable_npu.cc")
_CACHE_FULL = 16  # As in arm_aot.h.
_Config = ctypes.CFUNCTYPE(ctypes.c_uint32)
_Sizes, _Addresses = ctypes.POINTER(ctypes.c_size_t), ctypes.POINTER(ctypes.c_uint64)
_Invoke = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, _Addresses, _Sizes, ctypes.c_int)


class _Npu(ctypes.Structure):
    _fields_ = (("config", _Config), ("invoke", _Invoke))


class Library:
    """`npu_config` is the CONFIG register of the simulated NPU, as in `needs(pte).npu_config`."""

    def __init__(self, *more: Path | str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "libarm_aot.so")
            compiled = firmware.objects(compiler(), SOURCES)
            firmware.run_tool([*compiler(), "-shared", "-Wl,-Bsymbolic", *compiled, *more, "-o", path])
            self.functions = ctypes.CDLL(str(path))
        self.npu_config = 0
        self._npu = _Npu.in_dll(self.functions, "arm_aot_npu")  # It keeps the callbacks alive.
        self._npu.config, self._npu.invoke = _Config(lambda: self.npu_config), _Invoke(_invoke)
        self.functions.arm_aot_status_text.restype = ctypes.c_char_p

    def run(self, model: ctypes.Structure, context: int | None) -> None:
        """One inference of a loaded arm_aot_model. `context` is as in `needs(pte).context`."""
        status = self.functions.arm_aot_run(ctypes.byref(model))
        if status == _CACHE_FULL and context is not None:
            raise cache_full(context)
        if status:
            raise ArmError(f"The runtime gave error {status}: {self.functions.arm_aot_status_text(status).decode()}.")


def compiler(*flags: str) -> tuple[str, ...]:
    return (firmware.tool("g++", "g++"), *firmware.FLAGS, "-fPIC", *flags)


def register_with_executorch(npu_config: int = 0) -> None:
    """Gives `executorch.runtime` our Cortex-M delegate, the simulator as EthosUBackend, and all edge operators."""
    _plugin().npu_config = npu_config


@cache
def _plugin() -> Library:
    importlib.import_module("executorch.runtime")
    wheel = Path(importlib.import_module("executorch.extension.pybindings").__path__[0]).parent.parent
    includes = (f"-isystem{wheel}/include", f"-isystem{wheel}/include/executorch/runtime/core/portable_type/c10")
    adapter = firmware.objects(compiler(*includes, "-DC10_USING_CUSTOM_GENERATED_MACROS"), ["stock/*.cc"])
    library = Library(*adapter, wheel / "lib/libexecutorch.so")
    if error := library.functions.arm_aot_register_all():
        raise ArmError(f"ExecuTorch refused the delegates with error {error:#x}.")
    importlib.import_module("executorch.kernels.quantized")
    return library


@lru_cache(maxsize=32)  # The driver is not told when a program is unloaded.
def _simulator(_commands: bytes) -> Simulator:
    return Simulator()


def _invoke(commands: int, size: int, addresses: Sequence[int], sizes: Sequence[int], count: int) -> int:
    def region(index: int) -> Any:
        return memoryview((ctypes.c_ubyte * sizes[index]).from_address(addresses[index] or 1)).cast("B")

    try:
        stream = ctypes.string_at(commands, size)
        _simulator(stream).run_driver_payload(stream, [bytes(region(0)), *map(region, range(1, count))])
    except Exception as error:  # Nothing can be raised through C, and ctypes would answer 0 for success.
        print(f"Ethos-U simulator: {error}", file=sys.stderr)
        return -1
    return 0
