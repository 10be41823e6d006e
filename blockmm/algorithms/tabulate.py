"""Writes the result of `topk` or `threshold` as a .csv, .tsv or .parquet table.

The selection is first computed as a zarr group among the table's unfinished work, so that it resumes like any
other. The table is then written from that, and published in its place.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from blockmm.errors import storage_errors
from blockmm.execute import execute_step, require_unrelated
from blockmm.formats.raw import file_fingerprint
from blockmm.matrix.stored_labels import outline_labels
from blockmm.options import Options
from blockmm.product import Product
from blockmm.results.selections import Selected, TopK
from blockmm.results.stats import Stats, Tally
from blockmm.results.tables import read_table, require_writable, write_table
from blockmm.resume import ProductJob
from blockmm.runtime.base import Runtime
from blockmm.store.folder import Folder
from blockmm.store.npy import attach_provenance
from blockmm.store.opening import refuse_zarr_options, require_folder, result_store_at
from blockmm.store.result_store import Provenance
from blockmm.store.writer import ResultWriter, Stored
from blockmm.util import system
from blockmm.util.dtypes import Array

# A table is written in parts, of one entry for so many bytes of the budget. The figure is a generous margin,
# which keeps a part's text to a small share of the budget.
_BUDGET_BYTES_PER_ENTRY = 2000
_MIN_PART_ENTRIES = 64
_MAX_PART_ENTRIES = 1 << 20


class _TableJob(ProductJob):
    """A selection whose result is a table, while its product goes among the table's unfinished work."""

    result_store: Folder

    def __init__(self, product: Product, table: Folder) -> None:
        super().__init__(product)
        self.result_store = table

    def inspect(self, provenance: Provenance) -> Stored:
        """Count an edited table as the user's own and not as damaged, so only `overwrite` replaces it."""
        is_unchanged = provenance.get("stored") == file_fingerprint(self.result_store.location)
        return Stored.INTACT if self.has_made(provenance) and is_unchanged else Stored.ABSENT


def tabulate(product_at: Callable[[Path], Product], out: Any, runtime: Runtime, options: Options) -> Selected:
    """Compute a selection and write it to the table `out`. `product_at` makes the product for a zarr path."""
    table = require_folder(result_store_at(out))
    refuse_zarr_options(options, "a table")
    ending = Path(out).suffix.lower()
    require_writable(table.name, ending)
    product = product_at(table.step_location("selection"))
    require_unrelated(table, list(product.operands.values()), options)

    result_writer = ResultWriter(_TableJob(product, table), options.overwrite)
    # Only the zarr group can be verified, so `verify` computes a complete table again.
    if result_writer.inspect() is Stored.INTACT and not options.verify:
        result_writer.keep_published()
        stored = read_table(table.location, table.provenance())
        return replace(stored, labels=product.labels, stats=Stats.of(Tally(), 0, 0))

    result_writer.require_writable()
    with result_writer.claim(has_steps=True), result_writer.checkpoint():
        result = execute_step(product, runtime, options)
        provenance = result.provenance | {"labels": {"sides": outline_labels(result.labels)}}
        result = replace(result, provenance=provenance)
        with storage_errors(f"write to {table.name}"):
            result = _write_and_copy(result, table, ending, runtime.budget.total_bytes)
            attach_provenance(table.unpublished_path, provenance)
        result_writer.publish()
    return replace(result, location=table.location)


def _write_and_copy(result: Selected, table: Folder, ending: str, budget: int) -> Selected:
    """Write the unpublished table, and return the result with copies of its arrays.

    The zarr group is removed when the table is published. So the arrays are copied on the way to files
    without a name, which the system removes once the result is dropped.
    """
    # For each of the result's arrays, the column of the table that it gives.
    if isinstance(result, TopK):
        columns = {"indices": "column", "values": "value"}
    else:
        columns = {"rows": "row", "columns": "column", "values": "value"}
    part_entries = min(max(_MIN_PART_ENTRIES, budget // _BUDGET_BYTES_PER_ENTRY), _MAX_PART_ENTRIES)

    with ExitStack() as stack:
        folder = table.location.parent
        copies = {name: stack.enter_context(tempfile.TemporaryFile(dir=folder)) for name in columns}

        def parts_being_copied() -> Iterator[dict[str, Array]]:
            for part in result.parts(part_entries):
                for name, column in columns.items():
                    copies[name].write(np.ascontiguousarray(part[column]).data)
                yield part

        write_table(result, parts_being_copied(), table.unpublished_path, ending)
        with table.unpublished_path.open("rb") as file:
            system.flush(file.fileno())
        arrays = {name: _mapped(copy, like=getattr(result, name)) for name, copy in copies.items()}
    return replace(result, **arrays)


def _mapped(file: BinaryIO, like: Any) -> Any:
    """Map a file as an array with the shape and type of `like`. The array outlives the file's closing."""
    if not like.size:
        return like[...]  # An empty file cannot be mapped.
    file.flush()
    return np.asarray(np.memmap(file, like.dtype, "r", shape=like.shape))
