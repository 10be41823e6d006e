"""How every command behaves: notices, signals, errors and exit codes."""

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

FAILED, REFUSED, SIGNALLED = 1, 2, 128


class _Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    raise _Signalled(number)


def say(text: object) -> None:
    # After a hang-up there may be no terminal left to write to.
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


@contextmanager
def reporting_errors(verbose: bool, debug: bool) -> Iterator[None]:
    with ExitStack() as undo:
        handler = logging.StreamHandler()
        handler.emit = lambda record: say(f"blockmm: {record.getMessage()}")  # type: ignore[method-assign]
        log.addHandler(handler)
        undo.callback(log.removeHandler, handler)
        undo.callback(log.setLevel, log.level)
        log.setLevel(logging.DEBUG if debug else logging.INFO if verbose else logging.WARNING)
        for number in filter(None, (signal.SIGTERM, getattr(signal, "SIGHUP", None))):
            # Under nohup a hang-up is ignored, and must stay so.
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(number) == signal.SIG_DFL
            ):
                undo.callback(signal.signal, number, signal.signal(number, _interrupt))
        try:
            yield
        except KeyboardInterrupt as error:
            _exit(error, "interrupted", SIGNALLED + getattr(error, "number", signal.SIGINT), debug)
        except BlockmmError as error:
            _exit(error, f"error: {error}", REFUSED if isinstance(error, RefusalError) else FAILED, debug)
        except Exception as error:
            _exit(error, f"error: {type(error).__name__}: {error} (--debug shows where)", FAILED, debug)


def _exit(error: BaseException, message: str, code: int, debug: bool) -> NoReturn:
    if debug:
        say("".join(traceback.format_exception(error)))
    say("\n".join([f"blockmm: {message}", *getattr(error, "__notes__", ())]))
    raise SystemExit(code)
