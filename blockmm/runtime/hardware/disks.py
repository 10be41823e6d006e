"""Find how fast the inputs can be read and the result written, from the calibration cache or a probe.

The *calibration cache* keeps measured rates between runs, by a key for the disk or the matrix, and a name
such as "read". A *probe* times a few reads. All rates are in bytes a second.
"""

import hashlib
import math
import os
import random
import shutil
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from blockmm.devices import calibration_cache
from blockmm.errors import BlockmmError, log
from blockmm.matrix.queries import (
    array_for_reading,
    can_be_mapped,
    is_plain_file,
    locations_of,
    preparing_bytes,
)
from blockmm.matrix.source import Source
from blockmm.matrix.view import View
from blockmm.planning.layout import Access, Scratch
from blockmm.planning.machine import Machine
from blockmm.planning.memory import max_readers
from blockmm.store.destination import Destination
from blockmm.util import page_cache, system
from blockmm.util.geometry import Box, ceil_div
from blockmm.util.tuning import TUNING
from blockmm.util.units import format_bytes

_OBJECT_STORE_RATE = 0.2e9  # assumed until a run has measured it
_IN_MEMORY = ("tmpfs", "ramfs")  # the file systems whose files take RAM
_PROBE_SECONDS = 0.15
_FIRST_PIECE_BYTES = 1 << 20
_LARGEST_PIECE_BYTES = 16 << 20
_SAMPLED_FILES = 4  # of a source with many, to tell whether it is in the page cache


def reading_key(source: Source) -> str | None:
    """Return the key of a source's read rate in the calibration cache, or None if it is not worth one.

    Plain files are as fast as their disk, and share its key. Anything that is decoded has a key of its own.
    """
    locations = locations_of(source)
    if not locations or source.layout.medium == "memory" or source.nbytes < TUNING.min_bytes_to_measure:
        return None
    if is_plain_file(source):
        return _volume_key(locations[0])
    identity = socket.gethostname(), locations[0], source.shape, source.layout
    return f"matrix {hashlib.sha256(repr(identity).encode(errors='replace')).hexdigest()[:16]}"


def writing_key(destination: Destination) -> tuple[str, str] | None:
    """Return the key of a stored result's disk in the calibration cache, and the name of its rate there."""
    if destination.result_store is None:
        return None
    compressor = destination.options.get("compressor")
    rate_name = f"write {compressor}" if compressor else "write"
    return _volume_key(destination.result_store.location), rate_name


def write_rate(destination: Destination) -> float:
    """Return the bytes a second at which a result can be written.

    Nothing is written to find out. So until a run has shown it, it is taken to be the rate of reading.
    """
    key_and_name = writing_key(destination)
    if not key_and_name or not destination.result_store:
        return Machine.write_rate
    key, rate_name = key_and_name
    rates = calibration_cache.recall(key)
    is_remote = isinstance(destination.result_store.location, str)
    usual = _OBJECT_STORE_RATE if is_remote else Machine.write_rate
    return float(rates.get(rate_name) or rates.get("write") or rates.get("read") or usual)


def temporary_space(storage_rate: float | None) -> Scratch | None:
    """Describe the temporary folder, unless it lies in RAM, where a file would escape the budget."""
    folder = Path(tempfile.gettempdir())
    in_memory = {each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype in _IN_MEMORY}
    if _mount_of(folder) in in_memory:
        return None
    rates = calibration_cache.recall(_volume_key(folder))
    read = storage_rate or rates.get("read") or Machine.disk_rate
    write = storage_rate or rates.get("write") or rates.get("read") or Machine.write_rate
    return Scratch(folder, shutil.disk_usage(folder).free, read, write)


def access(
    source: Source, machine: Machine, *, may_stay_cached: bool, may_map: bool, is_reread: bool
) -> Access:
    """Find out whether a source is in the page cache and can be mapped, or else how fast it is read.

    `may_stay_cached` says that the page cache has room for the inputs, `may_map` that the run can multiply
    straight from mapped files, and `is_reread` that the source will be read many times.
    """
    key = reading_key(source)
    if key is None:
        return Access()
    # A source that has yet to be loaded cannot be probed.
    if not preparing_bytes(source):
        if may_stay_cached and is_plain_file(source):
            is_mappable = may_map and can_be_mapped(source)
            # Mapping brings a file into the cache, which is worth a slower first pass if more will follow.
            if (is_reread and is_mappable) or _is_in_page_cache(source):
                # Each core may have a part of both operands mapped at once, and all must fit the budget.
                window = machine.host_memory // (2 * machine.cores)
                return Access(is_cached=True, can_be_mapped=is_mappable, max_partial_window=window)
        if "read" not in calibration_cache.recall(key) and (rate := probe_read_rate(source, machine)):
            log.info("%s is read at %s a second", source.name, format_bytes(rate))
            calibration_cache.remember(key, {"read": rate})
    return Access(calibration_cache.recall(key).get("read"))


