"""Tell what an operand is, and open it."""

import os
from pathlib import Path

import numpy as np

from blockmm.errors import MissingFileError, quoted
from blockmm.sources.matrix import Matrix
from blockmm.sources.memory import MemorySource
from blockmm.sources.npy import open_npy


def open_matrix(source: object) -> Matrix:
    if isinstance(source, Matrix):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.exists():
            raise MissingFileError(f"{quoted(path)} does not exist")
        return open_npy(path)
    array = np.asarray(source)
    return Matrix.stored("the array", array.shape, "C", lambda sides: MemorySource(array.reshape(sides)))
