"""The kinds of failure. Anything else that reaches a command is a bug, and exits with status 3."""

from collections.abc import Iterator
from contextlib import contextmanager


class ArmError(Exception):
    """A failure with a message for the user, and the exit status that goes with it."""

    exit_status = 3


class CheckError(ArmError):
    """The result is wrong or does not fit."""

    exit_status = 1


class InputError(ArmError):
    """Bad input. The message names the file, the cause and the fix."""

    exit_status = 2


class InternalError(ArmError):
    """A bug of ours, such as a pass that leaves invalid IR."""


class Unsupported(Exception):
    """Valid IR that is beyond a target's limits. The message is the reason that the user reads."""


def cache_full(limit: int) -> InputError:
    return InputError(f"The cache of {limit} tokens is full. Reset the program, or compile it with a larger --context.")


@contextmanager
def blaming(stage: str) -> Iterator[None]:
    """Turns any unforeseen exception into an InternalError that names the stage."""
    try:
        yield
    except InternalError as error:
        raise InternalError(f"in {stage}, {error}") from error.__cause__
    except (ArmError, Unsupported):
        raise
    except Exception as error:
        raise InternalError(f"in {stage}: {type(error).__name__}: {error}") from error