def view_rate(view: Source, machine: Machine) -> float | None:
    """Measure how fast a subset or a transform of a source is read, if it is ready and not too small.

    There is no end to the views of one file, so these rates are not put in the calibration cache.
    """
    if not isinstance(view, View) or view.source.nbytes < TUNING.min_bytes_to_measure or not view.nbytes:
        return None
    rate = None if preparing_bytes(view) else probe_read_rate(view, machine)
    if rate:
        log.info("this view of %s is read at %s a second", view.name, format_bytes(rate))
    return rate


def _volume_key(location: Path | str) -> str:
    """Return the key of the mounted file system that holds a path, or of the bucket that holds a URL."""
    if isinstance(location, str):
        return "storage " + "/".join(location.split("/")[:3])
    return f"storage {socket.gethostname()}:{_mount_of(location)}"


def _mount_of(location: Path) -> str:
    path = Path(os.path.realpath(location))
    return str(next((folder for folder in (path, *path.parents) if os.path.ismount(folder)), path.anchor))


def _is_in_page_cache(source: Source) -> bool:
    locations = locations_of(source)
    sampled = locations[:: ceil_div(len(locations), _SAMPLED_FILES)]
    return all(page_cache.is_mostly_cached(Path(location)) for location in sampled)


def probe_read_rate(source: Source, machine: Machine) -> float | None:
    """Measure the bytes a second at which several threads read pieces from random places in a source.

    It returns None if memory is too short for that, or a chunk too large.
    """
    item_bytes = source.dtype.itemsize
    memory_per_entry = item_bytes + source.layout.scratch_per_entry
    chunk_entries = math.prod(source.layout.chunk)
    first_entries = _FIRST_PIECE_BYTES // item_bytes
    # The threads' buffers together take at most half of the budget, and half of the source's size.
    affordable_entries = min(machine.host_memory, source.nbytes) // 2 // memory_per_entry
    threads = min(max_readers(machine), affordable_entries // max(chunk_entries, first_entries))
    if not threads or chunk_entries * item_bytes > 2 * _LARGEST_PIECE_BYTES:
        return None
    max_entries = max(chunk_entries, min(_LARGEST_PIECE_BYTES // item_bytes, affordable_entries // threads))
    chance = random.Random()
    start = time.perf_counter()

    def read_for_a_while(_: int) -> int:
        buffer = system.allocate_for_reading(max_entries * item_bytes)
        entries = first_entries
        bytes_read = 0
        while (spent := time.perf_counter() - start) < _PROBE_SECONDS or not bytes_read:
            piece = _random_piece(source, min(entries, max_entries), chance)
            source.read(piece, array_for_reading(source, buffer, piece))
            bytes_read += piece.area * item_bytes
            if bytes_read * threads > source.nbytes:  # Further reads would mostly repeat earlier ones.
                break
            # Pieces grow only early on, so that a slow disk does not make the probe long.
            if spent < _PROBE_SECONDS / 4:
                entries = min(max_entries, 2 * entries)
        return bytes_read

    try:
        with ThreadPoolExecutor(threads) as pool:
            total_bytes = sum(pool.map(read_for_a_while, range(threads)))
            return total_bytes / (time.perf_counter() - start)
    except BlockmmError:
        return None  # The run will say what is wrong, if it needs that part.


def _random_piece(source: Source, entries: int, chance: random.Random) -> Box:
    """Choose a piece of about `entries` that starts at a chunk's corner, and has whole rows if they fit."""
    height, width = source.shape
    chunk_height, chunk_width = source.layout.chunk
    top = chance.randrange(height) // chunk_height * chunk_height
    left = 0 if width <= entries else chance.randrange(width) // chunk_width * chunk_width
    return next(source.layout.pieces(Box(range(top, height), range(left, width)), entries))
