"""A request to compile, with its options checked against each other. Imports nothing heavy."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from arm.base.errors import InputError
from arm.base.options import Options
from arm.base.target import parse_target
from arm.compiler.backends.ethos_u.vela_config import load_config
from arm.frontend.files import ImageFormat, check_sample_rate


@dataclass(frozen=True)
class Request:
    options: Options
    calibration_data: Any = None
    test_data: Any = None
    images: ImageFormat = field(default_factory=ImageFormat)
    verify: bool = True
    try_strict: bool = True  # Export strictly if the non-strict export fails.
    explicit_layout: bool = False  # On a Cortex-M, leave 4-D inputs in the example's layout.
    sample_rate: int | None = None  # Of the sound that the model takes.

    def __post_init__(self) -> None:
        if not isinstance(self.verify, bool):
            raise InputError(f"verify={self.verify!r} is not True or False.")
        check_sample_rate(self.sample_rate)
        if self.calibration_data is not None and not self.options.quantize:
            raise InputError("--calibration_data needs --quantize. Add that, or leave the data out.")
        if not self.verify and (self.test_data is not None or self.options.min_sqnr is not None):
            raise InputError("--no_verify skips the check that --test_data and --min_sqnr are for. Leave one out.")


def resolve_options(target_name: str, **settings: Any) -> Options:
    """Options with what the target implies filled in. Raises InputError for those that contradict each other."""
    target = parse_target(target_name)
    if settings.get("quantize") is None:
        settings["quantize"] = target.integers
    if isinstance(folder := settings.get("intermediates"), str | os.PathLike):
        settings["intermediates"] = Path(folder) if folder else None
    if isinstance(settings.get("vela_config"), os.PathLike):
        settings["vela_config"] = os.fspath(settings["vela_config"])
    options = Options(target, **settings)
    if target.is_cpu:
        options = replace(options, delegate=True)
    if target.prefers_int16 and options.quantize and options.precision == "auto":
        options = replace(options, precision="a16w8")

    if options.quantize and not target.integers:
        raise InputError(f"{target.name} has no integer operators. Leave out --quantize, or use TOSA-1.0+INT.")
    if not options.quantize and (options.io != "float" or options.precision != "auto" or options.module_precision):
        raise InputError("--io, --precision and --module_precision need --quantize. Add it.")
    is_wide = options.io == "int16" or "a16w8" in (options.precision, *options.module_precision.values())
    if is_wide and not target.int16:
        raise InputError(f"{target.name} has no 16-bit operators. Use TOSA-1.0+INT+int16.")
    if options.cpu_fallback == "cortex-m" and not target.core:
        raise InputError(f"--cpu_fallback cortex-m is for systems with a Cortex-M, and {target.name} is not one.")
    if options.debug_mode and not options.intermediates:
        raise InputError("--enable_debug_mode needs a folder for its files. Give --intermediates DIR.")
    if target.system:
        load_config(options)
    return options
