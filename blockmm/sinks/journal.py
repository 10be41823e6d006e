"""The record of finished work. docs/operations.md gives its format."""

import json
import threading
import zlib
from dataclasses import dataclass, field
from typing import Any

from blockmm.errors import ResultExistsError
from blockmm.geometry import Box
from blockmm.planning.plan import LaneShape, Tiling
from blockmm.sinks.place import Place

VERSION = 1


@dataclass
class History:
    """What a journal says."""

    recipe: dict[str, Any] | None = None  # the inputs and options that decide the result's bytes
    chunks: tuple[int, int] | None = None
    settings: str | None = None  # the devices and budgets that `tiling` was made for
    tiling: Tiling | None = None
    finished: list[Box] = field(default_factory=list)
    summed_depth: int = 0  # the unfinished part of C has a stored sum over k up to here
    summed_tiles: int = 0

    @property
    def has_work(self) -> bool:
        return bool(self.finished or self.summed_depth)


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
        match json.loads(text):
            case {"version": version} if version != VERSION:
                raise ResultExistsError(
                    f"{name} was begun by a newer blockmm (journal version {version}): upgrade to go on"
                )
            case {
                "recipe": recipe,
                "settings": settings,
                "shape": shape,
                "chunks": chunks,
                "patch": patch,
                "span": span,
            }:
                history.recipe, history.settings, history.chunks = recipe, settings, (chunks[0], chunks[1])
                history.tiling = Tiling(LaneShape(*shape), history.chunks, (patch[0], patch[1]), span)
            case {"finished": bounds}:
                history.finished.append(_box(bounds))
            case {"summed": depth, "tiles": tiles}:
                history.summed_depth, history.summed_tiles = depth, history.summed_tiles + tiles
            case {"wrong": bounds}:
                history.finished = [box for box in history.finished if not box.overlap(_box(bounds)).area]
                history.summed_depth = history.summed_tiles = 0
    return history


class Journal:
    """Each record is appended only after the bytes that it speaks of are durable."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._lock = threading.Lock()

    def begin(self, recipe: dict[str, Any], settings: str, tiling: Tiling) -> None:
        """Starts each run, also one that resumes."""
        self._append({"version": VERSION, "recipe": recipe, "settings": settings, **tiling._asdict()})

    def record_finished(self, box: Box) -> None:
        self._append({"finished": _bounds(box)})

    def record_sum(self, depth: int, tiles: int) -> None:
        """The sum under `sum_key(depth)`, which holds `tiles` more than the last, replaces earlier ones."""
        self._append({"summed": depth, "tiles": tiles})
        for key in self._place.asides():
            if key.startswith("sum-") and int(key.removeprefix("sum-")) < depth:
                self._place.remove_aside(key)

    def record_wrong(self, box: Box) -> None:
        """Whatever touches `box` has to be computed again."""
        self._append({"wrong": _bounds(box)})

    def _append(self, record: dict[str, Any]) -> None:
        text = json.dumps(record, separators=(",", ":")).encode()
        with self._lock:
            # The newline comes first, so that it also ends a record that a crash tore.
            self._place.append_to_journal(b"\n%08x %s" % (zlib.crc32(text), text))
