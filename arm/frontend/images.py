"""Turns a PNG or JPEG file into a model's input."""

from pathlib import Path

import numpy as np
import torch

from arm.base.errors import InputError
from arm.frontend.arrays import describe, first_line
from arm.frontend.image_format import ImageFormat
from arm.frontend.limits import MAX_DATA_BYTES, check_file


def read_image(path: Path, example: torch.Tensor, form: ImageFormat) -> torch.Tensor:
    shape = example.shape[1:] if example.dim() == 4 and len(example) == 1 else example.shape
    if len(shape) != 3 or not {shape[0], shape[2]} & {1, 3}:
        raise InputError(
            f"{path}: the model takes {describe(example)}, which is not one image of 1 or 3 channels. "
            "Save the inputs as tensors."
        )
    planar = shape[0] in (1, 3)
    channels, height, width = shape if planar else (shape[2], *shape[:2])
    if not {len(form.mean), len(form.std)} <= {1, channels}:
        raise InputError(f"{path}: --image_mean and --image_std take one number, or one for each of {channels}.")
    pixels = torch.from_numpy(_pixels(path, (width, height), channels, form.resize)).view(height, width, channels)
    if example.is_floating_point():
        pixels = (pixels / 255 - torch.tensor(form.mean)) / torch.tensor(form.std)
    return (pixels.permute(2, 0, 1) if planar else pixels).reshape(example.shape)


def _pixels(path: Path, size: tuple[int, int], channels: int, resize: str) -> np.ndarray:
    from PIL import Image, ImageOps

    check_file(path, MAX_DATA_BYTES)
    try:
        with Image.open(path, formats=("PNG", "JPEG")) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a whole PNG or JPEG image ({first_line(error)}). Save it again.") from error
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGB" if channels == 3 else "L")
    bilinear = Image.Resampling.BILINEAR
    return np.array(ImageOps.fit(image, size, bilinear) if resize == "crop" else image.resize(size, bilinear))
