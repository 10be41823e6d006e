"""Open PLINK 1 genotypes as a matrix of samples × variants, whose entries count the first allele.

The .bed file has a row for each variant, with two bits for each sample's genotype call. The .fam and .bim
files beside it have a line for each sample and each variant, and so give the shape and the labels.

A sample's label is its id, after its family's if ids repeat. A variant's label is its id and the allele that
is counted, as in "rs123 allele A", since files that count opposite alleles have opposite values.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from blockmm.errors import DamagedFileError, InputError, StorageError, quoted, storage_errors
from blockmm.formats import shards
from blockmm.formats.files import MemberSource
from blockmm.formats.raw import RawSource, file_fingerprint
from blockmm.formats.request import Request
from blockmm.matrix.labels import PIECE_LENGTH, Labels, concatenate_labels
from blockmm.matrix.matrix import Matrix
from blockmm.matrix.source import Fingerprint, Source
from blockmm.matrix.standardized import MarkMissing
from blockmm.planning.layout import StorageLayout
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box, ceil_div

_MAGIC = b"\x6c\x1b"
_BY_VARIANT = b"\x01"  # the third byte of a file whose rows are variants
_HEADER_BYTES = 3
_CALLS_PER_BYTE = 4
_TABLE_ENDINGS = ".fam", ".bim"
_TABLE_COLUMNS = 6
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
        self.fam, self.bim = tables_of(self._path)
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


def tables_of(bed: Path) -> list[Path]:
    """Return the .fam and the .bim file that belong to a .bed file."""
    return [bed.with_suffix(ending) for ending in _TABLE_ENDINGS]


def open_file(path: Path, request: Request) -> Matrix:
    """Open a .bed file as floats, with NaN for missing calls, after checking its size against its tables."""
    name = quoted(path)
    tables = tables_of(path)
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
        raise DamagedFileError(
            f"{name} is truncated, or its .fam and .bim are another's: {samples:,} samples and {variants:,} "
            f"variants take {needed:,} bytes, and it has {size:,}"
        )
    calls = CallSource(path, (variants, samples))
    variant_labels = Labels(partial(_read_variant_labels, calls.bim))
    return _as_genotypes(calls).labelled(_sample_labels([calls]), variant_labels)


def _as_genotypes(calls: Source) -> Matrix:
    """Return variants × samples of int8 as samples × variants of floats, which still travel as int8."""
    return Matrix(calls, transposed=True).with_transform(MarkMissing(calls, _MISSING, range(3)))


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(not line.isspace() for line in file)


# Several files


def join(name: str, parts: Sequence[Matrix], part_names: Sequence[str]) -> Matrix | None:
    """Join whole .bed files, by variant or by sample. Return None if any part is something else."""
    files = _whole_files(parts)
    if not files:
        return None
    if not are_split_by_variant(parts):
        matrix = shards.stack(name, parts, part_names)
        if not all(_is_read_from_fam(part.labels[0]) for part in parts):
            return matrix
        # Ids that are distinct within each file may repeat among them.
        return matrix.labelled(_sample_labels(files), matrix.labels[1])
    for file in files:
        if not _have_same_samples(files[0], file):
            raise InputError(
                f"{files[0].name} and {file.name} hold different variants, but their .fam files do not list "
                "the same samples in the same order: merge them with plink first"
            )
    calls = shards.stack(name, [Matrix(file) for file in files], part_names).source
    variants = concatenate_labels(name, [part.labels[1] for part in parts])
    return _as_genotypes(calls).labelled(parts[0].labels[0], variants)


def are_split_by_variant(parts: Sequence[Matrix]) -> bool:
    """Tell whether the parts are .bed files of different chromosomes, or of other variants of one cohort."""
    files = [file for file in _whole_files(parts) if file.shape[0]]
    if len(files) < 2:
        return False
    starts = [_first_variant(file) for file in files]
    if len({chromosome for chromosome, _, _ in starts}) == len(files):
        return True
    return len(set(starts)) == len(files) and all(_have_same_samples(files[0], file) for file in files)


def _whole_files(parts: Sequence[Matrix]) -> list[CallSource]:
    """Return the parts' sources if each part is just what `open_file` gave, and otherwise none."""
    files = [
        part.source
        for part in parts
        if isinstance(part.source, CallSource)
        and part.transposed
        and part.selection.is_all_of(part.source.shape)
        and [type(transform) for transform in part.transforms] == [MarkMissing]
    ]
    return files if len(files) == len(parts) else []


def _first_variant(file: CallSource) -> tuple[str, str, str]:
    """Return the chromosome, the id and the position of a file's first variant."""
    with closing(_records(file.bim)) as records:
        chromosome, variant, _, position, *_ = next(records)
    return chromosome.removeprefix("chr"), variant, position


def _have_same_samples(first: CallSource, second: CallSource) -> bool:
    """Tell whether two files list the same families and ids, in the same order."""
    pairs = zip(_records(first.fam), _records(second.fam), strict=False)
    return first.shape[1] == second.shape[1] and all(ours[:2] == theirs[:2] for ours, theirs in pairs)


# Labels


def _records(*tables: Path) -> Generator[list[str], None, None]:
    """Yield the columns of each line of some .fam or .bim files."""
    for table in tables:
        with (
            storage_errors(f"read {quoted(table)}"),
            table.open(encoding="utf-8-sig", errors="backslashreplace") as file,
        ):
            for line in file:
                if columns := line.split():
                    # Some programs leave out the last columns, as they would a missing value.
                    yield columns + ["0"] * (_TABLE_COLUMNS - len(columns))


def _sample_labels(files: Sequence[CallSource]) -> Labels:
    return Labels(partial(_read_sample_labels, [file.fam for file in files]))


def _is_read_from_fam(labels: Labels) -> bool:
    """Tell whether these are a file's own labels of its samples, and not ones that the user gave."""
    return isinstance(labels.load, partial) and labels.load.func is _read_sample_labels


def _read_sample_labels(fams: list[Path]) -> Iterator[list[str]]:
    """Yield the samples' ids, each after its family's if that tells more of them apart."""
    ids = np.fromiter((hash(record[1]) for record in _records(*fams)), np.int64)
    pairs = np.fromiter((hash((record[0], record[1])) for record in _records(*fams)), np.int64)
    needs_family = len(np.unique(pairs)) > len(np.unique(ids))
    return _in_pieces(
        f"{family}_{member}" if needs_family else member for family, member, *_ in _records(*fams)
    )


def _read_variant_labels(bim: Path) -> Iterator[list[str]]:
    """Yield each variant's id and counted allele. Its place stands in for an id of ".", which means none."""
    return _in_pieces(
        f"{chromosome}:{position} allele {allele}" if variant == "." else f"{variant} allele {allele}"
        for chromosome, variant, _, position, allele, *_ in _records(bim)
    )


def _in_pieces(labels: Iterator[str]) -> Iterator[list[str]]:
    while piece := list(islice(labels, PIECE_LENGTH)):
        yield piece
