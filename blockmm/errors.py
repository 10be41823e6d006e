"""Define blockmm's errors and its logger, and translate other libraries' errors into ours.

A message names the thing, the cause and the remedy. Each error also derives from the built-in exception
that fits it, so that a caller can catch either. A lane is one pipeline of uploads, products and downloads
on one device, and a tile is a rectangle of the result that a lane computes.
"""

import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

log = logging.getLogger("blockmm")


class BlockmmError(Exception):
    """The base of every error that blockmm raises on purpose."""


class RefusalError(BlockmmError):
    """A call is refused before any work, with nothing created or changed."""


class InputError(RefusalError, ValueError):
    """An operand or an option cannot be used."""


class DamagedFileError(InputError):
    """A file was cut short or corrupted, as opposed to holding something other than a matrix."""


class MissingFileError(RefusalError, FileNotFoundError):
    """A path names nothing."""


class MissingPackageError(RefusalError, ImportError):
    """A format needs an optional package."""


class ResultExistsError(RefusalError, FileExistsError):
    """Something that must not be lost is where the result would go."""


class BudgetError(RefusalError, ValueError):
    """There is too little memory or disk for the job."""


class HostBudgetError(BudgetError):
    """host_memory leaves less than the `buffer_bytes` that the buffers need.

    The planner raises this, and knows only of buffers. Its caller adds the run's other needs, and tells the
    user which budget would work. `hint` is a phrase that follows "too small" in the message.
    """

    def __init__(self, buffer_bytes: int, hint: str = "") -> None:
        super().__init__(buffer_bytes, hint)
        self.buffer_bytes = buffer_bytes
        self.hint = hint

    def __str__(self) -> str:
        return f"host_memory is too small{self.hint}: buffers alone need {self.buffer_bytes:,} bytes"


class OutOfMemoryError(BlockmmError, MemoryError):
    """The system gave less memory than the budget."""


class DeviceError(BlockmmError, RuntimeError):
    """A device or a worker failed, or computed something wrong."""


class WrongTileError(DeviceError):
    """A tile disagrees with the entries that the host recomputed."""


class LaneFault(DeviceError):
    """One lane's device has failed for a reason of its own, so other lanes might take over its work."""


class LaneOutOfMemory(LaneFault):
    """A device has no room for a buffer."""


class NoDeviceLeftError(DeviceError):
    """Every lane has failed. `faults` has the reason for each."""

    def __init__(self, faults: dict[str, str]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in self.faults.items())
        return f"no device is left to run on ({reasons})"


class NoDeviceStartedError(NoDeviceLeftError):
    """Every lane failed before its first step."""


class StorageError(BlockmmError, OSError):
    """Reading or writing failed during the run."""


class RangeError(BlockmmError, OverflowError):
    """A value does not fit the result's type."""


class VerificationError(BlockmmError, ArithmeticError):
    """A result is not the product of its inputs. `rows` and `columns` locate the damage."""

    def __init__(self, message: str, rows: tuple[int, ...] = (), columns: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.rows = rows
        self.columns = columns


def quoted(text: str | os.PathLike[str]) -> str:
    """Quote a user's text for a message, escaping control characters so that they cannot drive a terminal."""
    return repr(os.fspath(text))


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    """Report a failure of a file system, a store or a codec as "cannot <action>"."""
    try:
        yield
    except (BlockmmError, MemoryError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise StorageError(f"cannot {action}: {cause}") from error


@contextmanager
def path_errors(path: object, option: str) -> Iterator[None]:
    """Refuse a path that cannot even be looked up: too long, a loop of links, an unknown user's home."""
    try:
        yield
    except BlockmmError:
        raise
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        shown = quoted(path) if isinstance(path, str | os.PathLike) else repr(path)
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{option} cannot be {shown}: {cause}") from error


def optional_package(module: str, *, purpose: str, install: str) -> ModuleType:
    """Import `module`, or say that `purpose` needs it and that `pip install <install>` provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(f"{purpose} needs {module}: pip install {install}") from error
