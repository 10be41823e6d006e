"""How fast the inputs can be read and the result written: from the record, or else from a short probe."""

import hashlib
import math
import os
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blockmm.devices import calibration_cache
from blockmm.errors import BlockmmError, log
from blockmm.matrix.queries import array_for_reading, can_be_mapped, locations_of, preparing_bytes
from blockmm.matrix.source import Source
from blockmm.planning.layout import Access, StorageLayout
from blockmm.planning.machine import Machine
from blockmm.planning.memory import most_readers
from blockmm.store.destination import Destination
from blockmm.util import page_cache, system
from blockmm.util.geometry import Box, ceil_div
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes

_OBJECT_STORE_RATE = 0.2e9
_PROBE_SECONDS = 0.15
_FIRST_PIECE, _LARGEST_PIECE = 1 << 20, 16 << 20


def _volume(location: Path | str) -> str:
    if isinstance(location, str):
        return "/".join(location.split("/")[:3])
    path = Path(os.path.realpath(location))
    mount = next((folder for folder in (path, *path.parents) if os.path.ismount(folder)), path.anchor)
    return f"{socket.gethostname()}:{mount}"


def _is_plain(source: Source) -> bool:
    return source.layout == StorageLayout("file")


def reading_name(source: Source) -> str | None:
    """Its part of the record. Plain files are as fast as their disk; what is decoded has its own rate."""
    if (
        not locations_of(source)
        or source.layout.medium == "memory"
        or source.nbytes < TUNING.min_bytes_to_measure
    ):
        return None
    if _is_plain(source):
        return f"storage {_volume(locations_of(source)[0])}"
    which = socket.gethostname(), locations_of(source)[0], source.shape, source.layout
    return f"matrix {hashlib.sha256(repr(which).encode(errors='replace')).hexdigest()[:16]}"


def writing_name(destination: Destination) -> tuple[str, str] | None:
    """Its part of the record, and its fact there."""
    if destination.result_store is None:
        return None
    fact = " ".join(filter(None, ["write", destination.options.get("compressor")]))
    return f"storage {_volume(destination.result_store.location)}", fact


def write_rate(destination: Destination) -> float:
    """Nothing is written to find out, so until a run has shown it, it is taken to be the rate of reading."""
    if not (name := writing_name(destination)) or not destination.result_store:
        return Machine.write_rate
    facts, is_remote = calibration_cache.recall(name[0]), isinstance(destination.result_store.location, str)
    usual = _OBJECT_STORE_RATE if is_remote else Machine.write_rate
    return float(facts.get(name[1]) or facts.get("write") or facts.get("read") or usual)


def access(
    source: Source, machine: Machine, *, may_stay_cached: bool, may_map: bool, is_reread: bool
) -> Access:
    if (name := reading_name(source)) is None:
        return Access()
    if not preparing_bytes(source):
        files = [Path(path) for path in locations_of(source)[:: ceil_div(len(locations_of(source)), 4)]]
        if may_stay_cached and _is_plain(source):
            is_mappable = may_map and can_be_mapped(source)
            # Mapping brings a file into the cache, which is worth a slower first pass if more will follow.
            if (is_reread and is_mappable) or all(map(page_cache.holds, files)):
                # Each core may have a lane, and each lane a window on either operand.
                window = machine.host_memory // (2 * machine.cores)
                return Access(is_cached=True, can_be_mapped=is_mappable, max_partial_window=window)
        if "read" not in calibration_cache.recall(name) and (rate := _probe(source, machine)):
            log.info("%s is read at %s a second", source.name, format_bytes(rate))
            calibration_cache.remember(name, {"read": rate})
    return Access(calibration_cache.recall(name).get("read"))


def _probe(source: Source, machine: Machine) -> float | None:
    """Threads read pieces from random places, larger each time while time is left."""
    storage, item, chance = source.layout, source.dtype.itemsize, random.Random()
    per_entry, chunk = item + storage.scratch_per_entry, math.prod(storage.chunk)
    room = min(machine.host_memory // 2, source.nbytes // 2)
    threads = min(most_readers(machine), room // (max(chunk, _FIRST_PIECE // item) * per_entry))
    if not threads or chunk * item > 2 * _LARGEST_PIECE:
        return None
    most = max(chunk, min(_LARGEST_PIECE // item, room // threads // per_entry))
    start = time.perf_counter()

    def read(_: int) -> float:
        buffer, entries, done = system.allocate_for_reading(most * item), _FIRST_PIECE // item, 0
        while (spent := time.perf_counter() - start) < _PROBE_SECONDS or not done:
            top, left = (chance.randrange(side) for side in source.shape)
            left = 0 if source.shape[1] <= entries else left - left % storage.chunk[1]
            rest = Box(range(top - top % storage.chunk[0], source.shape[0]), range(left, source.shape[1]))
            piece = next(storage.pieces(rest, min(entries, most)))
            source.read(piece, array_for_reading(source, buffer, piece))
            done += piece.area * item
            entries = min(most, entries * (2 if spent < _PROBE_SECONDS / 4 else 1))
            if done * threads > source.nbytes:
                break
        return done

    try:
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(read, range(threads))) / (time.perf_counter() - start)
    except BlockmmError:
        return None  # The run will say what is wrong, if it needs that part.
