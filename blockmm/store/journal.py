"""The record of finished work. docs/operations.md gives its format."""

import json
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from blockmm.errors import ResultExistsError
from blockmm.planning.schedules import LaneShape, Tiling
from blockmm.store.manifest import ManifestEntry, manifest_entry_for
from blockmm.store.result_store import ResultStore
from blockmm.util.dtypes import Array
from blockmm.util.geometry import Box
from blockmm.util.tuning import TUNING

VERSION = 2
# Checking the inputs before each record may take this share of the run.
_LOOKING_SHARE = 0.01


class Finished(NamedTuple):
    """A rectangle of C that need never be computed again, while these files are whole."""

    box: Box
    manifest: list[ManifestEntry]


@dataclass
class History:
    """What a journal says. Version 1 kept no receipts, for which None stands."""

    job_key: dict[str, Any] | None = None  # the inputs and options that decide the result's bytes
    chunks: tuple[int, int] | None = None
    settings: str | None = None  # the devices and budgets that `tiling` was made for
    tiling: Tiling | None = None
    triangle: bool | None = None  # whether finished rectangles stand for their mirror images too
    finished: dict[Box, list[ManifestEntry] | None] = field(default_factory=dict)
    summed_depth: int = 0  # the unfinished part of C has a stored sum over k up to here
    summed_tiles: int = 0
    sums: ManifestEntry | None = None
    # For an SVD the sums are a basis and its images, and the depth counts passes over this side.
    is_transposed: bool = False

    @property
    def has_work(self) -> bool:
        return bool(self.finished or self.summed_depth)

    def forget(self, wrong: Box) -> None:
        """Whatever touches a rectangle; and the sums, which do not cover what was finished."""
        self.finished = {box: files for box, files in self.finished.items() if not box.overlap(wrong).area}
        self.summed_depth, self.summed_tiles, self.sums = 0, 0, None


def sum_key(depth: int) -> str:
    return f"sum-{depth}"


def _bounds(box: Box) -> list[int]:
    return [box.rows.start, box.rows.stop, box.columns.start, box.columns.stop]


def _box(bounds: list[int]) -> Box:
    return Box(range(*bounds[:2]), range(*bounds[2:]))


def parse_journal(content: bytes, name: str) -> History:
    """A record that fails its checksum is dropped, which at worst repeats the work that it spoke of."""
    history = History()
    for line in content.splitlines():
        checksum, _, text = line.partition(b" ")
        if not text or checksum != b"%08x" % zlib.crc32(text):
            continue
        match record := json.loads(text):
            case {"version": version} if version > VERSION:
                raise ResultExistsError(
                    f"{name} was begun by a newer blockmm (journal version {version}): upgrade to go on"
                )
            case {"version": version, "recipe": job_key, "settings": settings, "chunks": [rows, columns]}:
                history.job_key, history.settings, history.chunks = job_key, settings, (rows, columns)
                if version == 1:
                    history.tiling = Tiling(LaneShape(*record["shape"]), history.chunks, record["span"])
                    history.triangle = job_key["options"]["triangle"]
                else:
                    history.tiling = Tiling(LaneShape(**record["lane"]), history.chunks, record["tile_depth"])
                    history.triangle = record["triangle"]
            case {"version": _, "recipe": job_key, "transposed": is_transposed}:
                history.job_key, history.is_transposed = job_key, is_transposed
            case {"finished": bounds}:
                files = record.get("files")
                history.finished[_box(bounds)] = (
                    None if files is None else [ManifestEntry(**each) for each in files]
                )
            # Sums leave out what was finished, and so are of no use if a record of that has been lost.
            case {"summed": depth, "tiles": tiles} if record.get("after", 0) <= len(history.finished):
                history.summed_depth, history.summed_tiles = depth, history.summed_tiles + tiles
                history.sums = ManifestEntry(**record["file"]) if "file" in record else None
            case {"wrong": bounds}:
                history.forget(_box(bounds))
    return history


