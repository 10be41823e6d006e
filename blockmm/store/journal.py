"""Keeps track of finished work, so that an interrupted run can go on where it stopped.

A run reports its progress to a `Checkpoint`. The `Journal` is the checkpoint that survives the process, and
a `History` is what the next run learns from it. `records.py` holds the stored format.

A manifest lists the files that hold some work, with their sizes and checksums. Where the inner dimension k of
C = A @ B is split into ranges, the work is saved as sums: C summed over k up to some depth.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from blockmm.planning.schedules import Tiling
from blockmm.store import records
from blockmm.store.job_key import JobKey
from blockmm.store.manifest import ManifestEntry, manifest_entry_for
from blockmm.store.result_store import ResultStore
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box
from blockmm.util.tuning import TUNING

# Checking the inputs before each record may take this share of the run.
_INPUT_CHECK_SHARE = 0.01
_SUMS_PREFIX = "sum-"


class Finished(NamedTuple):
    """A rectangle of C that need never be computed again, as long as the files in its manifest are whole."""

    box: Box
    manifest: list[ManifestEntry]


@dataclass
class History:
    """What earlier runs achieved, according to their journal."""

    job_key: JobKey | None = None  # the inputs and options that decide the result's bytes
    chunks: tuple[int, int] | None = None  # the shape of the result's chunks
    settings: str | None = None  # the devices and budgets that `tiling` was made for
    tiling: Tiling | None = None  # how the product was cut up, which decides the order of its additions
    triangle: bool | None = None  # whether finished rectangles stand for their mirror images too
    # The files of each finished rectangle, or None where a journal of version 1 lists none.
    finished: dict[Box, list[ManifestEntry] | None] = field(default_factory=dict)
    summed_depth: int = 0  # the unfinished part of C has a saved sum over k up to here
    summed_tiles: int = 0  # the number of tiles in that sum
    sums: ManifestEntry | None = None  # the file with that sum
    # An SVD saves its basis as the sums, and counts its passes as the depth. This says whether those passes
    # ran over the matrix's transpose.
    is_transposed: bool = False

    @property
    def has_work(self) -> bool:
        """Whether there is anything to resume from."""
        return bool(self.finished or self.summed_depth)

    @property
    def manifests(self) -> dict[Box, list[ManifestEntry]]:
        """The known files of each finished rectangle."""
        return {box: manifest or [] for box, manifest in self.finished.items()}

    def forget(self, wrong: Box) -> None:
        """Drop every finished rectangle that touches `wrong`, and the sums, which leave those out."""
        self.finished = {box: files for box, files in self.finished.items() if not box.overlap(wrong).area}
        self.summed_depth = 0
        self.summed_tiles = 0
        self.sums = None

    def apply(self, record: records.Record) -> None:
        """Bring this history up to date with the journal's next record."""
        match record:
            case records.TilesBegun():
                self.job_key = record.job_key
                self.settings = record.settings
                self.tiling = record.tiling
                self.chunks = record.tiling.chunks
                self.triangle = record.is_triangular
            case records.PassesBegun():
                self.job_key = record.job_key
                self.is_transposed = record.is_transposed
            case records.BoxFinished():
                self.finished[record.box] = record.manifest
            # Sums leave out what was finished, and so are of no use if a record of that has been lost.
            case records.SumsSaved() if record.finished_before <= len(self.finished):
                self.summed_depth = record.depth
                self.summed_tiles += record.tiles
                self.sums = record.file
            case records.BoxWrong():
                self.forget(record.box)


def parse_journal(content: bytes, name: str) -> History:
    """Return what the journal of the result called `name` claims. None of its files has been checked yet."""
    history = History()
    for record in records.decode(content, name):
        history.apply(record)
    return history


def sum_key(depth: int) -> str:
    """Return the name of the scratch file with the sums up to `depth`."""
    return f"{_SUMS_PREFIX}{depth}"


