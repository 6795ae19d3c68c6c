"""What the compiler needs of a model, in whatever format it came."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from arm.frontend.files import ImageFormat
from arm.frontend.samples import Samples
from arm.frontend.signature import Inputs, Signature
from arm.frontend.task import Task
from arm.frontend.trace_recorder import Keep
from arm.ir.graph import Quant
from arm.ir.passes import Progress
from arm.ir.program import Program

Reference = Callable[[Inputs, str], Sequence[Tensor]]  # Calls a method of the model itself.


class Scales(NamedTuple):
    """What the integers mean that a quantized model takes and gives. Its reference gives those meanings."""

    inputs: Sequence[Quant | None]
    outputs: Sequence[Quant | None]
    lacks_ranges: bool  # It computes with a float input before it quantizes that.


class Source(Protocol):
    """An importer makes one. Lowering, the CPU fallback and the check then serve its format as they do PyTorch."""

    @property
    def name(self) -> str: ...

    @property
    def signatures(self) -> Mapping[str, Signature]:
        """Of each method, with the default first."""

    def trace(self, keep: Keep, warn: Callable[[str], None]) -> Program:
        """ATen calls, numbered in `origin.index`. Those that `keep` refuses are split where they can be."""

    def reference(self) -> AbstractContextManager[Reference]:
        """From the first state, which carries over from call to call."""

    def stand_in_samples(self) -> Mapping[str, list[Inputs]] | None:
        """For a model that brings its own scales, and so needs no calibration data."""

    @property
    def scales(self) -> Mapping[str, Scales]:
        """Of the methods that have any."""

    @property
    def classifies(self) -> bool:
        """Whether its first output is known to be the scores of classes."""

    def samples(self, data: Any, method: str, images: ImageFormat, what: str) -> Samples:
        """From the user's files or arrays. `what` names them in messages."""

    def task(self, calibration: Any, test: Any, progress: Progress) -> Task | None:
        """For a model that reads its own kind of data, and has its own measure."""

    def check_weights(self) -> None:
        """Raises InputError for any that cannot be quantized."""
