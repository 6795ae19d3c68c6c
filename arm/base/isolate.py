"""Calls native code that may print, exit or crash, without letting it do so to this process."""

import faulthandler
import os
import pickle
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, TypeVar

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
        child = _fork(lambda: _send(_outcome(function), reply), log)
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except BaseException:  # Ctrl-C must not leave the child running.
            _end(child)
            raise
        if status or not reply.tell():
            raise _death(status, _printed(log))
        reply.seek(0)
        result: Result = _result(pickle.load(reply), log)
        return result, _printed(log)


@contextmanager
def serving(function: Callable[[Any], Result]) -> Iterator[Callable[[Any], Result]]:
    """As `isolated`, for many calls in one child, which keeps its state between them."""
    ours, theirs = socket.socketpair()

    def serve() -> None:
        ours.close()
        stream = theirs.makefile("rwb")
        while True:
            _send(_outcome(partial(function, pickle.load(stream))), stream)

    def ask(request: Any) -> Result:
        try:
            ours.sendall(pickle.dumps(request))
            outcome: tuple[Result, Any] = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise _death(os.waitstatus_to_exitcode(os.waitpid(alive.pop(), 0)[1]), _printed(log)) from None
        return _result(outcome, log)

    with tempfile.TemporaryFile() as log, ours:
        with theirs:
            alive = [_fork(serve, log)]
        try:
            with ours.makefile("rb") as replies:
                yield ask
        finally:
            for child in alive:
                _end(child)


def _fork(work: Callable[[], None], log: IO[bytes]) -> int:
    if child := os.fork():
        return child
    try:
        faulthandler.disable()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Native code would never return to a handler of ours.
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def _end(child: int) -> None:
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def _send(outcome: Any, stream: Any) -> None:
    pickle.dump(outcome, stream)
    stream.flush()


def _printed(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace")


def _death(status: int, printed: str) -> Exception:
    if status < 0 and -status not in _CRASHES:  # No fault of the input's, so nothing may fall back for it.
        return CheckError(f"A tool was ended from outside ({signal.strsignal(-status)}). Allow more time or memory.")
    how = f"it crashed ({signal.strsignal(-status)})" if status < 0 else f"it exited with status {status}"
    return Failed(how, printed)


def _result(outcome: tuple[Result, InternalError | str | None], log: IO[bytes]) -> Result:
    result, error = outcome
    if error is not None:
        raise error if isinstance(error, InternalError) else Failed(error, _printed(log))
    return result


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