class Checkpoint:
    """Where a run reports its finished work.

    This class keeps the reports in memory only, which is enough for a result in memory or a cluster's task.
    """

    def __init__(self, history: History) -> None:
        self.history = history  # what earlier runs finished
        self.finished: list[Finished] = []  # what this run has finished

    def begin(self, job_key: JobKey, settings: str, tiling: Tiling, triangle: bool) -> None:
        """Record the start of a product's run, also of one that resumes."""
        self._append(records.TilesBegun(job_key, settings, tiling, triangle))

    def begin_passes(self, job_key: JobKey, is_transposed: bool) -> None:
        """Record the start of an SVD's run, also of one that resumes."""
        self._append(records.PassesBegun(job_key, is_transposed))

    def begin_conversion(self) -> None:
        """Record the start of a conversion, so that the next run may clear away what a kill leaves of it."""
        self._append(records.ConversionBegun())

    def record_finished(self, finished: Finished) -> None:
        """Report a rectangle whose files are durable."""
        self.finished.append(finished)

    def record_wrong(self, box: Box) -> None:
        """Record that whatever touches `box` has to be computed again."""
        self._append(records.BoxWrong(box))

    def flush(self, *, at_any_cost: bool = False) -> None:
        """Record the finished rectangles that have been held back, if that is cheap or `at_any_cost`."""

    def save_sums(self, sums: Array, depth: int, tiles: int) -> None:
        """Save the sums over k up to `depth`, which hold `tiles` more tiles than those saved before."""

    def saved_sums(self) -> Array | None:
        """Return the bytes of the sums that an earlier run saved, if there are any."""
        return None

    def _append(self, *new: records.Record) -> None:
        """Make records durable. Nothing outlives a checkpoint in memory, so it drops them."""


class Journal(Checkpoint):
    """A checkpoint that is stored beside the unfinished result.

    Work is recorded only after its bytes are durable, and after the inputs have been seen unchanged since.
    Where checking the inputs is slow, as for a zarr array of many chunks, records wait for the next check.
    """

    def __init__(
        self, history: History, result_store: ResultStore, require_same_inputs: Callable[[], None]
    ) -> None:
        super().__init__(history)
        self._result_store = result_store
        self._require_same_inputs = require_same_inputs
        self._lock = threading.RLock()
        self._recorded_count = 0  # how many of `finished` are in the stored journal
        self._start_time = time.monotonic()
        self._input_check_seconds = 0.0

    def record_finished(self, finished: Finished) -> None:
        super().record_finished(finished)
        self.flush()

    def flush(self, *, at_any_cost: bool = False) -> None:
        """Check the inputs and record the waiting rectangles, unless the checks have used up their time.

        All checks together may take a fixed time plus a share of the run so far. `at_any_cost` checks
        regardless.
        """
        with self._lock:
            now = time.monotonic()
            waiting = self.finished[self._recorded_count :]
            allowed_seconds = TUNING.input_check_seconds + _INPUT_CHECK_SHARE * (now - self._start_time)
            is_due = waiting and self._input_check_seconds <= allowed_seconds
            if not is_due and not at_any_cost:
                return
            self._require_same_inputs()
            self._input_check_seconds += time.monotonic() - now
            self._append(*(records.BoxFinished(box, manifest) for box, manifest in waiting))
            self._recorded_count += len(waiting)

    def save_sums(self, sums: Array, depth: int, tiles: int) -> None:
        """Write the sums to a new file, record it, and only then remove the older sums."""
        scratch = self._result_store.scratch
        key = sum_key(depth)
        data = sums.reshape(-1).view(np.uint8)
        self.flush(at_any_cost=True)
        scratch.write(key, data)
        file = manifest_entry_for(key, data, checksum=True, is_scratch=True)
        self._append(records.SumsSaved(depth, tiles, len(self.history.finished), file))
        for name in scratch.names():
            if name.startswith(_SUMS_PREFIX) and name != key:
                scratch.remove(name)

    def saved_sums(self) -> Array | None:
        depth = self.history.summed_depth
        return self._result_store.scratch.read(sum_key(depth)) if depth else None

    def _append(self, *new: records.Record) -> None:
        if not new:
            return
        lines = records.encode(new)
        with self._lock:
            self._result_store.journal.append(lines)
