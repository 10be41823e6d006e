"""Let an operator serve as an operand, so that the rows which it keeps in memory are not read again.

An operator is blockmm's SciPy `LinearOperator`. A solver multiplies by it many times, so it keeps as much of
its matrix in memory as it can.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from blockmm.errors import InputError
from blockmm.matrix.capabilities import Copy, ZeroCopy
from blockmm.matrix.source import Fingerprint, Source
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box


def require_same_process(process: int) -> None:
    """Refuse to use an operator in a child of the process that made it, where its threads do not exist."""
    if os.getpid() != process:
        raise InputError("an operator does not survive a fork: make one in each process")


class KeptSource(Copy, ZeroCopy):
    """A stored matrix of which an operator holds one box, `values`, in memory. The rest is read as usual.

    `owner` names the operator, for whose life the matrix is taken not to change.
    """

    def __init__(self, original: Source, box: Box, values: Array, owner: str) -> None:
        super().__init__(original)
        self.owner = owner
        self._box = box
        self._values = values
        self._process = os.getpid()
        if box.shape == self.shape:
            self.layout = StorageLayout("memory", is_zero_copy=True)
        else:
            # Declaring scratch memory, even one byte, marks a source that is not a plain file. Its speed of
            # reading is then measured by itself, and is not taken for that of its disk.
            scratch = max(1, original.layout.scratch_per_entry)
            self.layout = replace(original.layout, scratch_per_entry=scratch, is_zero_copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the original, since a worker reads the matrix itself."""
        return _unchanged, (self.original,)

    def read(self, box: Box, into: Array) -> None:
        held = box.overlap(self._box)
        if held.area:
            into[held.within(box)] = self._values[held.within(self._box)]
        for rest in box.without(self._box):
            self.original.read(rest, into[rest.within(box)])

    def zero_copy_view(self, box: Box) -> AbstractContextManager[Array]:
        """Give a box of `values`. The layout offers this only if they are the whole matrix."""
        return nullcontext(self._values[box.slices])

    def fingerprint(self) -> Fingerprint | None:
        """Return the original's record of its content, but refuse in a process that was forked since."""
        require_same_process(self._process)
        return super().fingerprint()


def _unchanged(source: Source) -> Source:
    """Return the argument. Unpickling needs a function to call, and this one gives the original."""
    return source
