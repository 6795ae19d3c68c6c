"""Warnings about requests and results that are legal, but seldom what was meant."""

from collections.abc import Iterator

from arm.base.options import Options
from arm.compiler.backends.ethos_u.vela_config import load_config
from arm.frontend.files import MAX_CALIBRATION_SAMPLES, ImageFormat
from arm.frontend.samples import Samples
from arm.frontend.signature import Signature
from arm.report.schema import Report
from arm.report.summary import size_text, total_ram_bytes


def about_flags(options: Options) -> Iterator[str]:
    target = options.target
    if not options.quantize and not target.floats:
        yield f"Without --quantize the model stays in float, which {target.name} cannot accelerate."
    if not options.delegate and (options.quantize or target.is_hardware):
        yield f"Without --delegate every operator runs on the CPU's float kernels, and {target.name} is not used."


def about_calibration(samples: Samples, signature: Signature) -> Iterator[str]:
    fix, names = "Give real samples with --calibration_data.", signature.names
    inputs = zip(names, signature.examples, samples.ranges)
    constant = [name for name, example, (low, high) in inputs if example.is_floating_point() and low == high]
    if constant:
        yield f"The calibration data of {', '.join(constant)} is constant, so other values will be clipped. {fix}"
    if len(samples) == 1 and names:
        yield f"Calibrated on one example, so inputs outside its range will be clipped. {fix}"
    elif not samples.vary and names and not constant:
        yield f"All {len(samples)} calibration samples are the same, which is no better than one example. {fix}"
    if samples.was_cut:
        yield f"Only the first {MAX_CALIBRATION_SAMPLES:,} calibration samples are used."


def about_images(images: ImageFormat) -> Iterator[str]:
    if (images.mean, images.std) == (ImageFormat.mean, ImageFormat.std):
        yield f"Images are {images}. If training normalised them, give --image_mean and --image_std."


def about_program(report: Report, options: Options) -> Iterator[str]:
    if options.target.system and report["delegates"] and options.sram_limit is None:
        config, needed, weights = load_config(options), total_ram_bytes(report), report["weights_in_ram_bytes"]
        if config.sram_bytes and needed > config.sram_bytes:
            share = f", with {size_text(weights)} of weights and commands" * bool(weights)
            fixes = ["--sram_limit"] * (weights < config.sram_bytes)  # Tiles do not shrink the weights.
            fits_without = report["ram_bytes"] <= config.sram_bytes
            fixes.append("a --memory_mode such as Shared_Sram" if fits_without else "a --memory_mode with DRAM")
            yield (
                f"The program needs {size_text(needed)} of RAM{share}, but the memory mode {config.memory_mode} "
                f"suggests {size_text(config.sram_bytes)} of SRAM. Give {', or '.join(fixes)}."
            )
    if report["stock_runtime_ops"] and options.target.core:
        names = ", ".join(report["stock_runtime_ops"])
        yield f"arm-aot's runtime lacks {names}. Run the program with the stock ExecuTorch runtime."
