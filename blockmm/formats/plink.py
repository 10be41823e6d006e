"""Open PLINK 1 genotypes as a matrix of samples × variants, whose entries count the first allele.

The .bed file has a row for each variant, with two bits for each sample's genotype call. The .fam and .bim
files beside it have a line for each sample and each variant, and so give the shape and the labels.
"""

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

_MAGIC = b"\x6c\x1b"
_BY_VARIANT = b"\x01"  # the third byte of a file whose rows are variants
_HEADER_BYTES = 3
_CALLS_PER_BYTE = 4
_TABLE_ENDINGS = ".fam", ".bim"
# The int8 that stands for a missing call. It only has to differ from the counts 0, 1 and 2.
_MISSING = -127
# The two-bit codes 0 to 3 mean two copies of the first allele, a missing call, one copy and none.
_COUNT_FOR_CODE = np.array([2, _MISSING, 1, 0], np.int8)
# The four two-bit codes in each possible byte, from its lowest bits up.
_CODES_IN_BYTE = (np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3
# Each byte's four counts as one 32-bit word, so that a single look-up unpacks them all.
_COUNTS_IN_BYTE = _COUNT_FOR_CODE[_CODES_IN_BYTE].view(np.uint32)[:, 0]


class CallSource(MemberSource):
    """The genotype calls of a .bed file as it is stored, variants × samples, unpacked to int8."""

    # A read holds the packed bytes, their copy as indices, and the counts: under 4 bytes for each call.
    layout = StorageLayout("file", scratch_per_entry=4)

    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        # The .bed file does not state its number of samples, so that goes into the key that identifies it.
        super().__init__(path, f"{shape[1]} samples")
        self.name = quoted(path)
        self.shape = shape
        self.dtype = np.dtype(np.int8)
        packed_shape = shape[0], ceil_div(shape[1], _CALLS_PER_BYTE)
        self._packed = RawSource(path, packed_shape, np.dtype(np.uint8), _HEADER_BYTES)
        self._tables_when_opened = self._fingerprint_tables()

    def _fingerprint_tables(self) -> Fingerprint:
        return {ending: file_fingerprint(self._path.with_suffix(ending)) for ending in _TABLE_ENDINGS}

    def fingerprint(self) -> Fingerprint | None:
        """Include the .fam and .bim files, since a result stores the labels that come from them."""
        if self._fingerprint_tables() != self._tables_when_opened:
            raise StorageError(f"the .fam or .bim of {self.name} was changed since it was opened")
        return (super().fingerprint() or {}) | self._tables_when_opened

    def read(self, box: Box, into: Array) -> None:
        first_byte, calls_to_skip = divmod(box.columns.start, _CALLS_PER_BYTE)
        packed_box = Box(box.rows, range(first_byte, ceil_div(box.columns.stop, _CALLS_PER_BYTE)))
        packed = np.empty(packed_box.shape, np.uint8)
        self._packed.read(packed_box, packed)
        counts = _COUNTS_IN_BYTE.take(packed).view(np.int8)
        into[...] = counts[:, calls_to_skip : calls_to_skip + len(box.columns)]


def recognizes(path: Path, head: bytes) -> bool:
    return head.startswith(_MAGIC) and (path.suffix.lower() == ".bed" or path.with_suffix(".fam").exists())


def open_file(path: Path, request: Request) -> Matrix:
    """Open a .bed file as floats, with NaN for missing calls, after checking its size against its tables."""
    name = quoted(path)
    tables = [path.absolute().with_suffix(ending) for ending in _TABLE_ENDINGS]
    request.require_no_key(name)
    with path.open("rb") as file:
        if file.read(_HEADER_BYTES) != _MAGIC + _BY_VARIANT:
            raise InputError(
                f"{name} is not a .bed file in the order of variants: convert it with plink --make-bed"
            )
    for table in tables:
        if not table.exists():
            raise InputError(f"{name} needs {quoted(table.name)} beside it, which gives its shape")
    samples, variants = map(_count_lines, tables)
    size = path.stat().st_size
    needed = _HEADER_BYTES + variants * ceil_div(samples, _CALLS_PER_BYTE)
    if size != needed:
        raise InputError(
            f"{name} is truncated, or its .fam and .bim are another's: {samples:,} samples and {variants:,} "
            f"variants take {needed:,} bytes, and it has {size:,}"
        )
    calls = CallSource(path, (variants, samples))
    matrix = Matrix(calls, transposed=True).with_transform(MarkMissing(calls, _MISSING, range(3)))
    return matrix.labelled(*(Labels(partial(_identifiers, table)) for table in tables))


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(not line.isspace() for line in file)


def _identifiers(path: Path) -> list[str]:
    """Read the ids of the samples or the variants, which are the second column of a .fam or a .bim file."""
    with (
        storage_errors(f"read {quoted(path)}"),
        path.open(encoding="utf-8", errors="backslashreplace") as file,
    ):
        return [line.split()[1] for line in file if not line.isspace()]
