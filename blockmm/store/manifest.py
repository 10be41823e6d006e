"""What was written, so that it need not be believed when it is next needed."""

import hashlib
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from blockmm.errors import StorageError
from blockmm.store.result_store import Files
from blockmm.util.dtypes import Array

_SAMPLE_BYTES = 4096
_SAMPLED_WHOLE, _ALWAYS_CHECKSUMMED = 1 << 16, 1 << 20  # either costs less than the file's flush
_READS_AT_ONCE = 8


class ManifestEntry(NamedTuple):
    """None stands for what was not recorded."""

    name: str
    is_scratch: bool
    size: int | None = None
    sample: int | None = None  # the CRC-32 of its first, middle and last page
    checksum: int | None = None  # that of all of it

    @property
    def detail(self) -> int:
        """How many of the size, the sample and the checksum it has, which come in that order."""
        return 3 - self[2:].count(None)

    def reduced_to(self, detail: int) -> "ManifestEntry":
        return ManifestEntry(self.name, self.is_scratch, *(self.size, self.sample, self.checksum)[:detail])


def _sampled(size: int) -> list[slice]:
    if size <= _SAMPLED_WHOLE:
        return [slice(0, size)]
    return [slice(start, start + _SAMPLE_BYTES) for start in (0, size // 2, size - _SAMPLE_BYTES)]


def _crc(parts: Iterable[Array]) -> int:
    value = 0
    for part in parts:
        value = zlib.crc32(part.data, value)
    return value


def manifest_entry_for(name: str, data: Array, checksum: bool, is_scratch: bool = False) -> ManifestEntry:
    whole = _crc([data]) if checksum or len(data) <= _ALWAYS_CHECKSUMMED else None
    return ManifestEntry(name, is_scratch, len(data), _crc(data[part] for part in _sampled(len(data))), whole)


def look_again(files: Files, manifest: list[ManifestEntry], is_thorough: bool) -> list[ManifestEntry | None]:
    """Each receipt as its file would give it now, or None if that is gone. Only `is_thorough` reads all."""
    sizes = files.sizes([manifest_entry.name for manifest_entry in manifest]) if manifest else {}

    def look(manifest_entry: ManifestEntry) -> ManifestEntry | None:
        name, is_scratch, recorded_size, sample, checksum = manifest_entry
        if (size := sizes.get(name)) is None:
            return None
        try:
            if sample is not None:
                sample = _crc(files.read(name, part) for part in _sampled(size))
            if checksum is not None and is_thorough:
                stretches = (
                    slice(start, start + _ALWAYS_CHECKSUMMED) for start in range(0, size, _ALWAYS_CHECKSUMMED)
                )
                checksum = _crc(files.read(name, part) for part in stretches)
        except StorageError as error:
            # Any other failure says nothing about the file, and must not cost the work in it.
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise
        return ManifestEntry(name, is_scratch, recorded_size and size, sample, checksum)

    with ThreadPoolExecutor(_READS_AT_ONCE, "blockmm check") as threads:
        return list(threads.map(look, manifest))


def summary(manifest: Iterable[ManifestEntry | None]) -> str:
    return hashlib.sha256(
        repr(sorted(repr(manifest_entry and tuple(manifest_entry)) for manifest_entry in manifest)).encode()
    ).hexdigest()
