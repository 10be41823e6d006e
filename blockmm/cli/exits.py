"""Give every command the same handling of log messages, signals, errors and exit codes."""

import logging
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import NoReturn

from blockmm.errors import BlockmmError, RefusalError, log

_EXIT_FAILED = 1
_EXIT_REFUSED = 2  # nothing was created or changed
_EXIT_SIGNALLED = 128  # plus the signal's number, as in a shell


class _Signalled(KeyboardInterrupt):
    """A signal has asked the process to end. The run stops as it does on Ctrl-C, and so can be resumed."""

    def __init__(self, number: int) -> None:
        self.number = number


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"blockmm: {record.getMessage()}")


def say(text: object) -> None:
    """Print a line on stderr."""
    # After a hang-up there may be no terminal left to write to.
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


@contextmanager
def reporting_errors(verbose: bool, debug: bool) -> Iterator[None]:
    """Show the enclosed command's log messages, and turn its errors into a message and an exit code."""
    level = logging.WARNING
    if debug:
        level = logging.DEBUG
    elif verbose:
        level = logging.INFO
    with _logging_to_stderr(level), _signals_as_interrupts():
        try:
            yield
        except KeyboardInterrupt as error:
            number = error.number if isinstance(error, _Signalled) else signal.SIGINT
            _exit(error, "interrupted", _EXIT_SIGNALLED + number, debug)
        except RefusalError as error:
            _exit(error, f"error: {error}", _EXIT_REFUSED, debug)
        except BlockmmError as error:
            _exit(error, f"error: {error}", _EXIT_FAILED, debug)
        except Exception as error:
            _exit(error, f"error: {type(error).__name__}: {error} (--debug shows where)", _EXIT_FAILED, debug)


@contextmanager
def _logging_to_stderr(level: int) -> Iterator[None]:
    handler = _StderrHandler()
    previous_level = log.level
    log.addHandler(handler)
    log.setLevel(level)
    try:
        yield
    finally:
        log.setLevel(previous_level)
        log.removeHandler(handler)


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise `_Signalled`, where they would otherwise kill the process."""
    numbers = [signal.SIGTERM]
    if hasattr(signal, "SIGHUP"):  # Windows has none
        numbers.append(signal.SIGHUP)
    can_set_handlers = threading.current_thread() is threading.main_thread()
    with ExitStack() as undo:
        for number in numbers:
            # Only the default is replaced: under nohup a hang-up is ignored, and must stay so.
            if can_set_handlers and signal.getsignal(number) == signal.SIG_DFL:
                previous_handler = signal.signal(number, _raise_signalled)
                undo.callback(signal.signal, number, previous_handler)
        yield


def _raise_signalled(number: int, frame: FrameType | None) -> NoReturn:
    raise _Signalled(number)


def _exit(error: BaseException, message: str, code: int, debug: bool) -> NoReturn:
    """Print the message and any notes that were added to the error, and exit with `code`."""
    if debug:
        say("".join(traceback.format_exception(error)))
    say("\n".join([f"blockmm: {message}", *getattr(error, "__notes__", ())]))
    raise SystemExit(code)
