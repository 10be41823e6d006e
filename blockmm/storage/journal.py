"""The record of finished work. docs/operations.md gives its format."""

import json
import threading
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from blockmm.dtypes import Array
from blockmm.errors import ResultExistsError
from blockmm.geometry import Box
from blockmm.planning.schedules import LaneShape, Tiling
from blockmm.storage.place import Place

VERSION = 1


@dataclass
class History:
    """What a journal says."""

    recipe: dict[str, Any] | None = None  # the inputs and options that decide the result's bytes
    chunks: tuple[int, int] | None = None
    settings: str | None = None  # the devices and budgets that `tiling` was made for
    tiling: Tiling | None = None
    triangle: bool | None = None  # whether finished rectangles stand for their mirror images too
    finished: list[Box] = field(default_factory=list)
    summed_depth: int = 0  # the unfinished part of C has a stored sum over k up to here
    summed_tiles: int = 0

    @property
    def has_work(self) -> bool:
        return bool(self.finished or self.summed_depth)


def _sum_key(depth: int) -> str:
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
        match json.loads(text):
            case {"version": version} if version != VERSION:
                raise ResultExistsError(
                    f"{name} was begun by a newer blockmm (journal version {version}): upgrade to go on"
                )
            case {
                "recipe": recipe,
                "settings": settings,
                "shape": shape,
                "chunks": [rows, columns],
            } as record:
                history.recipe, history.settings, history.chunks = recipe, settings, (rows, columns)
                history.tiling = Tiling(LaneShape(*shape), history.chunks, record["span"])
                history.triangle = record.get("triangle", recipe["options"]["triangle"])
            case {"finished": bounds}:
                history.finished.append(_box(bounds))
            case {"summed": depth, "tiles": tiles}:
                history.summed_depth, history.summed_tiles = depth, history.summed_tiles + tiles
            case {"wrong": bounds}:
                history.finished = [box for box in history.finished if not box.overlap(_box(bounds)).area]
                history.summed_depth = history.summed_tiles = 0
    return history


class Checkpoint:
    """What is finished. This keeps it in memory, which is enough for a result there or a cluster's task."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.finished: list[Box] = []

    def begin(self, recipe: dict[str, Any], settings: str, tiling: Tiling, triangle: bool) -> None:
        """Starts each run, also one that resumes."""

    def record_finished(self, box: Box) -> None:
        self.finished.append(box)

    def record_wrong(self, box: Box) -> None:
        """Whatever touches `box` has to be computed again."""

    def save_sums(self, sums: Array, depth: int, tiles: int) -> None:
        """Keep the sums over k up to `depth`, which hold `tiles` more than the last."""

    def saved_sums(self) -> Array | None:
        """Their bytes, if the history has any."""
        return None


class Journal(Checkpoint):
    """Each record is appended only after the bytes that it speaks of are durable."""

    def __init__(self, history: History, place: Place) -> None:
        super().__init__(history)
        self._place = place
        self._lock = threading.Lock()

    def begin(self, recipe: dict[str, Any], settings: str, tiling: Tiling, triangle: bool) -> None:
        layout = {
            "shape": tiling.shape,
            "chunks": tiling.chunks,
            "span": tiling.tile_depth,
            "triangle": triangle,
        }
        self._append({"version": VERSION, "recipe": recipe, "settings": settings, **layout})

    def record_finished(self, box: Box) -> None:
        self._append({"finished": _bounds(box)})

    def save_sums(self, sums: Array, depth: int, tiles: int) -> None:
        scratch = self._place.scratch
        scratch.write(_sum_key(depth), sums.reshape(-1).view(np.uint8))
        self._append({"summed": depth, "tiles": tiles})
        for key in scratch.names():
            if key.startswith("sum-") and key != _sum_key(depth):
                scratch.remove(key)

    def saved_sums(self) -> Array | None:
        depth = self.history.summed_depth
        return self._place.scratch.read(_sum_key(depth)) if depth else None

    def record_wrong(self, box: Box) -> None:
        self._append({"wrong": _bounds(box)})

    def _append(self, record: dict[str, Any]) -> None:
        text = json.dumps(record, separators=(",", ":")).encode()
        with self._lock:
            # The newline comes first, so that it also ends a record that a crash tore.
            self._place.journal.append(b"\n%08x %s" % (zlib.crc32(text), text))
