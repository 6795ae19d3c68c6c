"""Warnings about requests and results that are legal, but seldom what was meant."""

from collections.abc import Iterator

from arm.base.options import DEFAULT_MIN_SQNR_DB, Options
from arm.base.target import Family
from arm.base.vela_config import load_config
from arm.frontend.image_format import ImageFormat
from arm.frontend.limits import MAX_CALIBRATION_SAMPLES
from arm.frontend.samples import Samples
from arm.frontend.signature import Signature
from arm.report.advice import accuracy_fix
from arm.report.facts import Report
from arm.report.summary import size_text

FLOAT_MIN_SQNR_DB = 40.0  # Rounding in bfloat16 reaches about this. Anything worse is a fault.


def about_flags(options: Options) -> Iterator[str]:
    target = options.target
    if not options.quantize and not target.floats:
        yield f"Without --quantize the model stays in float, which {target.name} cannot accelerate."
    if not options.delegate and (options.quantize or target.family is not Family.TOSA):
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


def min_sqnr(min_sqnr_flag: float | None, quantized: bool) -> float:
    if min_sqnr_flag is not None:
        return min_sqnr_flag
    return DEFAULT_MIN_SQNR_DB if quantized else FLOAT_MIN_SQNR_DB


def low_accuracy(report: Report, floor: float) -> str:
    worst = report["output_sqnr_db"].index(report["sqnr_db"])
    text = f"Accuracy is low: output {worst} has an SQNR of {report['sqnr_db']:.1f} dB, which is below {floor:g} dB."
    return f"{text} {accuracy_fix(report)}".strip()


def about_program(report: Report, options: Options) -> Iterator[str]:
    if options.target.is_ethos_u and report["cycles"] and options.sram_limit is None:
        config = load_config(options)
        if config.sram_bytes and report["ram_bytes"] > config.sram_bytes:
            yield (
                f"The program needs {size_text(report['ram_bytes'])} of RAM, but the memory mode {config.memory_mode} "
                f"suggests {size_text(config.sram_bytes)} of SRAM. Give --sram_limit, or a --memory_mode with DRAM."
            )
    if report["stock_runtime_ops"] and report["delegates"] and options.target.family not in (Family.TOSA, Family.VGF):
        can_fall_back = options.target.is_ethos_u and options.cpu_fallback == "portable"
        yield (
            f"arm-aot's runtime lacks {', '.join(report['stock_runtime_ops'])}. Run the program with the stock "
            f"ExecuTorch runtime{', or try --cpu_fallback cortex-m' * can_fall_back}."
        )
