"""A selection whose out is a table. It is computed as a zarr group among the unfinished work first."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from blockmm.errors import InputError, storage_errors
from blockmm.execute import execute_step, require_unrelated
from blockmm.formats.raw import file_fingerprint
from blockmm.matrix.labels import outline
from blockmm.options import Options
from blockmm.product import Product
from blockmm.results.selections import Selected, TopK
from blockmm.results.stats import Stats, Tally
from blockmm.results.tables import read_table, require_writable, write_table
from blockmm.resume import ProductJob
from blockmm.runtime.base import Runtime
from blockmm.store.folder import Folder
from blockmm.store.npy import attach_provenance
from blockmm.store.opening import refuse_zarr_options, result_store_at
from blockmm.store.result_store import Provenance
from blockmm.store.writer import ResultWriter, Stored
from blockmm.util import system
from blockmm.util.dtypes import Array

_BYTES_PER_ENTRY = 2000  # of the budget, so that a part and its text take a small share


class _TableJob(ProductJob):
    """A selection whose result is a table, while its product goes among the table's unfinished work."""

    result_store: Folder

    def __init__(self, product: Product, table: Folder) -> None:
        super().__init__(product)
        self.result_store = table

    def inspect(self, provenance: Provenance) -> Stored:
        """Take a table that was edited for the user's own file, which only `overwrite` replaces."""
        is_unchanged = provenance.get("stored") == file_fingerprint(self.result_store.location)
        return Stored.INTACT if self.has_made(provenance) and is_unchanged else Stored.ABSENT


def tabulate(product_at: Callable[[Path], Product], out: Any, runtime: Runtime, options: Options) -> Selected:
    """Compute a selection and write it to the table `out`. `product_at` makes the product for a zarr path."""
    table = result_store_at(out)
    if not isinstance(table, Folder):
        raise InputError(f"{table.name} is on an object store, where only zarr is written")
    refuse_zarr_options(options, "a table")
    ending = Path(out).suffix.lower()
    require_writable(table.name, ending)
    product = product_at(table.inner("selection", is_lasting=True))
    require_unrelated(table, list(product.operands.values()), options)

    result_writer = ResultWriter(_TableJob(product, table), options.overwrite)
    # Only the zarr group can be verified, so `verify` computes a complete table again.
    if result_writer.inspect() is Stored.INTACT and not options.verify:
        result_writer.keep_published()
        stored = read_table(table.location, table.provenance() or {})
        return replace(stored, labels=product.labels, stats=Stats.of(Tally(), 0, 0))

    result_writer.require_writable()
    with result_writer.claim(has_steps=True), result_writer.checkpoint():
        result = execute_step(product, runtime, options)
        part_entries = max(64, runtime.budget.total_bytes // _BYTES_PER_ENTRY)
        with storage_errors(f"write to {table.name}"):
            result = _written(result, table, ending, part_entries)
            attach_provenance(table.work, result.provenance | {"labels": {"sides": outline(result.labels)}})
        result_writer.publish()
    return replace(result, location=table.location)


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
