"""The host memory that a call may use, and the part of it that is spoken for."""

from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """The host memory of one call.

    Whatever stays in memory between products, such as a chain's intermediates or an SVD's basis, is reserved
    here, and each product is planned within what is left.
    """

    def __init__(self, total_bytes: int, reserved_bytes: int = 0) -> None:
        self.total_bytes = total_bytes
        self._reserved_bytes = reserved_bytes

    @property
    def reserved_bytes(self) -> int:
        return self._reserved_bytes

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.reserved_bytes

    @contextmanager
    def reserve(self, nbytes: int) -> Iterator[None]:
        """Set memory aside for the length of a `with` block."""
        self._reserved_bytes += nbytes
        try:
            yield
        finally:
            self._reserved_bytes -= nbytes
