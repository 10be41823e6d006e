"""PLINK 1 genotypes: samples × variants, as counts of the first allele. The file has two bits for each."""

from functools import partial
from pathlib import Path

import numpy as np

from blockmm.errors import InputError, StorageError, quoted, storage_errors
from blockmm.formats.files import MemberSource
from blockmm.formats.raw import RawSource, file_fingerprint
from blockmm.formats.request import Request
from blockmm.matrix.labels import Labels
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint
from blockmm.matrix.standardized import MarkMissing
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, ceil_div

_MAGIC, _BY_VARIANT = b"\x6c\x1b", b"\x01"
_TABLES = ".fam", ".bim"  # of samples and of variants
_MISSING = -127
_COUNTS = np.array([2, _MISSING, 1, 0], np.int8)
# The four calls of each byte, from its lowest bits up, as one word.
_CALLS = _COUNTS[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3].view(np.uint32)[:, 0]


class CallSource(MemberSource):
    """Variants × samples."""

    layout = StorageLayout("file", scratch_per_entry=4)

    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        super().__init__(path, f"{shape[1]} samples")
        self.name, self.shape, self.dtype = quoted(path), shape, np.dtype(np.int8)
        self._packed = RawSource(path, (shape[0], ceil_div(shape[1], 4)), np.dtype(np.uint8), 3)
        self._tables = self._tables_now()

    def _tables_now(self) -> Fingerprint:
        return {end: file_fingerprint(self._path.with_suffix(end)) for end in _TABLES}

    def fingerprint(self) -> Fingerprint | None:
        """With the files of its labels, since a result stores those."""
        if self._tables_now() != self._tables:
            raise StorageError(f"the .fam or .bim of {self.name} was changed since it was opened")
        return (super().fingerprint() or {}) | self._tables

    def read(self, box: Box, into: Array) -> None:
        stored = Box(box.rows, range(box.columns.start // 4, ceil_div(box.columns.stop, 4)))
        self._packed.read(stored, packed := np.empty(stored.shape, np.uint8))
        into[...] = _CALLS.take(packed).view(np.int8)[:, box.columns.start % 4 :][:, : len(box.columns)]


def recognizes(path: Path, head: bytes) -> bool:
    return head.startswith(_MAGIC) and (path.suffix.lower() == ".bed" or path.with_suffix(".fam").exists())


def open_file(path: Path, request: Request) -> Matrix:
    name, (people, variants) = quoted(path), (path.absolute().with_suffix(end) for end in _TABLES)
    request.require_no_key(name)
    with path.open("rb") as file:
        if file.read(3) != _MAGIC + _BY_VARIANT:
            raise InputError(
                f"{name} is not a .bed file in the order of variants: convert it with plink --make-bed"
            )
    for table in (people, variants):
        if not table.exists():
            raise InputError(f"{name} needs {quoted(table.name)} beside it, which gives its shape")
    shape = _count_lines(variants), _count_lines(people)
    if (size := path.stat().st_size) != (needed := 3 + shape[0] * ceil_div(shape[1], 4)):
        raise InputError(
            f"{name} is truncated, or its .fam and .bim are another's: {shape[1]:,} samples and {shape[0]:,} "
            f"variants take {needed:,} bytes, and it has {size:,}"
        )
    calls = CallSource(path, shape)
    matrix = Matrix(calls, transposed=True).with_transform(MarkMissing(calls, _MISSING, range(3)))
    return matrix.labelled(*(Labels(partial(_identifiers, table)) for table in (people, variants)))


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(not line.isspace() for line in file)


def _identifiers(path: Path) -> list[str]:
    with (
        storage_errors(f"read {quoted(path)}"),
        path.open(encoding="utf-8", errors="backslashreplace") as file,
    ):
        return [line.split()[1] for line in file if not line.isspace()]
