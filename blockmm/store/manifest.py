"""Describes each file that a run writes, so that a later run can check the file instead of trusting it."""

import hashlib
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from blockmm.errors import StorageError
from blockmm.store.result_store import Files
from blockmm.util.dtypes import Array

_PAGE_BYTES = 4096
# Up to these sizes, sampling all of a file and checksumming it each cost less than flushing it.
_MAX_BYTES_SAMPLED_WHOLE = 1 << 16
_MAX_BYTES_ALWAYS_CHECKSUMMED = 1 << 20
_BYTES_PER_READ = 1 << 20
_READS_AT_ONCE = 8


class ManifestEntry(NamedTuple):
    """The name, size and checksums of one written file. None stands for what was not recorded."""

    name: str
    is_scratch: bool  # whether it is a scratch file, and so no part of the result
    size: int | None = None
    sample: int | None = None  # the CRC-32 of the first, middle and last page
    checksum: int | None = None  # the CRC-32 of the whole file

    @property
    def detail(self) -> int:
        """How many of the size, the sample and the checksum were recorded. Each implies those before it."""
        return sum(fact is not None for fact in (self.size, self.sample, self.checksum))

    def reduced_to(self, detail: int) -> "ManifestEntry":
        """Return this entry with only the first `detail` of its size, sample and checksum."""
        return ManifestEntry(self.name, self.is_scratch, *(self.size, self.sample, self.checksum)[:detail])


def manifest_entry_for(name: str, data: Array, checksum: bool, is_scratch: bool = False) -> ManifestEntry:
    """Describe a file with the bytes `data`. A small file gets a full checksum even if none is asked for."""
    sample = _crc(data[part] for part in _sampled_parts(len(data)))
    whole = _crc([data]) if checksum or len(data) <= _MAX_BYTES_ALWAYS_CHECKSUMMED else None
    return ManifestEntry(name, is_scratch, len(data), sample, whole)


def current_entries(
    files: Files, manifest: list[ManifestEntry], is_thorough: bool
) -> list[ManifestEntry | None]:
    """Describe each file of `manifest` as it is now, in the same detail, or give None if it is gone.

    Only a thorough check reads whole files. Otherwise each entry keeps its recorded checksum.
    """
    if not manifest:
        return []
    sizes = files.sizes([entry.name for entry in manifest])
    with ThreadPoolExecutor(_READS_AT_ONCE, "blockmm check") as threads:
        return list(threads.map(partial(_current_entry, files, sizes, is_thorough), manifest))


def _current_entry(
    files: Files, sizes: dict[str, int], is_thorough: bool, recorded: ManifestEntry
) -> ManifestEntry | None:
    """Describe one file as it is now, with only the facts that `recorded` has, or give None if it is gone."""
    size = sizes.get(recorded.name)
    if size is None:
        return None
    current = recorded._replace(size=size) if recorded.size else recorded
    try:
        if recorded.sample is not None:
            pages = (files.read(recorded.name, part) for part in _sampled_parts(size))
            current = current._replace(sample=_crc(pages))
        if recorded.checksum is not None and is_thorough:
            parts = (slice(start, start + _BYTES_PER_READ) for start in range(0, size, _BYTES_PER_READ))
            current = current._replace(checksum=_crc(files.read(recorded.name, part) for part in parts))
    except StorageError as error:
        # Any other failure says nothing about the file, and must not cost the work in it.
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise
    return current


def _sampled_parts(size: int) -> list[slice]:
    """Return the bytes that a file's sample covers: all of a small file, or else three pages."""
    if size <= _MAX_BYTES_SAMPLED_WHOLE:
        return [slice(0, size)]
    return [slice(start, start + _PAGE_BYTES) for start in (0, size // 2, size - _PAGE_BYTES)]


def _crc(parts: Iterable[Array]) -> int:
    value = 0
    for part in parts:
        value = zlib.crc32(part.data, value)
    return value


def manifest_digest(manifest: Iterable[ManifestEntry | None]) -> str:
    """Hash a manifest, whatever its order. Results store this digest, so the hashed text must not change."""
    texts = sorted(map(_digest_text, manifest))
    return hashlib.sha256(f"[{', '.join(map(repr, texts))}]".encode()).hexdigest()


def _digest_text(entry: ManifestEntry | None) -> str:
    if entry is None:
        return "None"
    return f"({entry.name!r}, {entry.is_scratch}, {entry.size}, {entry.sample}, {entry.checksum})"
