"""Calls native code that may print, exit or crash, without letting it do so to this process."""

import faulthandler
import os
import pickle
import signal
import tempfile
from collections.abc import Callable
from typing import TypeVar

from arm.base.errors import CheckError, InternalError

Result = TypeVar("Result")
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)


class Failed(Exception):
    """The call raised or died. The message is how, and `log` is all that it printed."""

    def __init__(self, how: str, log: str) -> None:
        super().__init__(how)
        self.log = log


def isolated(function: Callable[[], Result]) -> tuple[Result, str]:
    """The result of `function` in a forked child, and what it printed. It must not use torch: threads do not fork."""
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as reply:
        child = os.fork()
        if child == 0:
            try:
                faulthandler.disable()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Native code would never return to a handler of ours.
                for stream in (1, 2):
                    os.dup2(log.fileno(), stream)
                pickle.dump(_outcome(function), reply)
                reply.flush()
                os._exit(0)
            finally:
                os._exit(1)
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except BaseException:  # Ctrl-C must not leave the child running.
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        log.seek(0)
        printed = log.read().decode(errors="replace")
        if status < 0 and -status not in _CRASHES:  # No fault of the input's, so nothing may fall back for it.
            raise CheckError(f"A tool was ended from outside ({signal.strsignal(-status)}). Allow more time or memory.")
        if status < 0:
            raise Failed(f"it crashed ({signal.strsignal(-status)})", printed)
        if status or not reply.tell():
            raise Failed(f"it exited with status {status}", printed)
        reply.seek(0)
        result, error = pickle.load(reply)
    if error is not None:
        raise error if isinstance(error, InternalError) else Failed(error, printed)
    return result, printed


def _outcome(function: Callable[[], Result]) -> tuple[Result | None, InternalError | str | None]:
    import ctypes

    try:
        return function(), None
    except InternalError as bug:  # Ours, not the native code's.
        return None, bug
    except Exception as error:
        return None, str(error) or type(error).__name__
    finally:
        ctypes.CDLL(None).fflush(None)  # os._exit would drop what C has buffered.
