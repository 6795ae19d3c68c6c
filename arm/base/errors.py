"""The failures that are not bugs. Anything else that reaches a command exits with status 3."""


class ArmError(Exception):
    """A failure with a message for the user, and the exit status that goes with it."""

    exit_status = 3


class CheckError(ArmError):
    """The result is wrong or does not fit."""

    exit_status = 1


class InputError(ArmError):
    """Bad input. The message names the file, the cause and the fix."""

    exit_status = 2


class Unsupported(Exception):
    """An operator cannot be delegated. The message is the reason that the user reads."""
