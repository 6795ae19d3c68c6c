"""How an image becomes a tensor. Imports nothing heavy."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ImageFormat:
    """A float input gets (pixel / 255 - mean) / std, and an integer input the pixel itself."""

    resize: Literal["crop", "stretch"] = "crop"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __str__(self) -> str:
        resize = "scaled and cropped at the centre" if self.resize == "crop" else "stretched"
        mean, std = (",".join(f"{number:g}" for number in numbers) for numbers in (self.mean, self.std))
        return f"{resize}, then (pixel / 255 - {mean}) / {std}"
