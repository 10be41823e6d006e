"""Lets results and unfinished work of format version 1 be recognised, checked and resumed.

Version 1 differs from the current format in these ways:

- Its job keys and its provenance leave out the result's shape.
- Its journals name some fields differently, and have no manifests. Only names and sizes can be checked.
- Its results have no digest of their chunks, and its groups do not list their arrays.
- Its chains keep each intermediate beside the result, and make that location part of its fingerprint.

Besides, work of versions 1 and 2 may have been standardised without counting a declared NaN as missing.

A job key holds the inputs' fingerprints and the options, and a provenance is the record that is stored with a
published result. A manifest lists the files that hold a finished rectangle, with their sizes and checksums.
"""

import math
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from blockmm.errors import InputError
from blockmm.store.destination import WHOLE, ArraySpec, Destination
from blockmm.store.job_key import JobKey
from blockmm.store.manifest import ManifestEntry
from blockmm.store.result_store import Provenance, ResultStore, is_chunk
from blockmm.util.dtypes import INT64, DType
from blockmm.util.geometry import Box, ResultShape

# The arrays that a group may hold if it does not list them.
GROUP_MEMBERS = frozenset({"indices", "values", "rows", "columns"})
_STANDARDISED_WITH_NAN = re.compile(r"^(\('standard', \d, )'nan'")
_LANE_FIELDS = ("rows", "depth", "columns", "strip_rows", "accumulators", "stationary")


def without_result_shape(job_key: JobKey) -> JobKey:
    """Return a job key as version 1 wrote it."""
    return {name: part for name, part in job_key.items() if name != "result"}


def job_key_as_in_result(job_key: JobKey, provenance: Provenance) -> JobKey:
    """Return `job_key` as the version that published a result would have written it."""
    return without_result_shape(job_key) if provenance.get("version") == 1 else job_key


def job_key_as_in_journal(job_key: JobKey, begun: JobKey) -> JobKey:
    """Return `job_key` as the version that journaled the key `begun` would have written it."""
    return job_key if "result" in begun else without_result_shape(job_key)


def without_declared_nan(fingerprint: dict[str, Any]) -> dict[str, Any]:
    """Return an operand's fingerprint as it was when a fill value of NaN did not count as missing."""
    earlier = dict(fingerprint)
    if "normalisation" in earlier:
        marker = earlier.pop("missing", "None")  # the user's own, which was then the only one
        earlier["normalisation"] = _STANDARDISED_WITH_NAN.sub(rf"\1'{marker}'", earlier["normalisation"], 1)
    return earlier


