"""A selection whose out is a table. It is computed as a zarr group among the unfinished work first."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from blockmm import earlier, system
from blockmm.dtypes import Array
from blockmm.errors import InputError, log, storage_errors
from blockmm.execute import execute, require_unrelated
from blockmm.labels import outline
from blockmm.options import Options
from blockmm.product import Product, recipe_digest
from blockmm.results.selections import Selected, TopK
from blockmm.results.tables import read_table, require_writable, write_table
from blockmm.runtime.base import Runtime
from blockmm.sources.raw import file_fingerprint
from blockmm.stats import Stats, Tally
from blockmm.storage.folder import Folder
from blockmm.storage.npy import attach_provenance
from blockmm.storage.opening import place_at, refuse_zarr_options

_BYTES_PER_ENTRY = 2000  # of the budget, so that a part and its text take a small share


def tabulate(product_at: Callable[[Path], Product], out: Any, runtime: Runtime, options: Options) -> Selected:
    place = place_at(out)
    if not isinstance(place, Folder):
        raise InputError(f"{place.name} is on an object store, where only zarr is written")
    refuse_zarr_options(options, "a table")
    require_writable(place.name, ending := Path(out).suffix.lower())
    product = product_at(place.inner("selection", is_lasting=True))
    require_unrelated(place, [*product.operands.values()], options)
    made, digest = place.provenance() or {}, recipe_digest(product.recipe())
    is_complete = (
        digest and made.get("recipe") == digest and made.get("stored") == file_fingerprint(place.location)
    )
    if is_complete and not options.overwrite and not options.verify:
        log.warning("%s is already complete, from the same inputs and options", place.name)
        place.tidy()
        return replace(read_table(place.location, made), labels=product.labels, stats=Stats.of(Tally(), 0, 0))
    replaces = bool(options.overwrite or is_complete)
    place.require_replaceable(replaces)
    with place.claimed():
        try:
            is_ours = earlier.find_result(product, product.recipe()) is not earlier.Stored.ABSENT
            result = execute(product, runtime, replace(options, overwrite=options.overwrite and not is_ours))
            with storage_errors(f"write to {place.name}"):
                result = _written(result, place, ending, max(64, runtime.host_budget // _BYTES_PER_ENTRY))
                attach_provenance(
                    place.work, result.provenance | {"labels": {"sides": outline(result.labels)}}
                )
            place.publish(replaces)
        finally:
            place.work.unlink(missing_ok=True)
            if not digest:
                place.discard_inner()
    return replace(result, location=place.location)


def _written(result: Selected, place: Folder, ending: str, entries: int) -> Selected:
    """The zarr group goes when the table is published, so the result keeps its arrays in nameless files."""
    members = {"indices": "column"} if isinstance(result, TopK) else {"rows": "row", "columns": "column"}
    members["values"] = "value"
    with ExitStack() as held:
        files = {
            name: held.enter_context(tempfile.TemporaryFile(dir=place.location.parent)) for name in members
        }

        def copied() -> Iterator[dict[str, Array]]:
            for part in result.parts(min(entries, 1 << 20)):
                for name, column in members.items():
                    files[name].write(np.ascontiguousarray(part[column]).data)
                yield part

        write_table(result, copied(), place.work, ending)
        with place.work.open("rb") as file:
            system.flush(file.fileno())
        arrays: dict[str, Any] = {}
        for name, copy in files.items():
            copy.flush()
            like = getattr(result, name)
            arrays[name] = (
                np.asarray(np.memmap(copy, like.dtype, "r", shape=like.shape)) if like.size else like[...]
            )
    return replace(result, **arrays)
