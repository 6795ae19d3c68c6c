"""The backend of each target."""

from arm.base.options import Options
from arm.compiler.backends.backend import Backend, TosaBackend
from arm.compiler.backends.cortex_m.backend import CortexMBackend
from arm.compiler.backends.ethos_u.backend import EthosUBackend
from arm.compiler.backends.vgf import VgfBackend

_BACKENDS: dict[str, type[Backend]] = {
    "cortex-m": CortexMBackend,
    "ethos-u": EthosUBackend,
    "tosa": TosaBackend,
    "vgf": VgfBackend,
}


def backend_for(options: Options) -> Backend:
    return _BACKENDS[options.target.backend](options)
