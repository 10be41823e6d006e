"""Turns the journal's records into bytes and back. docs/stored-formats.md describes them.

Every stored name is spelt out here, so that renaming a class or a field elsewhere cannot change the format.

The journal is the log from which an interrupted run resumes. A job key (stored as "recipe") holds the inputs'
fingerprints and the options, and a manifest lists the sizes and checksums of files. A tiling is how C = A @ B
was cut up, and its lane shape gives the sizes of one device's buffers.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from blockmm.errors import ResultExistsError
from blockmm.planning.schedules import LaneShape, Tiling
from blockmm.store import old_formats
from blockmm.store.job_key import JobKey
from blockmm.store.manifest import ManifestEntry
from blockmm.util.geometry import Box

VERSION = 2


class TilesBegun(NamedTuple):
    """The start of a run that computes a product tile by tile."""

    job_key: JobKey
    settings: str  # the devices and budgets that `tiling` was made for
    tiling: Tiling
    is_triangular: bool  # whether only the tiles on and above the diagonal are computed


class PassesBegun(NamedTuple):
    """The start of a run that computes an SVD."""

    job_key: JobKey
    is_transposed: bool  # whether its passes run over the matrix's transpose


class ConversionBegun(NamedTuple):
    """The start of a conversion. It cannot resume, so the record only marks its chunks as blockmm's."""


class BoxFinished(NamedTuple):
    """A rectangle of C whose files are durable."""

    box: Box
    manifest: list[ManifestEntry] | None  # None in version 1


class SumsSaved(NamedTuple):
    """A saved sum of C over the first part of the inner dimension k, or an SVD's saved basis."""

    depth: int  # how far along k the sum reaches, or the number of an SVD's passes
    tiles: int  # how many tiles it holds beyond the sum that was saved before it
    finished_before: int  # how many rectangles were finished when the run began; the sum leaves them out
    file: ManifestEntry | None  # None in version 1


class BoxWrong(NamedTuple):
    """A rectangle of C that must be computed again, with whatever touches it."""

    box: Box


Record = TilesBegun | PassesBegun | ConversionBegun | BoxFinished | SumsSaved | BoxWrong


def encode(records: Iterable[Record]) -> bytes:
    """Return one line for each record: a CRC-32, a space and JSON."""
    texts = [json.dumps(_encode_record(record), separators=(",", ":")).encode() for record in records]
    # The newline comes first, so that it also ends a record that a crash tore.
    return b"".join(b"\n%08x %s" % (zlib.crc32(text), text) for text in texts)


def decode(content: bytes, name: str) -> Iterator[Record]:
    """Yield the records in the journal of the result called `name`.

    A line that fails its checksum is dropped, which at worst repeats the work that it spoke of.
    """
    for line in content.splitlines():
        checksum, _, text = line.partition(b" ")
        if not text or checksum != b"%08x" % zlib.crc32(text):
            continue
        fields = json.loads(text)
        if fields.get("version", VERSION) > VERSION:
            raise ResultExistsError(
                f"{name} was begun by a newer blockmm (journal version {fields['version']}): upgrade to go on"
            )
        record = _decode_record(old_formats.upgrade_record(fields))
        if record is not None:
            yield record


def _encode_record(record: Record) -> dict[str, Any]:
    match record:
        case TilesBegun():
            return {
                "version": VERSION,
                "recipe": record.job_key,
                "settings": record.settings,
                "lane": _encode_lane(record.tiling.shape),
                "chunks": record.tiling.chunks,
                "tile_depth": record.tiling.tile_depth,
                "triangle": record.is_triangular,
            }
        case PassesBegun():
            return {"version": VERSION, "recipe": record.job_key, "transposed": record.is_transposed}
        case ConversionBegun():
            return {"version": VERSION, "converting": True}
        case BoxFinished():
            assert record.manifest is not None
            return {"finished": _encode_box(record.box), "files": [*map(_encode_entry, record.manifest)]}
        case SumsSaved():
            assert record.file is not None
            return {
                "summed": record.depth,
                "tiles": record.tiles,
                "after": record.finished_before,
                "file": _encode_entry(record.file),
            }
        case BoxWrong():
            return {"wrong": _encode_box(record.box)}


def _decode_record(fields: dict[str, Any]) -> Record | None:
    """Return the record that `fields` describe, or None if it is of an unknown kind."""
    match fields:
        case {"recipe": job_key, "settings": settings, "lane": lane, "chunks": [rows, columns]}:
            tiling = Tiling(shape=_decode_lane(lane), chunks=(rows, columns), tile_depth=fields["tile_depth"])
            return TilesBegun(job_key, settings, tiling, fields["triangle"])
        case {"recipe": job_key, "transposed": is_transposed}:
            return PassesBegun(job_key, is_transposed)
        case {"converting": True}:
            return ConversionBegun()
        case {"finished": bounds}:
            manifest = [*map(_decode_entry, fields["files"])] if "files" in fields else None
            return BoxFinished(_decode_box(bounds), manifest)
        case {"summed": depth, "tiles": tiles}:
            file = _decode_entry(fields["file"]) if "file" in fields else None
            return SumsSaved(depth, tiles, fields.get("after", 0), file)
        case {"wrong": bounds}:
            return BoxWrong(_decode_box(bounds))
    return None


def _encode_lane(lane: LaneShape) -> dict[str, Any]:
    return {
        "rows": lane.rows,
        "depth": lane.depth,
        "columns": lane.columns,
        "strip_rows": lane.strip_rows,
        "accumulators": lane.accumulators,
        "stationary": lane.stationary,
        "is_fused": lane.is_fused,
    }


def _decode_lane(fields: dict[str, Any]) -> LaneShape:
    """Rebuild a lane shape. The last two fields have defaults, since older journals may lack them."""
    return LaneShape(
        rows=fields["rows"],
        depth=fields["depth"],
        columns=fields["columns"],
        strip_rows=fields["strip_rows"],
        accumulators=fields["accumulators"],
        stationary=fields.get("stationary"),
        is_fused=fields.get("is_fused", False),
    )


def _encode_entry(entry: ManifestEntry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "is_scratch": entry.is_scratch,
        "size": entry.size,
        "sample": entry.sample,
        "checksum": entry.checksum,
    }


def _decode_entry(fields: dict[str, Any]) -> ManifestEntry:
    return ManifestEntry(
        name=fields["name"],
        is_scratch=fields["is_scratch"],
        size=fields["size"],
        sample=fields["sample"],
        checksum=fields["checksum"],
    )


def _encode_box(box: Box) -> list[int]:
    return [box.rows.start, box.rows.stop, box.columns.start, box.columns.stop]


def _decode_box(bounds: list[int]) -> Box:
    top, bottom, left, right = bounds
    return Box(range(top, bottom), range(left, right))