def upgrade_record(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a journal's record under their current names.

    Only the record that starts a run has a version. Version 1 gave the buffer sizes as a list, "shape", which
    may stop short of the last names in `_LANE_FIELDS`.
    """
    if fields.get("version") != 1:
        return fields
    return fields | {
        "lane": dict(zip(_LANE_FIELDS, fields["shape"], strict=False)),
        "tile_depth": fields["span"],
        "triangle": fields["recipe"]["options"]["triangle"],
    }


def lacks_digest(provenance: Provenance) -> bool:
    """Tell whether a published result records nothing about its bytes."""
    return "stored" not in provenance


def has_every_chunk(destination: Destination) -> bool:
    """Check a published result without a digest as far as possible, by the count and size of its chunks."""
    if not destination.is_chunked:
        return True
    assert destination.result_store
    files = destination.result_store.published
    sizes = files.sizes([name for name in files.names() if is_chunk(name)])
    is_compressed = bool(destination.options["compressor"])
    for name, array in destination.open({}).items():
        chunk_sizes = [size for key, size in sizes.items() if posixpath.dirname(key) == name]
        full_size = math.prod(array.chunks) * array.dtype.itemsize
        if len(chunk_sizes) != array.nchunks:
            return False
        if not is_compressed and any(size != full_size for size in chunk_sizes):
            return False
    return True


def has_other_shape(provenance: Provenance, arrays: dict[str, Any], shape: ResultShape, dtype: DType) -> bool:
    """Tell whether a published result is another job's despite its job key, which leaves out the shape."""
    if provenance.get("version") != 1 or WHOLE not in arrays:
        return False
    return bool(arrays[WHOLE].shape != shape.shape or arrays[WHOLE].dtype != dtype)


def least_sides_of_selection(arrays: dict[str, Any]) -> tuple[int, int]:
    """Return the smallest shape of a product that has all the entries of a stored `topk` or `threshold`."""
    if "indices" in arrays:
        return len(arrays["indices"]), _least_length(arrays["indices"])
    return _least_length(arrays["rows"]), _least_length(arrays["columns"])


def _least_length(positions: Any) -> int:
    """Return the length of the shortest axis that has all the positions in a zarr array."""
    # Only one chunk is loaded at a time. `cdata_shape` is the number of chunks along each axis.
    blocks = (positions.blocks[index] for index in range(positions.cdata_shape[0]))
    return max((int(block.max(initial=-1)) + 1 for block in blocks), default=0)


def expected_sums(name: str, options: dict[str, Any], shape: ResultShape) -> ManifestEntry:
    """Return the manifest entry that the journal lacks for the saved sums in the scratch file `name`."""
    nbytes = math.prod(shape.sides) * np.dtype(options["summed_in"]).itemsize
    return ManifestEntry(name, is_scratch=True, size=nbytes)


def expected_manifests(
    boxes: list[Box],
    options: dict[str, Any],
    spec: ArraySpec,
    is_triangular: bool,
    destination: Destination,
) -> dict[Box, list[ManifestEntry]]:
    """Return the manifests that the journal lacks for finished rectangles of the product `spec`."""
    # The job key's options tell the kind of result: "minimum" is threshold's, and "k" is topk's.
    if "minimum" in options:
        return dict.fromkeys(boxes, _expected_threshold_files(spec.dtype, destination))
    if "k" in options:
        return {box: _expected_topk_files(box, options["k"], spec, destination) for box in boxes}
    manifests = {}
    for box in boxes:
        # Where only one triangle was computed, each rectangle's mirror image was stored too.
        parts = {box, box.T} if is_triangular else {box}
        manifests[box] = [entry for part in parts for entry in destination.expected_files(WHOLE, spec, part)]
    return manifests


def _expected_threshold_files(dtype: DType, destination: Destination) -> list[ManifestEntry]:
    """Expect each file of found entries to hold whole entries. Nothing says which files there should be."""
    # An entry is a row, a column and a value. A file that is empty, or ends within an entry, is given a size
    # that it does not have, and so is found damaged.
    entry_bytes = 2 * INT64.itemsize + dtype.itemsize
    scratch = destination.scratch
    sizes = scratch.sizes([name for name in scratch.names() if name.startswith("found-")])
    return [
        ManifestEntry(name, is_scratch=True, size=max(1, size - size % entry_bytes))
        for name, size in sizes.items()
    ]


def _expected_topk_files(box: Box, k: int, spec: ArraySpec, destination: Destination) -> list[ManifestEntry]:
    """Expect the chunks of `indices` and `values`, each k columns wide, for the rows of `box`."""
    shape = ResultShape((spec.shape.sides[0], k))
    chunks = (spec.chunks[0], k)
    part = Box(box.rows, range(k))
    indices = destination.expected_files("indices", ArraySpec(shape, INT64, chunks), part)
    values = destination.expected_files("values", ArraySpec(shape, spec.dtype, chunks), part)
    return indices + values


class ChainIntermediates:
    """The intermediates that version 1 left beside a chain's result, where their work goes on."""

    def __init__(self, result_store: ResultStore | None, store_at: Callable[[str], ResultStore]) -> None:
        self._result_store = result_store
        self._store_at = store_at
        self._found: dict[str, ResultStore] = {}
        # Work that version 1 began goes on with its fingerprints, which depend on how an intermediate is
        # stored. A chain assumes such work until it has called `settle`.
        self.fingerprints_include_storage = True

    def find(self, label: str) -> ResultStore | None:
        """Return the store of the intermediate called `label`, if version 1 began or finished it."""
        if self._result_store is None:
            return None
        with suppress(InputError):
            store = self._store_at(f"{self._result_store.location}.partial-{label}")
            if store.provenance() or store.journal.read():
                self._found[label] = store
        return self._found.get(label)

    def settle(self, has_last_product_begun: Callable[[], bool]) -> None:
        """Keep version 1's fingerprints only if an intermediate or the last product was begun with them."""
        self.fingerprints_include_storage = bool(self._found) or has_last_product_begun()

    def remove(self) -> None:
        """Delete the intermediates, once the chain's result is published."""
        for store in self._found.values():
            store.remove()
