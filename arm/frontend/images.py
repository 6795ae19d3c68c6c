"""Reads an image as a model's input, with all its bits."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from arm.base.errors import InputError
from arm.frontend.arrays import describe, first_line
from arm.frontend.files import MAX_DATA_BYTES, ImageFormat, check_file, image_formats

if TYPE_CHECKING:
    from PIL.Image import Image

_ONE_PICTURE = ("MPO", "PSD")  # Their other frames are previews and layers.


def read_images(path: Path, example: torch.Tensor, form: ImageFormat) -> Iterator[torch.Tensor]:
    """One for each frame or page of the file."""
    shape = example.shape[1:] if example.dim() == 4 and len(example) == 1 else example.shape
    if len(shape) != 3 or not {shape[0], shape[2]} & {1, 3}:
        cause = f"the model takes {describe(example)}, which is not one image of 1 or 3 channels"
        raise InputError(f"{path}: {cause}. Save the inputs as tensors.")
    planar = shape[0] in (1, 3)
    channels, height, width = shape if planar else (shape[2], *shape[:2])
    if not {len(form.mean), len(form.std)} <= {1, channels}:
        raise InputError(f"{path}: --image_mean and --image_std take one number, or one for each of {channels}.")
    for bands, white in _frames(path, channels):
        resized = np.dstack([_resized(band, (width, height), form.resize) for band in bands])
        pixels = torch.from_numpy(resized).expand(height, width, channels)
        if example.is_floating_point():
            pixels = (pixels / white - torch.tensor(form.mean)) / torch.tensor(form.std)
        elif white > 1:
            pixels = pixels.round().long() - 128 * (example.dtype == torch.int8)
        yield (pixels.permute(2, 0, 1) if planar else pixels).reshape(example.shape)


def read_pictures(path: Path) -> Iterator[NDArray[np.uint8]]:
    """Each frame at its own size, as height x width x RGB."""
    for bands, white in _frames(path, 3):
        pixels = np.dstack([np.asarray(band, np.float32) for band in bands]) * (255 / white)
        yield np.broadcast_to(pixels.round().astype(np.uint8), (*pixels.shape[:2], 3)).copy()


def _frames(path: Path, channels: int) -> Iterator[tuple[list["Image"], int]]:
    from PIL import Image

    check_file(path, MAX_DATA_BYTES)
    try:
        with Image.open(path, formats=sorted(set(image_formats().values()))) as stored:
            count = 1 if stored.format in _ONE_PICTURE else getattr(stored, "n_frames", 1)
            for frame in range(count):
                if frame:
                    stored.seek(frame)
                yield _bands(path, stored, channels)
    except InputError:
        raise
    except Exception as error:  # Each of Pillow's decoders has its own.
        raise InputError(
            f"{path}: not a whole image that Pillow reads ({first_line(error)}). Save it again."
        ) from error


def _bands(path: Path, stored: Any, channels: int) -> tuple[list["Image"], int]:
    """The upright picture, whole or as one image for each channel, and the value of white in it."""
    from PIL import Image, ImageOps

    is_deep = len(stored.getbands()) > 1 and any(f";16{end}" in str(t.args) for t in stored.tile for end in "BLN")
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # Converting these would clip them at 255.
        has_16_bits = ";16" in image.mode or (image.mode, stored.format) == ("I", "PPM")
        return [Image.fromarray(np.asarray(image, np.float32))], 0xFFFF if has_16_bits else 1
    if is_deep:
        pixels = np.asarray(image) * np.float32(256) + _low_bytes(path)
        if image.mode == "RGBA":
            pixels = 0xFFFF + (pixels[..., :3] - 0xFFFF) * (pixels[..., 3:] / 0xFFFF)
        planes = pixels.transpose(2, 0, 1) if channels == 3 else [pixels @ np.array([0.299, 0.587, 0.114], np.float32)]
        return list(map(Image.fromarray, planes)), 0xFFFF
    if image.has_transparency_data:
        ink = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", ink.size, "white"), ink)
        if np.asarray(image).min() == 255 and np.ptp(np.asarray(ink)[..., 3]):
            raise InputError(f"{path}: it is white on a transparent background. Save it on the one that training had.")
    return [image.convert("RGB" if channels == 3 else "L")], 255


def _low_bytes(path: Path) -> NDArray[np.uint8]:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low one."""
    from PIL import Image, ImageOps

    with Image.open(path) as stored:
        if [tile.args for tile in stored.tile] != [f"{stored.mode};16B"] or getattr(stored, "n_frames", 1) > 1:
            raise InputError(f"{path}: Pillow reads only 8 of its 16 bits. Save it as a grey or RGB PNG, or as .npy.")
        stored.tile = [stored.tile[0]._replace(args=f"{stored.mode};16L")]
        return np.asarray(ImageOps.exif_transpose(stored))


def _resized(image: "Image", size: tuple[int, int], resize: str) -> NDArray[np.float32]:
    from PIL import Image, ImageOps

    bilinear = Image.Resampling.BILINEAR
    fitted = ImageOps.fit(image, size, bilinear) if resize == "crop" else image.resize(size, bilinear)
    return np.asarray(fitted, np.float32)