class Checkpoint:
    """What is finished. This keeps it in memory, which is enough for a result there or a cluster's task."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.finished: list[Finished] = []

    def begin(self, job_key: dict[str, Any], settings: str, tiling: Tiling, triangle: bool) -> None:
        """Starts each run, also one that resumes."""

    def begin_passes(self, job_key: dict[str, Any], is_transposed: bool) -> None:
        """The same for an SVD."""

    def record_finished(self, finished: Finished) -> None:
        self.finished.append(finished)

    def record_wrong(self, box: Box) -> None:
        """Whatever touches `box` has to be computed again."""

    def flush(self, *, at_any_cost: bool = False) -> None:
        """Record what has been held back."""

    def save_sums(self, sums: Array, depth: int, tiles: int) -> None:
        """Keep the sums over k up to `depth`, which hold `tiles` more than the last."""

    def saved_sums(self) -> Array | None:
        """Their bytes, if the history has any."""
        return None


class Journal(Checkpoint):
    """A record is appended only after its bytes are durable, and the inputs have been seen unchanged since.

    Where looking at the inputs is slow, as with a zarr array of many chunks, records wait for the next look.
    """

    def __init__(
        self, history: History, result_store: ResultStore, require_same_inputs: Callable[[], None]
    ) -> None:
        super().__init__(history)
        self._result_store, self._require_same_inputs = result_store, require_same_inputs
        self._lock = threading.RLock()
        self._recorded, self._started, self._looking = 0, time.monotonic(), 0.0

    def begin(self, job_key: dict[str, Any], settings: str, tiling: Tiling, triangle: bool) -> None:
        layout = {
            "lane": tiling.shape._asdict(),
            "chunks": tiling.chunks,
            "tile_depth": tiling.tile_depth,
            "triangle": triangle,
        }
        self._append({"version": VERSION, "recipe": job_key, "settings": settings, **layout})

    def begin_passes(self, job_key: dict[str, Any], is_transposed: bool) -> None:
        self._append({"version": VERSION, "recipe": job_key, "transposed": is_transposed})

    def record_finished(self, finished: Finished) -> None:
        super().record_finished(finished)
        self.flush()

    def flush(self, *, at_any_cost: bool = False) -> None:
        with self._lock:
            now, waiting = time.monotonic(), self.finished[self._recorded :]
            is_due = waiting and self._looking <= TUNING.input_check_seconds + _LOOKING_SHARE * (
                now - self._started
            )
            if not is_due and not at_any_cost:
                return
            self._require_same_inputs()
            self._looking += time.monotonic() - now
            self._append(
                *({"finished": _bounds(box), "files": [r._asdict() for r in files]} for box, files in waiting)
            )
            self._recorded += len(waiting)

    def save_sums(self, sums: Array, depth: int, tiles: int) -> None:
        scratch, key, data = self._result_store.scratch, sum_key(depth), sums.reshape(-1).view(np.uint8)
        self.flush(at_any_cost=True)
        scratch.write(key, data)
        manifest_entry = manifest_entry_for(key, data, checksum=True, is_scratch=True)._asdict()
        self._append(
            {"summed": depth, "tiles": tiles, "after": len(self.history.finished), "file": manifest_entry}
        )
        for name in scratch.names():
            if name.startswith("sum-") and name != key:
                scratch.remove(name)

    def saved_sums(self) -> Array | None:
        depth = self.history.summed_depth
        return self._result_store.scratch.read(sum_key(depth)) if depth else None

    def record_wrong(self, box: Box) -> None:
        self._append({"wrong": _bounds(box)})

    def _append(self, *records: dict[str, Any]) -> None:
        texts = [json.dumps(record, separators=(",", ":")).encode() for record in records]
        with self._lock:
            if texts:
                # The newline comes first, so that it also ends a record that a crash tore.
                self._result_store.journal.append(
                    b"".join(b"\n%08x %s" % (zlib.crc32(text), text) for text in texts)
                )
