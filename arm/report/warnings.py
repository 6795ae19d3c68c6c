"""Warnings about requests and results that are legal, but seldom what was meant."""

from collections.abc import Iterator, Sequence

from arm.frontend.image_format import ImageFormat
from arm.frontend.limits import MAX_CALIBRATION_SAMPLES
from arm.frontend.samples import Samples
from arm.graph.ir import Origin
from arm.options import DEFAULT_MIN_SQNR_DB, Options
from arm.report.facts import Report, place_of
from arm.target import Family

FLOAT_MIN_SQNR_DB = 40.0  # Rounding in bfloat16 reaches about this. Anything worse is a fault.


def about_flags(options: Options) -> Iterator[str]:
    target = options.target
    if not options.quantize and not target.floats:
        yield f"Without --quantize the model stays in float, which {target.name} cannot accelerate."
    if not options.delegate and target.family is not Family.TOSA:
        yield f"Without --delegate every operator runs on the CPU, and {target.name} is not used."


def about_calibration(samples: Samples, names: Sequence[str], is_float: Sequence[bool]) -> Iterator[str]:
    mend = "Give real samples with --calibration_data."
    constant = [name for name, real, (low, high) in zip(names, is_float, samples.ranges) if real and low == high]
    if constant:
        yield f"The calibration data of {', '.join(constant)} is constant, so other values will be clipped. {mend}"
    if len(samples) == 1 and names:
        yield f"Calibrated on one example, so inputs outside its range will be clipped. {mend}"
    elif not samples.vary and names and not constant:
        yield f"All {len(samples)} calibration samples are the same, which is no better than one example. {mend}"
    if samples.was_cut:
        yield f"Only the first {MAX_CALIBRATION_SAMPLES:,} calibration samples are used."


def about_images(images: ImageFormat) -> Iterator[str]:
    if (images.mean, images.std) == (ImageFormat.mean, ImageFormat.std):
        yield f"Images are {images}. If training normalised them, give --image_mean and --image_std."


def min_sqnr(min_sqnr_flag: float | None, quantized: bool) -> float:
    if min_sqnr_flag is not None:
        return min_sqnr_flag
    return DEFAULT_MIN_SQNR_DB if quantized else FLOAT_MIN_SQNR_DB


def low_accuracy(report: Report, floor: float, layer_errors: Sequence[tuple[Origin, float]]) -> str:
    worst = report["output_sqnr_db"].index(report["sqnr_db"])
    text = f"Accuracy is low: output {worst} has an SQNR of {report['sqnr_db']:.1f} dB, which is below {floor:g} dB."
    if not layer_errors:
        return text
    origin, before, after = worst_layer(layer_errors)
    text += f" Most is lost at {place_of(origin)}, which takes it from {before:.1f} to {after:.1f} dB."
    wider = f"--module_precision {origin.module}=a16w8" if origin.module else "--precision a16w8"
    return (
        text
        + " Calibrate on samples like the real inputs"
        + (f", or try {wider}." if report["precision"] == "int8" else ".")
    )


def worst_layer(layer_errors: Sequence[tuple[Origin, float]]) -> tuple[Origin, float, float]:
    """The layer that falls furthest below all before it, with the SQNR before and after it."""
    falls, lowest = [], 48.0  # The most that 8 bits give.
    for origin, sqnr in layer_errors:
        falls.append((origin, lowest, max(sqnr, -99.0)))
        lowest = min(lowest, falls[-1][2])
    return max(falls, key=lambda fall: fall[1] - fall[2])
