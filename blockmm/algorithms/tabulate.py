"""A selection whose out is a table. It is computed as a zarr group among the unfinished work first."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from blockmm import resume
from blockmm.errors import InputError, log, storage_errors
from blockmm.execute import execute, require_unrelated
from blockmm.formats.raw import file_fingerprint
from blockmm.matrix.labels import outline
from blockmm.options import Options
from blockmm.product import Product, job_key_digest
from blockmm.results.selections import Selected, TopK
from blockmm.results.stats import Stats, Tally
from blockmm.results.tables import read_table, require_writable, write_table
from blockmm.runtime.base import Runtime
from blockmm.store.folder import Folder
from blockmm.store.npy import attach_provenance
from blockmm.store.opening import refuse_zarr_options, result_store_at
from blockmm.util import system
from blockmm.util.dtypes import Array

_BYTES_PER_ENTRY = 2000  # of the budget, so that a part and its text take a small share


def tabulate(product_at: Callable[[Path], Product], out: Any, runtime: Runtime, options: Options) -> Selected:
    result_store = result_store_at(out)
    if not isinstance(result_store, Folder):
        raise InputError(f"{result_store.name} is on an object store, where only zarr is written")
    refuse_zarr_options(options, "a table")
    require_writable(result_store.name, ending := Path(out).suffix.lower())
    product = product_at(result_store.inner("selection", is_lasting=True))
    require_unrelated(result_store, [*product.operands.values()], options)
    made, digest = result_store.provenance() or {}, job_key_digest(product.job_key())
    is_complete = (
        digest
        and made.get("recipe") == digest
        and made.get("stored") == file_fingerprint(result_store.location)
    )
    if is_complete and not options.overwrite and not options.verify:
        log.warning("%s is already complete, from the same inputs and options", result_store.name)
        result_store.tidy()
        return replace(
            read_table(result_store.location, made), labels=product.labels, stats=Stats.of(Tally(), 0, 0)
        )
    replaces = bool(options.overwrite or is_complete)
    result_store.require_replaceable(replaces)
    with result_store.claimed():
        try:
            is_ours = resume.find_result(product, product.job_key()) is not resume.Stored.ABSENT
            result = execute(product, runtime, replace(options, overwrite=options.overwrite and not is_ours))
            with storage_errors(f"write to {result_store.name}"):
                result = _written(
                    result, result_store, ending, max(64, runtime.budget.total_bytes // _BYTES_PER_ENTRY)
                )
                attach_provenance(
                    result_store.work, result.provenance | {"labels": {"sides": outline(result.labels)}}
                )
            result_store.publish(replaces)
        finally:
            result_store.work.unlink(missing_ok=True)
            if not digest:
                result_store.discard_inner()
    return replace(result, location=result_store.location)


def _written(result: Selected, result_store: Folder, ending: str, entries: int) -> Selected:
    """The zarr group goes when the table is published, so the result keeps its arrays in nameless files."""
    members = {"indices": "column"} if isinstance(result, TopK) else {"rows": "row", "columns": "column"}
    members["values"] = "value"
    with ExitStack() as held:
        files = {
            name: held.enter_context(tempfile.TemporaryFile(dir=result_store.location.parent))
            for name in members
        }

        def copied() -> Iterator[dict[str, Array]]:
            for part in result.parts(min(entries, 1 << 20)):
                for name, column in members.items():
                    files[name].write(np.ascontiguousarray(part[column]).data)
                yield part

        write_table(result, copied(), result_store.work, ending)
        with result_store.work.open("rb") as file:
            system.flush(file.fileno())
        arrays: dict[str, Any] = {}
        for name, copy in files.items():
            copy.flush()
            like = getattr(result, name)
            arrays[name] = (
                np.asarray(np.memmap(copy, like.dtype, "r", shape=like.shape)) if like.size else like[...]
            )
    return replace(result, **arrays)
